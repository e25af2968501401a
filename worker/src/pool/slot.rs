//! A running slot, as the pool sees it: a guest to ask, and a verdict on its death.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rollfarm_guest::wire::{self, Link};
use rollfarm_proto::guest::{self, reply, request};
use tokio::sync::{OnceCell, SetOnce};

use super::interpreters::Interpreters;
use super::{Loss, lock, stopping};
use crate::fault::Fault;
use crate::runtime::{self, Greeting, Started};

pub struct Slot {
    pub id: u64,
    pub link: Link,
    pub body: Box<dyn runtime::Slot>,
    pub abilities: guest::Abilities,
    pub interpreters: Interpreters,
    next_sandbox: AtomicU32,
    busy: Mutex<u32>,
    /// The worker itself ended it.
    retired: AtomicBool,
    loss: OnceCell<Loss>,
    stopped: SetOnce<()>,
}

impl Slot {
    /// Sets up a new guest. If that fails, the slot is stopped.
    pub async fn greet(id: u64, started: Started, timeout: Duration) -> Result<Arc<Self>, Fault> {
        let mut slot = Self {
            id,
            link: started.link,
            body: started.slot,
            abilities: guest::Abilities::default(),
            interpreters: Interpreters::default(),
            next_sandbox: AtomicU32::new(runtime::Made::SANDBOX),
            busy: Mutex::new(0),
            retired: AtomicBool::new(false),
            loss: OnceCell::new(),
            stopped: SetOnce::new(),
        };
        let answer = match started.greeting {
            Greeting::Known(abilities) => Ok(reply::Kind::Abilities(abilities)),
            Greeting::Setup(setup) => {
                slot.ask_within(timeout, wire::SLOT, request::Kind::Setup(setup)).await
            }
        };
        let why = match answer {
            Ok(reply::Kind::Abilities(abilities)) => {
                slot.abilities = abilities;
                return Ok(Arc::new(slot));
            }
            Ok(_) => "the guest did not say what it can do".into(),
            Err(loss) => loss.to_string(),
        };
        slot.retire();
        slot.stop().await;
        Err(Fault::Slot(format!("cannot set up a slot: {why}")))
    }

    pub fn next_sandbox(&self) -> u32 {
        self.next_sandbox.fetch_add(1, Relaxed)
    }

    /// Makes a call with no input or output. A `Failure` is an error.
    pub async fn ask(&self, sandbox: u32, request: request::Kind) -> Result<reply::Kind, Loss> {
        match self.link.ask(sandbox, request).await {
            Ok(reply::Kind::Failure(failure)) => Err(failure.into()),
            Ok(reply) => Ok(reply),
            Err(error) => Err(self.blame(error).await),
        }
    }

    /// As `ask`, where a late answer is the slot's fault.
    pub async fn ask_within(
        &self,
        timeout: Duration,
        sandbox: u32,
        request: request::Kind,
    ) -> Result<reply::Kind, Loss> {
        tokio::time::timeout(timeout, self.ask(sandbox, request)).await.unwrap_or_else(|_| {
            let timeout = humantime::format_duration(timeout);
            Err(Loss::slot(format!("the guest gave no answer within {timeout}")))
        })
    }

    pub async fn blame(&self, error: wire::Error) -> Loss {
        match error {
            wire::Error::TooLarge(_) => Loss::Refused(error.to_string()),
            _ if self.link.is_closed() => self.loss().await,
            _ => Fault::internal(error).into(),
        }
    }

    /// Waits for the stream to end, and says whose doing that was.
    pub async fn loss(&self) -> Loss {
        let reason = self.link.closed().await;
        let verdict = async || match self.is_retired() {
            true => stopping().into(),
            false => self.body.post_mortem(reason).await,
        };
        self.loss.get_or_init(verdict).await.clone()
    }

    /// Closes the stream, upon which the slot is stopped.
    pub fn retire(&self) {
        if !self.link.is_closed() {
            self.retired.store(true, Relaxed);
            self.link.close();
        }
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Relaxed)
    }

    /// Says whether all of it is gone.
    pub async fn stop(&self) -> bool {
        // A frozen guest would not see that its stream has closed.
        self.count_busy(1);
        let stopped = self.body.stop().await;
        if let Err(error) = &stopped {
            tracing::warn!("cannot yet remove a slot: {error:#}");
        }
        let _ = self.stopped.set(());
        stopped.is_ok()
    }

    pub async fn stopped(&self) {
        self.stopped.wait().await;
    }

    fn count_busy(&self, change: i32) {
        let mut busy = lock(&self.busy);
        let was_busy = *busy > 0;
        *busy = busy.saturating_add_signed(change);
        if was_busy != (*busy > 0) {
            self.body.set_busy(!was_busy);
        }
    }
}

/// Keeps a slot from being idle.
pub struct Busy(Arc<Slot>);

impl Busy {
    pub fn new(slot: &Arc<Slot>) -> Self {
        slot.count_busy(1);
        Self(slot.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.count_busy(-1);
    }
}
