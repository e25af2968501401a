//! Decides where episodes run and when they must end. It has no I/O and no clock: each method is
//! an event, the time is an argument, and what is to be done comes out as a [`Decision`].
//!
//! After every event, no queued episode fits on any connected worker. So a new episode that fits
//! overtakes nobody who could have had its place, and an event looks only at the worker it is about.

mod deadlines;
mod fleet;
mod ids;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use deadlines::Deadlines;
use fleet::Fleet;
pub use ids::{EpisodeId, Runtime, SnapshotId, Time, WorkerId};
use queue::{Lane, Queue};

#[derive(Debug, Clone)]
pub struct Bounds {
    pub queue_size: usize,
    pub queue_wait: Duration,
    pub lease: Duration,
    pub worker_grace: Duration,
}

/// What a worker says that it can take.
#[derive(Debug, Clone)]
pub struct Offer {
    /// Not empty. The first is its default.
    pub runtimes: Vec<Runtime>,
    /// Grades included.
    pub max_episodes: usize,
    pub max_grades: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Mostly idle, and kept alive by a lease.
    Episode,
    /// Bound by CPU, and given up as soon as nobody waits for it.
    Grade,
}

/// What an episode needs of a worker.
#[derive(Debug, Clone)]
pub struct Need {
    pub kind: Kind,
    /// `None` for the default.
    pub runtime: Option<Runtime>,
    /// The verifier's own runtime, which the same worker must have.
    pub verifier: Option<Runtime>,
    pub snapshot: Option<SnapshotId>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// The episode has room on this worker until [`Scheduler::finish`].
    Place {
        episode: EpisodeId,
        worker: WorkerId,
        runtime: Runtime,
    },
    End {
        episode: EpisodeId,
        cause: Cause,
    },
    /// The worker is lost. It follows the ends of its episodes.
    GiveUp(WorkerId),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    QueueTimeout,
    LeaseExpired,
    /// Nobody waits for the grade any more.
    Unwanted,
    WorkerLost,
}

#[derive(Debug, PartialEq)]
pub struct QueueFull;

/// A worker has room for only this many.
#[derive(Debug, PartialEq)]
pub struct NoRoom(pub usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Wait(EpisodeId),
    Lease(EpisodeId),
    Grace(WorkerId),
}

struct Entry {
    kind: Kind,
    /// `None` while it is queued.
    worker: Option<WorkerId>,
    /// Calls that are waiting on it. The lease runs only while there are none.
    holds: usize,
}

pub struct Scheduler {
    bounds: Bounds,
    episodes: HashMap<EpisodeId, Entry>,
    queue: Queue,
    fleet: Fleet,
    timers: Deadlines<Timer>,
    decisions: VecDeque<Decision>,
}

impl Scheduler {
    pub fn new(bounds: Bounds) -> Self {
        let (episodes, queue, fleet, decisions) = Default::default();
        Self { bounds, episodes, queue, fleet, timers: Deadlines::new(), decisions }
    }

    pub fn next_decision(&mut self) -> Option<Decision> {
        self.decisions.pop_front()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn placed(&self) -> usize {
        self.episodes.len() - self.queue.len()
    }

    /// Those of every worker that has not been given up.
    pub fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.fleet.runtimes()
    }

    pub fn default_runtime(&self) -> Option<&Runtime> {
        self.fleet.default_runtime()
    }

    /// A new episode, with one hold on it.
    pub fn submit(&mut self, episode: EpisodeId, need: Need, now: Time) -> Result<(), QueueFull> {
        let runtime = need.runtime.or_else(|| self.default_runtime().cloned());
        let worker = need.snapshot.and_then(|id| self.fleet.holder(&id, runtime.as_ref()));
        let lane = Lane { worker, runtime, verifier: need.verifier, kind: need.kind };
        let best = self.fleet.best_for(&lane);
        if best.is_none() && self.queue.len() >= self.bounds.queue_size {
            return Err(QueueFull);
        }
        self.episodes.insert(episode, Entry { kind: need.kind, worker: None, holds: 1 });
        match best {
            Some(worker) => self.place(episode, lane, worker),
            None => {
                self.queue.push(episode, lane);
                self.timers.set(Timer::Wait(episode), now + self.bounds.queue_wait);
            }
        }
        Ok(())
    }

    /// New episodes for one worker, each with one hold: all of them now, or none. They do not
    /// queue, because parents that fill a worker would wait for each other's room.
    pub fn submit_forks(
        &mut self,
        forks: &[EpisodeId],
        worker: WorkerId,
        runtime: &Runtime,
    ) -> Result<(), NoRoom> {
        let room = self.fleet.get(worker).map_or(0, |member| member.room());
        if room < forks.len() {
            return Err(NoRoom(room));
        }
        let runtime = Some(runtime.clone());
        let lane = Lane { worker: None, runtime, verifier: None, kind: Kind::Episode };
        for &fork in forks {
            self.episodes.insert(fork, Entry { kind: Kind::Episode, worker: None, holds: 1 });
            self.place(fork, lane.clone(), worker);
        }
        Ok(())
    }

