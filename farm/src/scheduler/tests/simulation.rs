//! Trainers and workers around a scheduler, with events that are lost, late and repeated.
//!
//! Some trainers would fill the farm for ever. All the others must still finish their work, though
//! they have the lowest priority, ask for groups, or ask for more while they hold some. Meanwhile
//! workers are cut off, drained and killed, clients die, and the farm restarts.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};

use super::ledger::{Episode, Ledger, Worker};
use super::*;

/// ROLLFARM_TEST_SEEDS asks for more.
const SEEDS: u64 = 8;
/// In simulated seconds. Only a trainer that is starved or deadlocked takes this long.
const DEADLINE: u64 = 10_000;
/// Rounds that each trainer must finish without a mishap.
const ROUNDS: usize = 4;

/// What a worker or the network tells the farm.
#[derive(Clone, Copy)]
enum Event {
    Finished(EpisodeId),
    Connected(WorkerId),
    Disconnected(WorkerId),
    Limited(WorkerId, usize),
    Draining(WorkerId),
}

struct Trainer {
    run: &'static str,
    priority: i32,
    kind: Kind,
    /// What it asks for in one round. It holds each while it waits for the next.
    asks: &'static [u64],
    /// It stops only when all others have finished.
    greedy: bool,
    holding: Vec<EpisodeId>,
    asked: usize,
    done_at: Option<u64>,
    rounds: usize,
}

fn trainers() -> Vec<Trainer> {
    let trainer = |run, priority, kind, asks, greedy| {
        let (holding, asked, done_at, rounds) = Default::default();
        Trainer { run, priority, kind, asks, greedy, holding, asked, done_at, rounds }
    };
    let mut all = vec![
        trainer("big/lowly", -1, Kind::Episode, &[1], false),
        trainer("big/lowly", -1, Kind::Grade, &[1], false),
        trainer("big/groups", 0, Kind::Episode, &[8], false),
        trainer("other/groups", 0, Kind::Episode, &[8], false),
        trainer("other/holds", 0, Kind::Episode, &[6, 1], false),
        trainer("capped/groups", 0, Kind::Episode, &[3], false),
    ];
    all.extend((0..16).map(|_| trainer("big/flood", 5, Kind::Episode, &[1], true)));
    all.extend((0..6).map(|_| trainer("big/flood", 5, Kind::Grade, &[1], true)));
    all.extend((0..4).map(|_| trainer("capped/flood", 5, Kind::Episode, &[1], true)));
    all
}

