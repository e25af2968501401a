//! All that the farm has asked of one worker and not yet had answered. It outlives the worker's
//! connections, so that a new session can take up where the last one broke off.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use prost::Message;
use rollfarm_proto::worker::{
    Command, FarmMessage, Heartbeat, PipeInput, PipeOutput, Reply, command, farm_message, reply,
};
use tokio::sync::{mpsc, oneshot};
use tonic::{Status, Streaming};

use crate::scheduler::{EpisodeId, WorkerId};

/// Acknowledgements ride on the next command, until the worker is keeping this much for them.
const MAX_UNACKNOWLEDGED_BYTES: usize = 256 << 10;

/// One count for all links, since a worker that was given up comes back with the same epoch.
static NEXT_COMMAND: AtomicU64 = AtomicU64::new(1);

/// A command's reply. It fails if the worker is given up.
pub type Call = oneshot::Receiver<reply::Kind>;

/// The bytes of one streamed command. Dropping it before the output has ended stops the command.
pub struct Pipe {
    pub input: mpsc::Sender<Result<PipeInput, Status>>,
    pub output: Streaming<PipeOutput>,
}

/// One connection of a worker.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Session(u64);

pub struct Link {
    pub id: WorkerId,
    pub name: String,
    /// It is the process that `rollfarm serve` started.
    pub own: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Bounded by the worker's capacity times an episode's calls at once.
    unanswered: BTreeMap<u64, Unanswered>,
    session: Session,
    connected: bool,
    closed: bool,
    /// The worker has sent a heartbeat or a reply, so it has had a welcome.
    heard: bool,
    /// The last command that this session has been sent.
    sent: u64,
    acknowledged: Vec<u64>,
    unacknowledged_bytes: usize,
    /// A message is to go out even if there is no command.
    due: bool,
    sender: Option<Waker>,
    pool: Heartbeat,
}

struct Unanswered {
    command: Command,
    reply: oneshot::Sender<reply::Kind>,
    pipe: Option<oneshot::Sender<Pipe>>,
}

impl State {
    fn wake(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }

    fn is_current(&self, session: Session) -> bool {
        self.connected && self.session == session
    }
}

impl Link {
    pub fn new(id: WorkerId, name: String, own: bool) -> Self {
        Self { id, name, own, state: Mutex::default() }
    }

    /// Commands reach the worker in the order of these calls, each exactly once.
    pub fn ask(&self, episode: EpisodeId, kind: command::Kind) -> Call {
        self.send(episode, kind, None)
    }

    /// The pipe fails to come if the command is answered without one.
    pub fn ask_with_pipe(
        &self,
        episode: EpisodeId,
        kind: command::Kind,
    ) -> (Call, oneshot::Receiver<Pipe>) {
        let (sender, pipe) = oneshot::channel();
        (self.send(episode, kind, Some(sender)), pipe)
    }

    /// Starts a session in place of any other, and says whether it resumes one. All that is
    /// unanswered will be sent again.
    pub fn attach(&self) -> (Session, bool) {
        let mut state = self.state();
        state.session.0 += 1;
        state.connected = !state.closed;
        state.sent = 0;
        state.wake();
        (state.session, state.heard)
    }

    /// Ends a session, and returns whether it was the worker's latest.
    pub fn detach(&self, session: Session) -> bool {
        let mut state = self.state();
        let current = state.is_current(session);
        if current {
            state.connected = false;
            state.wake();
        }
        current
    }

    /// Gives the worker up: ends its session and fails every call, now and later.
    pub fn close(&self) {
        let mut state = self.state();
        state.closed = true;
        state.connected = false;
        state.unanswered.clear();
        state.wake();
    }

    pub fn is_connected(&self) -> bool {
        self.state().connected
    }

    /// What the worker last said of its pool.
    pub fn pool(&self) -> Heartbeat {
        self.state().pool
    }

    /// Returns the report before this one.
    pub(super) fn set_pool(&self, pool: Heartbeat) -> Heartbeat {
        let mut state = self.state();
        state.heard = true;
        std::mem::replace(&mut state.pool, pool)
    }

    /// Has a heartbeat sent, and returns whether the session is still on.
    pub(super) fn beat(&self, session: Session) -> bool {
        let mut state = self.state();
        state.due = true;
        state.wake();
        state.is_current(session)
    }

    /// A reply that has come before is only acknowledged again.
    pub(super) fn deliver(&self, reply: Reply) {
        let mut state = self.state();
        state.heard = true;
        state.acknowledged.push(reply.command_id);
        state.unacknowledged_bytes += reply.encoded_len();
        if state.unacknowledged_bytes > MAX_UNACKNOWLEDGED_BYTES {
            state.due = true;
            state.wake();
        }
        if let (Some(asked), Some(kind)) = (state.unanswered.remove(&reply.command_id), reply.kind)
        {
            let _ = asked.reply.send(kind);
        }
    }

    /// Returns whether that command was waiting for a pipe.
    pub(super) fn deliver_pipe(&self, command: u64, pipe: Pipe) -> bool {
        let waiting = self.state().unanswered.get_mut(&command).and_then(|asked| asked.pipe.take());
        waiting.is_some_and(|waiting| waiting.send(pipe).is_ok())
    }

    /// The session's next message. Nothing is copied until the connection has room for it.
    pub(super) fn poll_next(&self, session: Session, cx: &Context) -> Poll<Option<FarmMessage>> {
        let mut state = self.state();
        if !state.is_current(session) {
            return Poll::Ready(None);
        }
        let next = state.unanswered.range(state.sent + 1..).next();
        let command = next.map(|(_, asked)| asked.command.clone());
        if let Some(command) = &command {
            state.sent = command.id;
        } else if !state.due {
            state.sender = Some(cx.waker().clone());
            return Poll::Pending;
        }
        state.due = false;
        state.unacknowledged_bytes = 0;
        Poll::Ready(Some(FarmMessage {
            kind: command.map(farm_message::Kind::Command),
            acknowledged: std::mem::take(&mut state.acknowledged),
        }))
    }

    fn send(
        &self,
        episode: EpisodeId,
        kind: command::Kind,
        pipe: Option<oneshot::Sender<Pipe>>,
    ) -> Call {
        let (reply, call) = oneshot::channel();
        let episode_id = episode.to_string();
        let mut state = self.state();
        if !state.closed {
            let id = NEXT_COMMAND.fetch_add(1, Relaxed);
            let command = Command { id, episode_id, kind: Some(kind) };
            state.unanswered.insert(id, Unanswered { command, reply, pipe });
            state.wake();
        }
        call
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
