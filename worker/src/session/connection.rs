//! One connection to a farm: the handshake, then commands in and heartbeats out.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use rollfarm_proto::worker::{
    FarmMessage, Hello, Welcome, WorkerMessage, farm_message, worker_message,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming};

use super::client::{Bearer, Client};
use super::dial::Address;
use super::ledger::Ledger;
use super::ticket::{Route, Ticket};
use crate::episode::Episodes;
use crate::pool::Pool;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const HEARTBEAT_SECONDS: (f64, f64) = (0.05, 600.0);
/// The farm is given up once it has been silent for this many heartbeats, and `MIN_SILENCE`.
const SILENT_HEARTBEATS: u32 = 4;
const MIN_SILENCE: Duration = Duration::from_secs(15);

pub enum Failure {
    /// Dialling again cannot help.
    Rejected(anyhow::Error),
    Unreachable(anyhow::Error),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let message = status.message();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => {
                Self::Rejected(anyhow!("{message}; set ROLLFARM_TOKEN to the farm's token"))
            }
            Code::FailedPrecondition | Code::InvalidArgument => {
                Self::Rejected(anyhow!("{message}"))
            }
            Code::Unimplemented => Self::Rejected(anyhow!("it is not a farm's gRPC port")),
            code => Self::Unreachable(anyhow!("{code}: {message}")),
        }
    }
}

pub struct Connection {
    pub welcome: Welcome,
    client: Client,
    epoch: u64,
    outgoing: UnboundedSender<WorkerMessage>,
    incoming: Streaming<FarmMessage>,
}

impl Connection {
    pub async fn open(
        farm: &Address,
        bearer: Option<Bearer>,
        hello: Hello,
    ) -> Result<Self, Failure> {
        let handshake = async {
            let channel =
                farm.connect().await.map_err(|error| Failure::Unreachable(error.into()))?;
            let (client, epoch) = (Client::new(channel, bearer), hello.epoch);
            let (outgoing, queue) = unbounded_channel();
            let _ = outgoing.send(WorkerMessage { kind: Some(worker_message::Kind::Hello(hello)) });
            let mut incoming = client.join(UnboundedReceiverStream::new(queue)).await?;
            match incoming.message().await?.and_then(|message| message.kind) {
                Some(farm_message::Kind::Welcome(welcome)) => {
                    Ok(Self { welcome, client, epoch, outgoing, incoming })
                }
                _ => Err(Failure::Unreachable(anyhow!("the farm sent no welcome"))),
            }
        };
        let silent = |_| Failure::Unreachable(anyhow!("no answer in {HANDSHAKE_TIMEOUT:?}"));
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(silent)?
    }

    /// Hands commands to the episodes until the connection breaks, and says how it did.
    pub async fn serve(self, ledger: &Ledger, episodes: &Episodes, pool: &Pool) -> anyhow::Error {
        let Self { welcome, client, epoch, outgoing, mut incoming } = self;
        let route = Arc::new(Route { client, ledger: ledger.clone(), epoch });
        let (fastest, slowest) = HEARTBEAT_SECONDS;
        let period = Duration::from_secs_f64(welcome.heartbeat_seconds.max(fastest).min(slowest));
        let mut heartbeats = interval(period);
        // Silence is counted in ticks, so a stall of this machine is not held against the farm.
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent_for = 0;
        ledger.attach(outgoing.clone());
        let error = loop {
            tokio::select! {
                message = incoming.message() => {
                    let message = match message {
                        Ok(Some(message)) => message,
                        Ok(None) => break anyhow!("the farm ended the session"),
                        Err(status) => break anyhow!("{}", status.message()),
                    };
                    silent_for = 0;
                    ledger.acknowledge(&message.acknowledged);
                    if let Some(farm_message::Kind::Command(command)) = message.kind
                        && ledger.admit(command.id)
                    {
                        let ticket = Ticket::new(route.clone(), command.id);
                        episodes.carry_out(command, ticket);
                    }
                }
                _ = heartbeats.tick() => {
                    let silence = period * silent_for;
                    if silent_for >= SILENT_HEARTBEATS && silence >= MIN_SILENCE {
                        break anyhow!("the farm has been silent for {silence:?}");
                    }
                    silent_for += 1;
                    let heartbeat = worker_message::Kind::Heartbeat(pool.stats());
                    let _ = outgoing.send(WorkerMessage { kind: Some(heartbeat) });
                }
            }
        };
        ledger.detach();
        error
    }
}
