//! The slot's warm interpreters.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::sys::signal::Signal;
use rollfarm_proto::guest::failure::Cause;
use rollfarm_proto::guest::{StartInterpreter, request};
use tokio::io::Interest;

use super::Slot;
use crate::jail::Gifts;
use crate::packet;
use crate::stream::Stream;
use crate::wire::serve::{Answer, DONE, failure};

const START_PATIENCE: Duration = Duration::from_secs(60);

/// The sockets on which they take requests. One exits once no copy of its socket is left, so it
/// goes on serving the sandboxes that it was promised to.
#[derive(Default)]
pub struct Interpreters(RefCell<HashMap<u32, OwnedFd>>);

impl Interpreters {
    pub async fn start(&self, slot: &Slot, start: StartInterpreter) -> Answer {
        let broken = |error| failure(Cause::Guest, error);
        let (ours, socket) = packet::pair().map_err(broken)?;
        let id = start.id;
        let gifts = Gifts { socket, interpreter: None, meters: None, cgroup_doors: Vec::new() };
        let plan = request::Kind::StartInterpreter(start);
        let pid =
            slot.make(move |shop| Ok(shop.spawner.make(&shop.stage, 0, plan, gifts)?.pid)).await?;
        let process = slot.adopt(pid);
        // This also makes the socket non-blocking for every init, so a stuck interpreter stalls none.
        let stream = ours
            .try_clone()
            .and_then(|ours| Stream::new(ours, Interest::READABLE))
            .map_err(broken)?;
        let ready = stream.when(Interest::READABLE, |socket| packet::receive(socket));
        if !matches!(tokio::time::timeout(START_PATIENCE, ready).await, Ok(Ok(_))) {
            process.signal(Signal::SIGKILL);
            return Err(failure(
                Cause::Request,
                "the image's Python is missing, or lacks a module such as ctypes",
            ));
        }
        self.0.borrow_mut().insert(id, ours);
        DONE
    }

    pub fn stop(&self, id: u32) {
        self.0.borrow_mut().remove(&id);
    }

    pub fn socket(&self, id: u32) -> Option<OwnedFd> {
        self.0.borrow().get(&id)?.try_clone().ok()
    }
}
