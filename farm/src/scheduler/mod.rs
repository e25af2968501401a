//! Decides where episodes run and when they must end. It has no I/O and no clock: each method is
//! an event, the time is an argument, and what is to be done comes out as a [`Decision`].
//!
//! Events may be late or repeated. One about an episode or a worker that is gone changes nothing.

mod deadlines;
mod fleet;
mod ids;
mod queue;
mod request;
mod shares;
#[cfg(test)]
mod tests;
mod turns;
mod workers;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use deadlines::Deadlines;
use fleet::Fleet;
pub use fleet::{Member, Offer};
pub use ids::{Asset, Client, EpisodeId, Run, Runtime, Time, WorkerId};
use queue::{Queue, Ticket};
pub use request::{Affinity, Counts, Kind, Lane, Refusal, Request};
use shares::Shares;
pub use shares::{Account, Quota, Quotas};

/// The shortest and the longest time after which a refused request is told to try again.
const RETRY_AFTER: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));

#[derive(Debug, Clone)]
pub struct Bounds {
    pub queue_size: usize,
    pub queue_wait: Duration,
    /// How long a group first has room kept for it.
    pub reservation: Duration,
    pub lease: Duration,
    pub worker_grace: Duration,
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
    /// The worker is lost. It follows the ends of the episodes that it held.
    GiveUp {
        worker: WorkerId,
        episodes: usize,
    },
    /// The worker is being drained, and holds nothing any more.
    Dismiss(WorkerId),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    QueueTimeout,
    LeaseExpired,
    /// Nobody waits for the grade any more, or the rest of its group has left the queue.
    Unwanted,
    WorkerLost,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    /// In the queue, or for the worker of a missing episode.
    Wait(EpisodeId),
    Lease(EpisodeId),
    Grace(WorkerId),
    Reservation,
}

struct Entry {
    kind: Kind,
    run: Run,
    place: Place,
    /// Calls that are waiting on it. The lease runs only while there are none.
    holds: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Queued(Ticket),
    On(WorkerId),
    /// An earlier farm placed it, and its worker has not come back yet.
    Missing,
}

pub struct Scheduler {
    bounds: Bounds,
    episodes: HashMap<EpisodeId, Entry>,
    queue: Queue,
    shares: Shares,
    fleet: Fleet,
    /// The group that `Timer::Reservation` is for.
    reserving: Option<Ticket>,
    timers: Deadlines<Timer>,
    decisions: VecDeque<Decision>,
}

impl Scheduler {
    pub fn new(bounds: Bounds, quotas: Quotas) -> Self {
        let (episodes, queue, fleet, decisions) = Default::default();
        let (shares, timers) = (Shares::new(quotas), Deadlines::new());
        Self { bounds, episodes, queue, shares, fleet, reserving: None, timers, decisions }
    }

