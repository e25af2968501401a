//! Random events, stale and repeated ones among them, checked against a slow and obvious model.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const WORKERS: [(&[&str], usize, usize); 3] = [(&["a"], 2, 1), (&["b", "a"], 3, 2), (&["b"], 1, 0)];

#[derive(Debug, Clone)]
enum Event {
    Submit(Kind, &'static str),
    Fork { worker: u64, count: u64 },
    Hold(u64),
    Release(u64),
    Finish(u64),
    Join(u64),
    Disconnect(u64),
    Lose(u64),
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let kind = prop_oneof![Just(Kind::Episode), Just(Kind::Grade)];
    // Counted back from the newest episode.
    let (episode, worker) = (0..12u64, 0..3u64);
    prop_oneof![
        8 => (kind, prop_oneof![Just("a"), Just("b")]).prop_map(|(kind, on)| Event::Submit(kind, on)),
        1 => (worker.clone(), 1..4u64).prop_map(|(worker, count)| Event::Fork { worker, count }),
        1 => episode.clone().prop_map(Event::Hold),
        3 => episode.clone().prop_map(Event::Release),
        5 => episode.prop_map(Event::Finish),
        2 => worker.clone().prop_map(Event::Join),
        1 => worker.clone().prop_map(Event::Disconnect),
        1 => worker.prop_map(Event::Lose),
        2 => (1..60u64).prop_map(Event::Wait),
    ]
}

struct Modelled {
    kind: Kind,
    runtime: &'static str,
    worker: Option<u64>,
    submitted: u64,
    holds: usize,
    /// When its lease began, until that has run out.
    leased: Option<u64>,
}

#[derive(Default)]
struct Model {
    now: u64,
    count: u64,
    /// In the order of their arrival.
    episodes: BTreeMap<EpisodeId, Modelled>,
    /// With the time at which it was cut off.
    workers: BTreeMap<u64, Option<u64>>,
}

impl Model {
    fn held_by(&self, worker: u64, kind: Option<Kind>) -> usize {
        let held = self.episodes.values().filter(|one| one.worker == Some(worker));
        held.filter(|one| kind.is_none_or(|kind| kind == one.kind)).count()
    }

    fn fits(&self, episode: &Modelled, worker: u64) -> bool {
        let (runtimes, episodes, grades) = WORKERS[worker as usize];
        self.workers.get(&worker) == Some(&None)
            && runtimes.contains(&episode.runtime)
            && self.held_by(worker, None) < episodes
            && (episode.kind == Kind::Episode || self.held_by(worker, Some(Kind::Grade)) < grades)
    }

    fn queue(&self) -> impl Iterator<Item = (&EpisodeId, &Modelled)> {
        self.episodes.iter().filter(|(_, one)| one.worker.is_none())
    }

    fn add(&mut self, kind: Kind, runtime: &'static str) -> EpisodeId {
        self.count += 1;
        let new =
            Modelled { kind, runtime, worker: None, submitted: self.now, holds: 1, leased: None };
        self.episodes.insert(id(self.count), new);
        id(self.count)
    }

    fn apply(&mut self, event: &Event, scheduler: &mut Scheduler) {
        let (now, count) = (at(self.now), self.count);
        let recent = |back: u64| id(count.saturating_sub(back));
        match *event {
            Event::Submit(kind, runtime) => {
                let new = self.add(kind, runtime);
                if scheduler.submit(new, need(kind, Some(runtime)), now).is_err() {
                    let refused = self.episodes.remove(&new).unwrap();
                    assert_eq!(self.queue().count(), BOUNDS.queue_size);
                    assert!(!(0..3).any(|worker| self.fits(&refused, worker)));
                }
            }
            Event::Fork { worker, count } => {
                let (runtimes, most, _) = WORKERS[worker as usize];
                let known = self.workers.contains_key(&worker);
                let room = if known { most - self.held_by(worker, None) } else { 0 };
                let forks: Vec<_> =
                    (0..count).map(|_| self.add(Kind::Episode, runtimes[0])).collect();
                let result = scheduler.submit_forks(&forks, WorkerId(worker), &runtimes[0].into());
                assert_eq!(result, if forks.len() <= room { Ok(()) } else { Err(NoRoom(room)) });
                if result.is_err() {
                    self.episodes.retain(|id, _| !forks.contains(id));
                }
            }
            Event::Hold(back) => {
                scheduler.hold(recent(back));
                if let Some(one) = self.episodes.get_mut(&recent(back)) {
                    (one.holds, one.leased) = (one.holds + 1, None);
                }
            }
            Event::Release(back) => {
                scheduler.release(recent(back), now);
                if let Some(one) = self.episodes.get_mut(&recent(back)) {
                    one.holds = one.holds.saturating_sub(1);
                    one.leased = (one.holds == 0).then_some(self.now);
                }
            }
            Event::Finish(back) => {
                scheduler.finish(recent(back));
                self.episodes.remove(&recent(back));
            }
            Event::Join(worker) => {
                let (runtimes, episodes, grades) = WORKERS[worker as usize];
                scheduler.join(WorkerId(worker), offer(runtimes, episodes, grades));
                self.workers.insert(worker, None);
            }
            Event::Disconnect(worker) => {
                scheduler.disconnect(WorkerId(worker), now);
                self.workers.entry(worker).and_modify(|since| *since = since.or(Some(self.now)));
            }
            Event::Lose(worker) => scheduler.lose(WorkerId(worker)),
            Event::Wait(seconds) => {
                self.now += seconds;
                scheduler.tick(at(self.now));
            }
        }
        for decision in decisions(scheduler) {
            self.accept(decision, event);
        }
    }

