//! The events that are about workers.

use super::{
    Asset, Cause, Counts, Decision, EpisodeId, Member, Offer, Place, Runtime, Scheduler, Time,
    Timer, WorkerId,
};

impl Scheduler {
    /// Those of every worker that has not been given up.
    pub fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.fleet.runtimes()
    }

    pub fn default_runtime(&self) -> Option<&Runtime> {
        self.fleet.default_runtime()
    }

    pub fn worker(&self, worker: WorkerId) -> Option<&Member> {
        self.fleet.get(worker)
    }

    /// A worker has introduced itself, for the first time or again. It is given nothing until
    /// [`Scheduler::connect`], so that what it already holds can be counted first.
    pub fn introduce(&mut self, worker: WorkerId, offer: Offer) {
        self.fleet.add(worker, offer);
    }

    /// The worker holds this episode, if that is one that is missing.
    pub fn find(&mut self, worker: WorkerId, episode: EpisodeId) {
        let entry = self.episodes.get_mut(&episode).filter(|entry| entry.place == Place::Missing);
        let Some(entry) = entry.filter(|_| self.fleet.get(worker).is_some()) else { return };
        entry.place = Place::On(worker);
        self.fleet.change(worker, |member| member.occupy(episode, entry.kind));
        self.timers.clear(Timer::Wait(episode));
    }

    pub fn connect(&mut self, worker: WorkerId, now: Time) {
        self.fleet.change(worker, |member| member.connected = true);
        self.timers.clear(Timer::Grace(worker));
        self.dismiss_if_drained(worker);
        self.take_all_turns(now);
    }

    /// The worker's machine has memory, processes and disk for only this many in all.
    pub fn limit(&mut self, worker: WorkerId, limit: Counts, now: Time) {
        let before =
            self.fleet.change(worker, |member| std::mem::replace(&mut member.limit, limit));
        if before.is_some_and(|before| before != limit) {
            self.take_all_turns(now);
        }
    }

    /// The worker gets no more episodes, and is dismissed after its last.
    pub fn drain(&mut self, worker: WorkerId, now: Time) {
        let was = self.fleet.change(worker, |member| std::mem::replace(&mut member.draining, true));
        if was == Some(false) {
            self.dismiss_if_drained(worker);
            self.take_all_turns(now);
        }
    }

    /// The worker gets no more episodes that need this runtime, though it offers it.
    pub fn withhold(&mut self, worker: WorkerId, runtime: &Runtime, now: Time) {
        self.fleet.change(worker, |member| member.withheld.insert(runtime.clone()));
        self.take_all_turns(now);
    }

    /// Undoes [`Scheduler::withhold`].
    pub fn restore(&mut self, worker: WorkerId, runtime: &Runtime, now: Time) {
        self.fleet.change(worker, |member| member.withheld.remove(runtime));
        self.take_all_turns(now);
    }

    pub fn add_asset(&mut self, worker: WorkerId, asset: Asset) {
        self.fleet.change(worker, |member| member.add_asset(asset));
    }

    /// A worker's connection broke. It gets no new episodes, and keeps its own for a while.
    pub fn disconnect(&mut self, worker: WorkerId, now: Time) {
        let was = self.fleet.change(worker, |member| std::mem::take(&mut member.connected));
        if was == Some(true) {
            self.timers.set(Timer::Grace(worker), now + self.bounds.worker_grace);
            self.take_all_turns(now);
        }
    }

    /// A worker is gone for good.
    pub fn lose(&mut self, worker: WorkerId, now: Time) {
        let Some(episodes) = self.fleet.remove(worker) else { return };
        self.timers.clear(Timer::Grace(worker));
        for &episode in &episodes {
            self.forget(episode);
            self.decisions.push_back(Decision::End { episode, cause: Cause::WorkerLost });
        }
        self.decisions.push_back(Decision::GiveUp { worker, episodes: episodes.len() });
        self.take_all_turns(now);
    }

    pub(super) fn dismiss_if_drained(&mut self, worker: WorkerId) {
        let is_done = |one: &Member| one.draining && one.connected && one.used == Counts::default();
        if self.fleet.get(worker).is_some_and(is_done) {
            self.decisions.push_back(Decision::Dismiss(worker));
        }
    }
}