struct World {
    random: StdRng,
    now: u64,
    scheduler: Scheduler,
    ledger: Ledger,
    /// The workers that are really there, each with the time until which it is cut off.
    machines: BTreeMap<WorkerId, u64>,
    network: Vec<(u64, Event)>,
    /// Episodes that their workers have ended. They say so until the farm has heard.
    over: BTreeSet<EpisodeId>,
    last_number: u64,
    faults: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let capped = Quota { max_placed: Counts { episodes: 3, grades: 1 }, ..Quota::default() };
        let quotas = Quotas { clients: [("capped".into(), capped)].into(), ..Quotas::default() };
        let (machines, network, over) = Default::default();
        Self {
            random: StdRng::seed_from_u64(seed),
            scheduler: Scheduler::new(BOUNDS, quotas.clone()),
            ledger: Ledger { quotas, ..Ledger::default() },
            now: 0,
            machines,
            network,
            over,
            last_number: 0,
            faults: !seed.is_multiple_of(4),
        }
    }

    fn mishap(&mut self, chance: f64) -> bool {
        self.faults && self.random.random_bool(chance)
    }

    fn send(&mut self, event: Event) {
        let copies = if self.faults { self.random.random_range(0..3) } else { 1 };
        for _ in 0..copies {
            let delay = if self.mishap(0.1) { self.random.random_range(1..40) } else { 0 };
            self.network.push((self.now + delay, event));
        }
    }

    fn second(&mut self) {
        self.now += 1;
        self.run_workers();
        let (due, later) = self.network.drain(..).partition(|&(when, _)| when <= self.now);
        self.network = later;
        Vec::into_iter(due).for_each(|(_, event)| self.deliver(event));
        self.scheduler.tick(at(self.now));
        self.carry_out();
        if self.mishap(0.002) {
            self.restart();
        }
        self.ledger.check(&self.scheduler);
    }

    fn run_workers(&mut self) {
        while self.machines.len() < 3 {
            self.last_number += 1;
            self.machines.insert(WorkerId(self.last_number), 0);
        }
        for (worker, cut_until) in self.machines.clone() {
            if self.mishap(0.001) {
                self.machines.remove(&worker);
            } else if self.mishap(0.002) {
                self.machines.insert(worker, self.now + self.random.random_range(1..60));
            } else if self.mishap(0.001) {
                self.send(Event::Draining(worker));
            } else if cut_until <= self.now {
                let limit = if self.mishap(0.05) { self.random.random_range(0..4) } else { 4 };
                self.send(Event::Limited(worker, limit));
                if !self.ledger.workers.get(&worker).is_some_and(|known| known.connected) {
                    self.send(Event::Connected(worker));
                }
            }
        }
        let is_heard = |worker| self.machines.get(worker).is_some_and(|&cut| cut <= self.now);
        let silent = self.ledger.workers.keys().filter(|worker| !is_heard(worker));
        let mut events: Vec<_> = silent.map(|&worker| Event::Disconnected(worker)).collect();
        self.over.retain(|episode| self.ledger.episodes.contains_key(episode));
        events.extend(self.over.iter().map(|&episode| Event::Finished(episode)));
        events.into_iter().for_each(|event| self.send(event));
    }

    fn deliver(&mut self, event: Event) {
        let (now, scheduler) = (at(self.now), &mut self.scheduler);
        let mut change = |worker, change: &dyn Fn(&mut Worker)| {
            self.ledger.workers.get_mut(&worker).map(change);
        };
        match event {
            Event::Finished(episode) => {
                self.ledger.episodes.remove(&episode);
                scheduler.finish(episode, now);
            }
            Event::Disconnected(worker) => {
                change(worker, &|known| known.connected = false);
                scheduler.disconnect(worker, now);
            }
            Event::Limited(worker, episodes) => {
                change(worker, &|known| known.limit.episodes = episodes);
                scheduler.limit(worker, Counts { episodes, grades: 1 }, now);
            }
            Event::Draining(worker) => {
                change(worker, &|known| known.draining = true);
                scheduler.drain(worker, now);
            }
            Event::Connected(worker) => {
                let offer = offer(&["a"], 4, 1);
                scheduler.introduce(worker, offer.clone());
                let held =
                    self.ledger.episodes.iter().filter(|(_, one)| one.worker == Some(worker));
                held.for_each(|(&episode, _)| scheduler.find(worker, episode));
                let new = Worker { limit: offer.most, offer, connected: true, draining: false };
                self.ledger.workers.entry(worker).or_insert(new).connected = true;
                scheduler.connect(worker, now);
            }
        }
        self.carry_out();
    }

    fn carry_out(&mut self) {
        for decision in decisions(&mut self.scheduler) {
            match decision {
                Decision::Place { episode, worker, runtime } => {
                    self.ledger.place(episode, worker, &runtime);
                }
                Decision::End { episode, cause } => {
                    assert_ne!(cause, Cause::QueueTimeout);
                    if cause == Cause::WorkerLost || self.ledger.episodes[&episode].worker.is_none()
                    {
                        self.ledger.episodes.remove(&episode).expect("an episode ended twice");
                    } else {
                        self.over.insert(episode);
                    }
                }
                Decision::GiveUp { worker, .. } => {
                    let holds = |one: &Episode| one.worker == Some(worker);
                    assert!(!self.ledger.episodes.values().any(holds), "an episode was left");
                    self.ledger.workers.remove(&worker);
                }
                Decision::Dismiss(worker) => {
                    let holds = |one: &Episode| one.worker == Some(worker);
                    assert!(!self.ledger.episodes.values().any(holds), "a worker was still busy");
                    self.machines.remove(&worker);
                }
            }
        }
    }

    /// The queue is lost, and those who hold the other episodes call again.
    fn restart(&mut self) {
        let before = std::mem::replace(
            &mut self.scheduler,
            Scheduler::new(BOUNDS, self.ledger.quotas.clone()),
        );
        self.ledger.workers.clear();
        self.ledger.episodes.retain(|_, episode| episode.worker.is_some());
        for (&id, Episode { request, .. }) in &self.ledger.episodes {
            self.scheduler.expect(id, request.run.clone(), request.lane.kind, at(self.now));
            (0..before.episodes[&id].holds).for_each(|_| self.scheduler.hold(id));
        }
    }

    fn train(&mut self, trainer: &mut Trainer, wanted: bool) {
        let state = |id| self.ledger.episodes.get(id).map(|episode| episode.worker.is_some());
        let is_hit = trainer.holding.iter().any(|id| state(id).is_none());
        let is_waiting = trainer.holding.iter().any(|id| state(id) == Some(false));
        if is_hit || self.mishap(0.0005) {
            // It gives up, or dies. Either way only leases clear up after it.
            for episode in trainer.holding.drain(..) {
                self.scheduler.release(episode, at(self.now));
                self.carry_out();
            }
            (trainer.asked, trainer.done_at) = (0, None);
        } else if is_waiting {
        } else if let Some(&count) = trainer.asks.get(trainer.asked) {
            if wanted || trainer.asked > 0 {
                self.ask(trainer, count);
            }
        } else if *trainer.done_at.get_or_insert(self.now + self.random.random_range(1..12))
            <= self.now
        {
            self.over.extend(trainer.holding.drain(..));
            (trainer.asked, trainer.done_at, trainer.rounds) = (0, None, trainer.rounds + 1);
        }
    }

    fn ask(&mut self, trainer: &mut Trainer, count: u64) {
        let mut request = request(self.last_number + 1..=self.last_number + count, trainer.run);
        self.last_number += count;
        let avoid = self.machines.keys().copied().choose(&mut self.random);
        request.priority = trainer.priority;
        request.lane = Lane {
            kind: trainer.kind,
            runtime: Some("a".into()),
            verifier: None,
            avoid: avoid.filter(|_| trainer.kind == Kind::Grade && self.mishap(0.1)),
        };
        // While workers are being replaced, a group may be too large. It asks again.
        if self.scheduler.submit(request.clone(), at(self.now)).is_ok() {
            for &id in &request.episodes {
                self.ledger.episodes.insert(id, Episode { request: request.clone(), worker: None });
            }
            trainer.holding.extend(request.episodes);
            trainer.asked += 1;
        }
        self.carry_out();
    }
}

#[test]
fn no_episode_is_lost_no_worker_overfull_no_run_starved_and_no_group_deadlocked() {
    let seeds = std::env::var("ROLLFARM_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut world, mut trainers) = (World::new(seed), trainers());
        let is_behind = |trainer: &Trainer| !trainer.greedy && trainer.rounds < ROUNDS;
        while let Some(behind) = trainers.iter().find(|trainer| is_behind(trainer)) {
            assert!(world.now < DEADLINE, "{} has done {} rounds", behind.run, behind.rounds);
            world.second();
            trainers.iter_mut().for_each(|trainer| world.train(trainer, true));
        }
        while !world.ledger.episodes.is_empty() {
            assert!(world.now < 2 * DEADLINE, "episodes are left");
            world.second();
            trainers.iter_mut().for_each(|trainer| world.train(trainer, false));
        }
        for worker in world.ledger.workers.keys() {
            world.scheduler.lose(*worker, at(world.now));
        }
        assert!(world.scheduler.timers.is_empty() && world.scheduler.runs().count() == 0);
    }
}