    /// Each decision must have its reason.
    fn accept(&mut self, decision: Decision, event: &Event) {
        match decision {
            Decision::Place { episode, worker: WorkerId(worker), runtime } => {
                if !matches!(event, Event::Fork { .. }) {
                    let oldest = self.queue().find(|(_, one)| self.fits(one, worker));
                    assert_eq!(oldest.map(|(id, _)| *id), Some(episode));
                }
                let placed = self.episodes.get_mut(&episode).unwrap();
                assert_eq!((placed.worker.replace(worker), runtime.name()), (None, placed.runtime));
            }
            Decision::End { episode, cause } => {
                let one = self.episodes.get_mut(&episode).unwrap();
                assert!(match cause {
                    Cause::QueueTimeout => one.worker.is_none() && one.submitted + 100 <= self.now,
                    Cause::LeaseExpired => one.leased.take().is_some_and(|at| at + 10 <= self.now),
                    Cause::Unwanted => one.kind == Kind::Grade && one.leased.take().is_some(),
                    Cause::WorkerLost => one.worker.is_some(),
                });
                if let (Some(worker), Cause::WorkerLost) = (one.worker, cause) {
                    assert!(self.is_lost(worker, event));
                } else if one.worker.is_some() {
                    return;
                }
                self.episodes.remove(&episode);
            }
            Decision::GiveUp(WorkerId(worker)) => {
                assert!(self.is_lost(worker, event));
                assert_eq!(self.held_by(worker, None), 0);
                self.workers.remove(&worker);
            }
        }
    }

    fn is_lost(&self, worker: u64, event: &Event) -> bool {
        matches!(*event, Event::Lose(lost) if lost == worker)
            || self.workers[&worker].is_some_and(|since| since + 30 <= self.now)
    }

    /// Each reason must have had its decision.
    fn check(&self, scheduler: &Scheduler, event: &Event) {
        let queued = self.queue().count();
        assert_eq!(
            (scheduler.queued(), scheduler.placed()),
            (queued, self.episodes.len() - queued)
        );
        assert!(queued <= BOUNDS.queue_size);
        for (_, one) in self.queue() {
            assert!(one.submitted + 100 > self.now);
            assert!(!(0..3).any(|worker| self.fits(one, worker)));
        }
        for one in self.episodes.values() {
            assert!(one.leased.is_none_or(|at| one.kind == Kind::Episode && at + 10 > self.now));
        }
        for &worker in self.workers.keys() {
            assert!(!self.is_lost(worker, event));
            assert!(self.held_by(worker, None) <= WORKERS[worker as usize].1);
        }
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_episode_is_lost_overtaken_left_waiting_or_placed_beyond_capacity(
        events in prop::collection::vec(event(), 0..200),
    ) {
        let (mut model, mut scheduler) = (Model::default(), Scheduler::new(BOUNDS));
        let ending = [Event::Lose(0), Event::Lose(1), Event::Lose(2), Event::Wait(100)];
        for event in events.iter().chain(&ending) {
            model.apply(event, &mut scheduler);
            model.check(&scheduler, event);
        }
        assert!(scheduler.episodes.is_empty() && scheduler.timers.is_empty());
        assert_eq!(scheduler.runtimes().count(), 0);
    }
}