    /// A call has begun to wait on the episode.
    pub fn hold(&mut self, episode: EpisodeId) {
        if let Some(entry) = self.episodes.get_mut(&episode) {
            entry.holds += 1;
            self.timers.clear(Timer::Lease(episode));
        }
    }

    /// That call is over. After the last, a new lease begins.
    pub fn release(&mut self, episode: EpisodeId, now: Time) {
        let Some(entry) = self.episodes.get_mut(&episode) else { return };
        entry.holds = entry.holds.saturating_sub(1);
        match (entry.holds, entry.kind) {
            (0, Kind::Episode) => self.timers.set(Timer::Lease(episode), now + self.bounds.lease),
            (0, Kind::Grade) => self.end(episode, Cause::Unwanted),
            _ => {}
        }
    }

    /// The episode is over, and its worker holds nothing of it.
    pub fn finish(&mut self, episode: EpisodeId) {
        if let Some(worker) = self.forget(episode) {
            self.fleet.vacate(worker, episode);
            self.fill(worker);
        }
    }

    /// A worker has connected, for the first time or again.
    pub fn join(&mut self, worker: WorkerId, offer: Offer) {
        self.fleet.add(worker, offer);
        self.fleet.set_connected(worker, true);
        self.timers.clear(Timer::Grace(worker));
        self.fill(worker);
    }

    /// The worker gets no more episodes that need this runtime, though it offers it.
    pub fn withhold(&mut self, worker: WorkerId, runtime: &Runtime) {
        self.fleet.set_withheld(worker, runtime, true);
    }

    /// Undoes [`Scheduler::withhold`].
    pub fn restore(&mut self, worker: WorkerId, runtime: &Runtime) {
        self.fleet.set_withheld(worker, runtime, false);
        self.fill(worker);
    }

    pub fn add_snapshot(&mut self, worker: WorkerId, snapshot: SnapshotId) {
        self.fleet.add_snapshot(worker, snapshot);
    }

    /// A worker's connection broke. It gets no new episodes, and keeps its own for a while.
    pub fn disconnect(&mut self, worker: WorkerId, now: Time) {
        if self.fleet.set_connected(worker, false) {
            self.timers.set(Timer::Grace(worker), now + self.bounds.worker_grace);
        }
    }

    /// A worker is gone for good.
    pub fn lose(&mut self, worker: WorkerId) {
        let Some(episodes) = self.fleet.remove(worker) else { return };
        self.timers.clear(Timer::Grace(worker));
        for episode in episodes {
            self.forget(episode);
            self.decisions.push_back(Decision::End { episode, cause: Cause::WorkerLost });
        }
        self.decisions.push_back(Decision::GiveUp(worker));
        // Another worker on the same machine, such as its successor, has the same snapshots.
        self.queue.unpin(worker);
        for other in self.fleet.ids().collect::<Vec<_>>() {
            self.fill(other);
        }
    }

    /// Time has passed.
    pub fn tick(&mut self, now: Time) {
        while let Some(timer) = self.timers.take_due(now) {
            match timer {
                Timer::Wait(episode) => self.end(episode, Cause::QueueTimeout),
                Timer::Lease(episode) => self.end(episode, Cause::LeaseExpired),
                Timer::Grace(worker) => self.lose(worker),
            }
        }
    }

    /// An episode that is on a worker keeps its room there until it has been cleared away.
    fn end(&mut self, episode: EpisodeId, cause: Cause) {
        if self.episodes.get(&episode).is_some_and(|entry| entry.worker.is_none()) {
            self.forget(episode);
        }
        self.decisions.push_back(Decision::End { episode, cause });
    }

    /// Returns the worker that the episode was on.
    fn forget(&mut self, episode: EpisodeId) -> Option<WorkerId> {
        let entry = self.episodes.remove(&episode)?;
        self.queue.remove(episode);
        self.timers.clear(Timer::Wait(episode));
        self.timers.clear(Timer::Lease(episode));
        entry.worker
    }

    fn fill(&mut self, worker: WorkerId) {
        while let Some(member) = self.fleet.get(worker)
            && let Some((episode, lane)) = self.queue.pop(worker, |lane| member.fits(lane))
        {
            self.timers.clear(Timer::Wait(episode));
            self.place(episode, lane, worker);
        }
    }

    fn place(&mut self, episode: EpisodeId, lane: Lane, worker: WorkerId) {
        if let Some(entry) = self.episodes.get_mut(&episode)
            && let Some(runtime) = self.fleet.occupy(worker, episode, lane)
        {
            entry.worker = Some(worker);
            self.decisions.push_back(Decision::Place { episode, worker, runtime });
        }
    }
}
