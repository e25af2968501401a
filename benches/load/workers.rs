//! Workers that speak the real protocol, each on its own connection, and answer at once.
//!
//! They keep no replies for a farm that restarts, so it must be idle when it is killed.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::bail;
use rollfarm_proto::v1::{Observation, Outcome, Status};
use rollfarm_proto::worker::dispatch_client::DispatchClient;
use rollfarm_proto::worker::{
    Command, Ended, Heartbeat, Hello, Opened, Reply, WorkerMessage, command, farm_message, reply,
    worker_message,
};
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Endpoint;

use super::Bearer;

const REDIAL: Duration = Duration::from_millis(200);

pub async fn run(farm: &str, count: u64, room: u32) -> anyhow::Result<()> {
    let (farm, bearer) = (Endpoint::from_shared(farm.to_owned())?, Bearer::from_env()?);
    let mut workers = JoinSet::new();
    for epoch in 1..=count {
        let worker = Worker { epoch, room, last_command: 0, steps: HashMap::new() };
        workers.spawn(worker.work(farm.clone(), bearer.clone()));
    }
    workers.join_next().await.transpose()?.unwrap_or(Ok(()))
}

struct Worker {
    epoch: u64,
    room: u32,
    last_command: u64,
    /// How many each episode has taken.
    steps: HashMap<String, u32>,
}

impl Worker {
    async fn work(mut self, farm: Endpoint, bearer: Bearer) -> anyhow::Result<()> {
        loop {
            self.session(&farm, bearer.clone()).await?;
            tokio::time::sleep(REDIAL).await;
        }
    }

    /// Returns when the farm is gone.
    async fn session(&mut self, farm: &Endpoint, bearer: Bearer) -> anyhow::Result<()> {
        let Ok(channel) = farm.connect().await else { return Ok(()) };
        let (outgoing, queue) = unbounded_channel();
        let send = |kind| drop(outgoing.send(WorkerMessage { kind: Some(kind) }));
        send(worker_message::Kind::Hello(self.hello()));
        let mut client = DispatchClient::with_interceptor(channel, bearer);
        let mut incoming = match client.join(UnboundedReceiverStream::new(queue)).await {
            Ok(incoming) => incoming.into_inner(),
            Err(status) if status.code() == tonic::Code::FailedPrecondition => bail!(status),
            Err(_) => return Ok(()),
        };
        let mut beaten = std::time::Instant::now();
        let mut period = Duration::MAX;
        // The farm's own heartbeats keep this loop turning.
        while let Ok(Some(message)) = incoming.message().await {
            match message.kind {
                Some(farm_message::Kind::Command(command)) => {
                    send(worker_message::Kind::Reply(self.answer(command)?));
                }
                Some(farm_message::Kind::Welcome(welcome)) => {
                    period = Duration::from_secs_f64(welcome.heartbeat_seconds);
                }
                None => {}
            }
            if beaten.elapsed() >= period {
                beaten += period;
                send(worker_message::Kind::Heartbeat(self.heartbeat()));
            }
        }
        Ok(())
    }

    fn hello(&self) -> Hello {
        Hello {
            name: format!("simulated-{}", self.epoch),
            epoch: self.epoch,
            version: env!("CARGO_PKG_VERSION").into(),
            runtimes: vec!["docker".into()],
            max_episodes: self.room,
            max_grades: 1,
            episode_ids: self.steps.keys().cloned().collect(),
            last_command: self.last_command,
            heartbeat: Some(self.heartbeat()),
            ..Hello::default()
        }
    }

    fn heartbeat(&self) -> Heartbeat {
        Heartbeat { episode_limit: self.room, grade_limit: 1, ..Heartbeat::default() }
    }

    fn answer(&mut self, Command { id, episode_id, kind }: Command) -> anyhow::Result<Reply> {
        self.last_command = id;
        let kind = match (kind, self.steps.get_mut(&episode_id)) {
            (Some(command::Kind::Step(step)), Some(steps)) => {
                let index = std::mem::replace(steps, *steps + 1);
                reply::Kind::Stepped(Observation { index, ..super::echoed(step.action) })
            }
            (Some(command::Kind::Open(_)), None) => {
                self.steps.insert(episode_id, 0);
                reply::Kind::Opened(Opened { image: "host".into(), ..Opened::default() })
            }
            (Some(command::Kind::End(_)), Some(_)) => reply::Kind::Ended(Ended {
                outcome: Some(Outcome { status: Status::Unscored.into(), ..Outcome::default() }),
                steps: self.steps.remove(&episode_id),
                ..Ended::default()
            }),
            (kind, _) => bail!("unexpected command for episode {episode_id:?}: {kind:?}"),
        };
        Ok(Reply { command_id: id, kind: Some(kind) })
    }
}
