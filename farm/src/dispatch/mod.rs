//! The service that workers dial in to.

pub mod link;

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use rollfarm_proto::worker::dispatch_server::Dispatch;
use rollfarm_proto::worker::{
    FarmMessage, Hello, PipeInput, PipeOutput, Welcome, WorkerMessage, farm_message, pipe_output,
    worker_message,
};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use self::link::{Link, Pipe, Session};
use crate::episodes::Farm;
use crate::http::metrics;
use crate::scheduler::WorkerId;

const HEARTBEAT: Duration = Duration::from_secs(2);

/// A worker that says nothing for this many heartbeats is cut off. They are counted, not timed, so
/// that a farm which was itself suspended does not blame its workers.
const SILENT_HEARTBEATS: u32 = 15;

const FIRST_MESSAGE_WAIT: Duration = Duration::from_secs(30);

/// Chunks on their way into a pipe.
const PIPE_CHUNKS: usize = 2;

/// Marks the requests of the worker that `rollfarm serve` started.
#[derive(Clone)]
pub struct OwnWorker;

pub struct Service {
    farm: Arc<Farm>,
    epoch: u64,
}

impl Service {
    pub fn new(farm: Arc<Farm>) -> Self {
        Self { farm, epoch: rand::random() }
    }
}

#[tonic::async_trait]
impl Dispatch for Service {
    type JoinStream = BoxStream<'static, Result<FarmMessage, Status>>;
    type PipeStream = ReceiverStream<Result<PipeInput, Status>>;

    async fn join(
        &self,
        request: Request<Streaming<WorkerMessage>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let own = request.extensions().get::<OwnWorker>().is_some();
        let mut messages = request.into_inner();
        let Some(worker_message::Kind::Hello(hello)) = first(&mut messages).await?.kind else {
            return Err(Status::invalid_argument("a worker's first message must be `hello`"));
        };
        check(&hello)?;
        let (link, session, resumed) = self.farm.join(&hello, own)?;
        tokio::spawn(listen(self.farm.clone(), link.clone(), session, messages));

        let heartbeat_seconds = HEARTBEAT.as_secs_f64();
        let welcome = Welcome { farm_epoch: self.epoch, resumed, heartbeat_seconds };
        let kind = Some(farm_message::Kind::Welcome(welcome));
        let welcome = stream::iter([FarmMessage { kind, acknowledged: Vec::new() }]);
        let commands = stream::poll_fn(move |cx| link.poll_next(session, cx));
        Ok(Response::new(welcome.chain(commands).map(Ok).boxed()))
    }

    async fn pipe(
        &self,
        request: Request<Streaming<PipeOutput>>,
    ) -> Result<Response<Self::PipeStream>, Status> {
        let mut output = request.into_inner();
        let Some(pipe_output::Part::Start(start)) = first(&mut output).await?.part else {
            return Err(Status::invalid_argument("a pipe's first message must be `start`"));
        };
        let (input, chunks) = mpsc::channel(PIPE_CHUNKS);
        let link = self.farm.link(WorkerId(start.epoch));
        if !link.is_some_and(|link| link.deliver_pipe(start.command_id, Pipe { input, output })) {
            return Err(Status::not_found("no command is waiting for this pipe"));
        }
        Ok(Response::new(ReceiverStream::new(chunks)))
    }
}

/// The message that opens a stream.
pub async fn first<T>(messages: &mut Streaming<T>) -> Result<T, Status> {
    let message = timeout(FIRST_MESSAGE_WAIT, messages.message()).await.unwrap_or(Ok(None))?;
    message.ok_or_else(|| Status::invalid_argument("the stream's first message did not come"))
}

fn check(hello: &Hello) -> Result<(), Status> {
    let version = env!("CARGO_PKG_VERSION");
    if hello.version != version {
        return Err(Status::failed_precondition(format!(
            "the farm is rollfarm {version} and the worker is {:?}; run the same version of both",
            hello.version
        )));
    }
    if hello.runtimes.is_empty() || hello.max_episodes == 0 || hello.max_grades == 0 {
        return Err(Status::failed_precondition(
            "the worker offers no runtime or no room; check `worker.runtimes`, \
             `worker.max_episodes` and `worker.max_grades`",
        ));
    }
    Ok(())
}

/// Takes in what a worker says, for as long as its session lasts.
async fn listen(
    farm: Arc<Farm>,
    link: Arc<Link>,
    session: Session,
    mut messages: Streaming<WorkerMessage>,
) {
    let mut heartbeats = interval(HEARTBEAT);
    heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut silent = 0;
    let reason = loop {
        let message = tokio::select! {
            message = messages.message() => message,
            _ = heartbeats.tick() => {
                silent += 1;
                if !link.beat(session) || silent > SILENT_HEARTBEATS {
                    break "it has gone silent".to_owned();
                }
                continue;
            }
        };
        silent = 0;
        match message.map(|message| message?.kind) {
            Ok(Some(worker_message::Kind::Reply(reply))) => link.deliver(reply),
            Ok(Some(worker_message::Kind::Heartbeat(pool))) => {
                metrics::pool_reported(&link.set_pool(pool), &pool);
            }
            Ok(Some(worker_message::Kind::Hello(_))) => break "it said hello twice".to_owned(),
            Ok(None) => break "it closed the connection".to_owned(),
            Err(status) => break status.message().to_owned(),
        }
    };
    farm.disconnect(&link, session, &reason);
}
