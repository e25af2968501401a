//! Makes a session survive broken connections: each command is taken once, and each reply is kept
//! until the farm has acknowledged it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rollfarm_proto::worker::{Reply, WorkerMessage, reply, worker_message};
use tokio::sync::mpsc::UnboundedSender;

/// What it holds is bounded by the commands that the farm has in flight.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    last_command: Option<u64>,
    unacknowledged: BTreeMap<u64, reply::Kind>,
    connection: Option<UnboundedSender<WorkerMessage>>,
}

impl State {
    fn transmit(&self, command_id: u64, kind: &reply::Kind) {
        if let Some(connection) = &self.connection {
            let reply = Reply { command_id, kind: Some(kind.clone()) };
            // If the connection has broken, the next one gets it.
            let _ =
                connection.send(WorkerMessage { kind: Some(worker_message::Kind::Reply(reply)) });
        }
    }
}

impl Ledger {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether a command is new. The farm sends them in the order of their ids.
    pub fn admit(&self, command_id: u64) -> bool {
        let mut state = self.state();
        let new = state.last_command < Some(command_id);
        if new {
            state.last_command = Some(command_id);
        }
        new
    }

    pub fn reply(&self, command_id: u64, kind: reply::Kind) {
        let mut state = self.state();
        state.transmit(command_id, &kind);
        state.unacknowledged.insert(command_id, kind);
    }

    pub fn acknowledge(&self, command_ids: &[u64]) {
        let mut state = self.state();
        for id in command_ids {
            state.unacknowledged.remove(id);
        }
    }

    /// Sends replies on this connection from now on, those that may have been lost first.
    pub fn attach(&self, connection: UnboundedSender<WorkerMessage>) {
        let mut state = self.state();
        state.connection = Some(connection);
        for (id, kind) in &state.unacknowledged {
            state.transmit(*id, kind);
        }
    }

    pub fn detach(&self) {
        self.state().connection = None;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;

    fn attach(ledger: &Ledger) -> UnboundedReceiver<WorkerMessage> {
        let (sender, receiver) = unbounded_channel();
        ledger.attach(sender);
        receiver
    }

    fn replies(connection: &mut UnboundedReceiver<WorkerMessage>) -> Vec<u64> {
        std::iter::from_fn(|| match connection.try_recv().ok()?.kind? {
            worker_message::Kind::Reply(reply) => Some(reply.command_id),
            _ => None,
        })
        .collect()
    }

    #[test]
    fn a_repeated_command_is_not_taken_again() {
        let ledger = Ledger::default();
        let admitted = [0, 1, 2, 1, 2, 5, 0].map(|id| ledger.admit(id));
        assert_eq!(admitted, [true, true, true, false, false, true, false]);
    }

    #[test]
    fn a_new_connection_gets_just_the_replies_that_were_not_acknowledged() {
        let ledger = Ledger::default();
        let mut first = attach(&ledger);
        ledger.reply(2, reply::Kind::Forwarded(true));
        ledger.reply(1, reply::Kind::Forwarded(true));
        assert_eq!(replies(&mut first), [2, 1]);
        ledger.acknowledge(&[2]);
        ledger.detach();
        ledger.reply(3, reply::Kind::Forwarded(true));
        assert_eq!(replies(&mut attach(&ledger)), [1, 3]);
    }
}