    pub fn next_decision(&mut self) -> Option<Decision> {
        self.decisions.pop_front()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Those that have an episode, placed or queued.
    pub fn runs(&self) -> impl Iterator<Item = (&Run, &Account)> {
        self.shares.runs()
    }

    /// The runtimes that the queue is waiting for.
    pub fn wanted_runtimes<'a>(&'a self) -> BTreeSet<&'a Runtime> {
        let heads = self.queue.heads(Kind::Episode).chain(self.queue.heads(Kind::Grade));
        let lanes = heads.map(|head| &head.request.lane);
        let runtimes = |lane: &'a Lane| lane.runtime.as_ref().or(self.default_runtime());
        lanes.flat_map(|lane| runtimes(lane).into_iter().chain(&lane.verifier)).collect()
    }

    /// How long the oldest request has waited.
    pub fn longest_wait(&self, now: Time) -> Duration {
        self.queue.oldest().map_or(Duration::ZERO, |since| now.0.saturating_sub(since.0))
    }

    /// New episodes, each with one hold on it. They are placed together or not at all.
    pub fn submit(&mut self, request: Request, now: Time) -> Result<(), Refusal> {
        let (run, count) = (request.run.clone(), request.episodes.len());
        let first = request.episodes.first().copied();
        let Some(ticket) = self.enqueue(request, now)? else { return Ok(()) };
        // A group that is larger than the whole queue may still wait in it alone.
        let full = self.queue.len() > self.bounds.queue_size.max(count)
            || self.queue.has_too_many_lines(&run.client)
            || self.shares.has_too_many_queued(&run, count);
        if full {
            self.withdraw(ticket, now);
            // The longest wait is about what the whole queue takes, so by then a tenth has gone.
            let retry_after = (self.longest_wait(now) / 10).clamp(RETRY_AFTER.0, RETRY_AFTER.1);
            return Err(Refusal::QueueFull { retry_after });
        }
        if let Some(first) = first {
            self.timers.set(Timer::Wait(first), now + self.bounds.queue_wait);
        }
        Ok(())
    }

    /// As [`Scheduler::submit`], but now or not at all, and ahead of the queue. This is for forks:
    /// parents that fill the workers would wait for each other's room.
    pub fn submit_now(&mut self, request: Request) -> Result<(), Refusal> {
        let (lane, count) = (&request.lane, request.episodes.len());
        let room = self.fleet.room(lane).min(self.shares.room(&request.run, lane.kind));
        if room < count {
            return Err(Refusal::NoRoom { room });
        }
        self.enter(&request, Place::Missing);
        self.place(&request, &[]);
        Ok(())
    }

    /// An episode that an earlier farm left on some worker. Nothing holds it yet.
    pub fn expect(&mut self, episode: EpisodeId, run: Run, kind: Kind, now: Time) {
        self.shares.add_placed(&run, kind, 1);
        self.episodes.insert(episode, Entry { kind, run, place: Place::Missing, holds: 0 });
        self.timers.set(Timer::Wait(episode), now + self.bounds.worker_grace);
        if kind == Kind::Episode {
            // Its client, too, needs time to find the farm again.
            self.timers.set(Timer::Lease(episode), now + self.bounds.lease * 2);
        }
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
            (0, Kind::Grade) => self.end(episode, Cause::Unwanted, now),
            _ => {}
        }
    }

    /// The episode is over, and its worker holds nothing of it.
    pub fn finish(&mut self, episode: EpisodeId, now: Time) {
        if let Some(Place::Queued(ticket)) = self.place_of(episode) {
            for other in self.withdraw(ticket, now).into_iter().filter(|&other| other != episode) {
                self.decisions.push_back(Decision::End { episode: other, cause: Cause::Unwanted });
            }
        } else if let Some(Entry { kind, place, .. }) = self.forget(episode) {
            if let Place::On(worker) = place {
                self.fleet.vacate(worker, episode);
                self.dismiss_if_drained(worker);
            }
            self.take_turns(kind, now);
        }
    }

    /// Time has passed.
    pub fn tick(&mut self, now: Time) {
        while let Some(timer) = self.timers.take_due(now) {
            match timer {
                Timer::Wait(episode) if self.place_of(episode) == Some(Place::Missing) => {
                    self.forget(episode);
                    self.decisions.push_back(Decision::End { episode, cause: Cause::WorkerLost });
                    self.take_all_turns(now);
                }
                Timer::Wait(episode) => self.end(episode, Cause::QueueTimeout, now),
                Timer::Lease(episode) => self.end(episode, Cause::LeaseExpired, now),
                Timer::Grace(worker) => self.lose(worker, now),
                Timer::Reservation => self.lapse(now),
            }
        }
    }

    /// Returns the request's ticket, unless it was placed at once.
    fn enqueue(&mut self, mut request: Request, now: Time) -> Result<Option<Ticket>, Refusal> {
        let lane = &mut request.lane;
        lane.runtime = lane.runtime.take().or_else(|| self.default_runtime().cloned());
        let (kind, count) = (lane.kind, request.episodes.len());
        // With no worker yet, there is no telling.
        let capacity = if count > 1 { self.fleet.capacity(lane) } else { None };
        let most = self.shares.most(&request.run, kind).min(capacity.unwrap_or(usize::MAX));
        if count > most {
            return Err(Refusal::TooMany { most });
        }
        let ticket = self.queue.next_ticket();
        self.enter(&request, Place::Queued(ticket));
        self.shares.add_queued(&request.run, count as isize);
        self.queue.push(ticket, request, now);
        self.take_turns(kind, now);
        Ok(self.queue.holds(ticket).then_some(ticket))
    }

    fn enter(&mut self, Request { episodes, run, lane, .. }: &Request, place: Place) {
        for &episode in episodes {
            self.episodes
                .insert(episode, Entry { kind: lane.kind, run: run.clone(), place, holds: 1 });
        }
    }

    /// Takes a request out of the queue, and returns its episodes, which are forgotten.
    fn withdraw(&mut self, ticket: Ticket, now: Time) -> Vec<EpisodeId> {
        let Some(Request { episodes, run, lane, .. }) = self.queue.remove(ticket) else {
            return Vec::new();
        };
        self.shares.add_queued(&run, -(episodes.len() as isize));
        episodes.iter().for_each(|&episode| drop(self.forget(episode)));
        // It may have kept room from others.
        self.take_turns(lane.kind, now);
        episodes
    }

    /// An episode that is on a worker keeps its room there until it has been cleared away.
    fn end(&mut self, episode: EpisodeId, cause: Cause, now: Time) {
        let ended = match self.place_of(episode) {
            Some(Place::Queued(ticket)) => self.withdraw(ticket, now),
            _ => vec![episode],
        };
        self.decisions.extend(ended.into_iter().map(|episode| Decision::End { episode, cause }));
    }

    fn place_of(&self, episode: EpisodeId) -> Option<Place> {
        self.episodes.get(&episode).map(|entry| entry.place)
    }

    fn forget(&mut self, episode: EpisodeId) -> Option<Entry> {
        let entry = self.episodes.remove(&episode)?;
        self.timers.clear(Timer::Wait(episode));
        self.timers.clear(Timer::Lease(episode));
        if !matches!(entry.place, Place::Queued(_)) {
            self.shares.add_placed(&entry.run, entry.kind, -1);
        }
        Some(entry)
    }
}
