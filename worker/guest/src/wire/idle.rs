//! Lets a guest be frozen while it has nothing to do, for kernels that burn CPU even then.
//!
//! An `Idle` frame says how many frames its sender had taken in when it found itself idle. If that
//! is all that were sent, no work is on its way either, and none can start without another frame.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::endpoint::Endpoint;
use super::frame::{Frame, Kind};

/// Long enough that a slot in steady use is never frozen between two calls.
const SETTLING: Duration = Duration::from_millis(100);
/// How often to look again at what ends without a frame, such as a background job.
const LOOKING_AGAIN: Duration = Duration::from_secs(1);

pub fn frames_taken(idle: &Frame) -> Option<u64> {
    idle.payload[..].try_into().ok().map(u64::from_le_bytes)
}

/// The side that reports.
#[derive(Default)]
pub struct Idleness {
    taken: Cell<u64>,
    busy: Cell<u32>,
    stirred: Notify,
}

impl Idleness {
    pub fn took_frame(&self) {
        self.taken.update(|taken| taken + 1);
        self.stir();
    }

    pub fn stir(&self) {
        self.stirred.notify_one();
    }

    /// Call it with no `await` since the frame that asks for the work was taken.
    pub fn start_work(self: &Rc<Self>) -> Work {
        self.busy.update(|busy| busy + 1);
        Work(self.clone())
    }

    /// Sends `Idle` whenever `is_idle`, which is told whether any work is under way, says so.
    pub async fn report(&self, endpoint: &Endpoint, is_idle: impl Fn(bool) -> bool) {
        loop {
            self.stirred.notified().await;
            sleep(SETTLING).await;
            while !is_idle(self.busy.get() > 0) {
                let _ = tokio::time::timeout(LOOKING_AGAIN, self.stirred.notified()).await;
                sleep(SETTLING).await;
            }
            let payload = Bytes::copy_from_slice(&self.taken.get().to_le_bytes());
            endpoint.post(Frame { sandbox: 0, call: 0, kind: Kind::Idle, payload });
        }
    }
}

/// Keeps its side from being idle until it is dropped.
pub struct Work(Rc<Idleness>);

impl Drop for Work {
    fn drop(&mut self) {
        self.0.busy.update(|busy| busy - 1);
        self.0.stir();
    }
}

/// The side that freezes.
pub struct Freezer {
    /// Frames sent, and whether the guest is frozen.
    state: Mutex<(u64, bool)>,
    set_frozen: Box<dyn Fn(bool) + Send + Sync>,
}

impl Freezer {
    pub fn new(set_frozen: impl Fn(bool) + Send + Sync + 'static) -> Self {
        Self { state: Mutex::default(), set_frozen: Box::new(set_frozen) }
    }

    pub fn sending(&self) {
        let (sent, frozen) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *sent += 1;
        if std::mem::take(frozen) {
            (self.set_frozen)(false);
        }
    }

    pub fn heard(&self, idle: &Frame) {
        let (sent, frozen) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if frames_taken(idle) == Some(*sent) && !std::mem::replace(frozen, true) {
            (self.set_frozen)(true);
        }
    }
}
