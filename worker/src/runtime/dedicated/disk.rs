//! Holds a container to its disk limit by polling, because few of Docker's storage drivers can.
//!
//! Measuring a container walks its files. The free space of Docker's disk costs one system call,
//! so that is what is polled, and it decides when a container is worth measuring.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::engine::Container;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A container is measured at least this often, since what others delete hides what it writes.
const MAX_UNMEASURED: Duration = Duration::from_secs(30);
/// The same, where the free space cannot be read.
const MAX_UNMEASURED_BLIND: Duration = Duration::from_secs(1);
const MEASUREMENTS_AT_ONCE: usize = 4;

/// Docker's disk.
pub struct Gauge {
    docker_root: PathBuf,
    turns: Semaphore,
}

impl Gauge {
    pub fn new(docker_root: PathBuf) -> Self {
        Self { docker_root, turns: Semaphore::new(MEASUREMENTS_AT_ONCE) }
    }

    fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::statvfs(&self.docker_root).ok()?;
        Some(disk.f_bfree.saturating_mul(disk.f_frsize))
    }

    /// Waits until a container may have written more than `room` since there was `free`.
    async fn may_exceed(&self, mut free: Option<u64>, room: u64) {
        let (since, mut taken) = (Instant::now(), 0);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let before = std::mem::replace(&mut free, self.free_bytes());
            taken += before.zip(free).map_or(0, |(before, now)| before.saturating_sub(now));
            let most = if free.is_some() { MAX_UNMEASURED } else { MAX_UNMEASURED_BLIND };
            if taken > room || since.elapsed() >= most {
                return;
            }
        }
    }
}

/// Kills a container that is over its limit.
pub struct DiskWatch {
    busy: watch::Sender<bool>,
    killed: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl DiskWatch {
    pub fn start(gauge: Arc<Gauge>, container: Container, limit: u64) -> Self {
        let (busy, mut is_busy) = watch::channel(true);
        let killed = Arc::new(AtomicBool::new(false));
        let has_killed = killed.clone();
        let task = tokio::spawn(async move {
            let (mut free, mut used) = (gauge.free_bytes(), 0);
            while used <= limit {
                gauge.may_exceed(free, limit - used).await;
                if is_busy.wait_for(|busy| *busy).await.is_err() {
                    return;
                }
                let _turn = gauge.turns.acquire().await;
                free = gauge.free_bytes();
                let size = container.inspect(true).await.ok().and_then(|found| found.size_rw);
                used = size.and_then(|size| size.try_into().ok()).unwrap_or(used);
            }
            has_killed.store(true, SeqCst);
            if let Err(error) = container.docker.kill_container(&container.name, None).await {
                tracing::warn!("cannot end {} at its disk limit: {error}", container.name);
            }
        });
        Self { busy, killed, _task: AbortOnDropHandle::new(task) }
    }

    /// A container that nobody uses is not measured.
    pub fn set_busy(&self, busy: bool) {
        self.busy.send_replace(busy);
    }

    pub fn has_killed(&self) -> bool {
        self.killed.load(SeqCst)
    }
}
