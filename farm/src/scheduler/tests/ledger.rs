//! The simulation's own account of every episode and worker, against which decisions are checked.

use std::collections::BTreeMap;

use super::*;

pub struct Episode {
    pub request: Request,
    pub worker: Option<WorkerId>,
}

/// A worker, as far as the scheduler has been told.
pub struct Worker {
    pub offer: Offer,
    pub limit: Counts,
    pub connected: bool,
    pub draining: bool,
}

#[derive(Default)]
pub struct Ledger {
    pub quotas: Quotas,
    /// Those that have neither been finished nor lost.
    pub episodes: BTreeMap<EpisodeId, Episode>,
    pub workers: BTreeMap<WorkerId, Worker>,
}

impl Ledger {
    pub fn count(&self, kind: Kind, counts: impl Fn(&Episode) -> bool) -> usize {
        let placed = |one: &&Episode| one.worker.is_some() && one.request.lane.kind == kind;
        self.episodes.values().filter(placed).filter(|one| counts(one)).count()
    }

    pub fn place(&mut self, id: EpisodeId, on: WorkerId, runtime: &Runtime) {
        let episode = self.episodes.get_mut(&id).expect("an unknown episode was placed");
        assert_eq!(episode.worker.replace(on), None, "an episode was placed twice");
        let Request { run, lane, .. } = episode.request.clone();
        let (kind, worker) = (lane.kind, &self.workers[&on]);
        assert!(worker.connected && !worker.draining, "a worker was closed to episodes");
        assert!(worker.offer.runtimes.contains(runtime) && lane.runtime.as_ref() == Some(runtime));
        let most = worker.offer.most[kind].min(worker.limit[kind]);
        assert!(self.count(kind, |one| one.worker == Some(on)) <= most, "a worker is overfull");
        if let Some(quota) = self.quotas.clients.get(run.client.name()) {
            let held = self.count(kind, |one| one.request.run.client == run.client);
            assert!(held <= quota.max_placed[kind], "a client is over its quota");
        }
    }

    /// For when all decisions have been carried out.
    pub fn check(&self, scheduler: &Scheduler) {
        assert_eq!(scheduler.episodes.len(), self.episodes.len(), "an episode was lost or kept");
        let queued = || self.episodes.values().filter(|one| one.worker.is_none());
        assert_eq!(scheduler.queued(), queued().count());
        for other in queued().flat_map(|one| &one.request.episodes) {
            let waits = self.episodes.get(other).is_some_and(|other| other.worker.is_none());
            assert!(waits, "a group was split");
        }
    }
}
