//! One connection to a farm: the handshake, then commands in and heartbeats out.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use rollfarm_proto::worker::{
    Command, FarmMessage, Hello, Welcome, WorkerMessage, farm_message, worker_message,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming};

use super::Shift;
use super::dial::Address;
use super::ready::ReadyFile;
use crate::reply::client::{Bearer, Client};
use crate::reply::{Route, Ticket};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_SECONDS: (f64, f64) = (0.05, 600.0);
/// The farm is given up once it has been silent for this many heartbeats, and `MIN_SILENCE`.
const SILENT_HEARTBEATS: u32 = 4;
const MIN_SILENCE: Duration = Duration::from_secs(15);
/// How long a worker that is exiting waits for the farm to hear of it.
const GOODBYE_WAIT: Duration = Duration::from_secs(1);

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
                Self::Rejected(anyhow!("{message}; set ROLLFARM_TOKEN to the token for workers"))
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
    welcome: Welcome,
    client: Client,
    outgoing: UnboundedSender<WorkerMessage>,
    incoming: Streaming<FarmMessage>,
}

impl Connection {
    pub async fn open(
        farm: &Address,
        bearer: Option<Bearer>,
        (hello, unsettled): (Hello, Vec<Command>),
    ) -> Result<Self, Failure> {
        let handshake = async {
            let channel = farm.connect().await.map_err(Failure::Unreachable)?;
            let client = Client::new(channel, bearer);
            let (outgoing, queue) = unbounded_channel();
            let unsettled = unsettled.into_iter().map(worker_message::Kind::Unsettled);
            for kind in [worker_message::Kind::Hello(hello)].into_iter().chain(unsettled) {
                let _ = outgoing.send(WorkerMessage { kind: Some(kind) });
            }
            let mut incoming = client.join(UnboundedReceiverStream::new(queue)).await?;
            match incoming.message().await?.and_then(|message| message.kind) {
                Some(farm_message::Kind::Welcome(welcome)) => {
                    Ok(Self { welcome, client, outgoing, incoming })
                }
                _ => Err(Failure::Unreachable(anyhow!("the farm sent no welcome"))),
            }
        };
        let silent = |_| Failure::Unreachable(anyhow!("no answer in {HANDSHAKE_TIMEOUT:?}"));
        timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(silent)?
    }

    /// Hands out commands until the worker is to stop. An error says how the connection broke.
    pub async fn serve(mut self, shift: &Shift) -> anyhow::Result<()> {
        let _ready = ReadyFile::create(&shift.machine.config.worker);
        shift.machine.store.set_peers(Arc::new(self.client.clone()));
        shift.ledger.attach(self.outgoing.clone());
        let result = self.exchange(shift).await;
        shift.ledger.detach();
        shift.machine.outages.begin(Duration::ZERO);
        if result.is_ok() {
            self.send(worker_message::Kind::Goodbye(true));
            let heard = async { while let Ok(Some(_)) = self.incoming.message().await {} };
            let _ = timeout(GOODBYE_WAIT, heard).await;
        }
        result
    }

    async fn exchange(&mut self, shift: &Shift) -> anyhow::Result<()> {
        let (client, ledger, epoch) = (self.client.clone(), shift.ledger.clone(), shift.epoch);
        let route = Arc::new(Route { client, ledger, epoch });
        let (fastest, slowest) = HEARTBEAT_SECONDS;
        let seconds = self.welcome.heartbeat_seconds.max(fastest).min(slowest);
        let period = Duration::from_secs_f64(seconds);
        let mut heartbeats = interval(period);
        // Silence is counted in ticks, so a stall of this machine is not held against the farm.
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent_for = 0;
        loop {
            let told = shift.heartbeat();
            self.send(worker_message::Kind::Heartbeat(told));
            let commands = async {
                while let Some(message) = self.incoming.message().await? {
                    silent_for = 0;
                    match message.stalled {
                        true => shift.machine.outages.begin(Duration::ZERO),
                        false => shift.machine.outages.end(),
                    }
                    shift.ledger.acknowledge(&message.acknowledged);
                    if let Some(farm_message::Kind::Command(command)) = message.kind
                        && shift.ledger.admit(&command)
                    {
                        let ticket = Ticket::new(route.clone(), command.id);
                        shift.carry_out(command, ticket);
                    }
                }
                Ok::<_, Status>(())
            };
            tokio::select! {
                ended = commands => {
                    ended.map_err(|status| anyhow!("{}", status.message()))?;
                    return Err(anyhow!("the farm ended the session"));
                }
                _ = heartbeats.tick() => {
                    let silence = period * silent_for;
                    if silent_for >= SILENT_HEARTBEATS && silence >= MIN_SILENCE {
                        shift.machine.outages.begin(silence);
                        return Err(anyhow!("the farm has been silent for {silence:?}"));
                    }
                    silent_for += 1;
                }
                () = shift.machine.pressure.changed(&told) => {}
                () = shift.signals.drain.cancelled(), if !told.draining => {}
                () = shift.signals.stop.cancelled() => return Ok(()),
            }
        }
    }

    fn send(&self, kind: worker_message::Kind) {
        let _ = self.outgoing.send(WorkerMessage { kind: Some(kind) });
    }
}
