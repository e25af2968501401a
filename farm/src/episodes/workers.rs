//! Workers coming and going.

use std::sync::Arc;

use rollfarm_proto::worker::Hello;
use tonic::Status;

use super::trials::Trial;
use super::{Farm, stopping};
use crate::dispatch::link::{Link, Session};
use crate::isolation;
use crate::scheduler::{Offer, Runtime, WorkerId};

impl Farm {
    /// Starts a worker's session, and says whether it resumes an earlier one.
    pub fn join(&self, hello: &Hello, own: bool) -> Result<(Arc<Link>, Session, bool), Status> {
        let id = WorkerId(hello.epoch);
        let runtimes = self.accepted(&hello.runtimes)?;
        let trials = runtimes.iter().map(|&name| {
            let tried = hello.runtimes.first().is_some_and(|first| first == name);
            (name.into(), if tried { Trial::Works } else { Trial::Untried })
        });
        let offer = Offer {
            runtimes: runtimes.iter().map(|&name| name.into()).collect(),
            max_episodes: hello.max_episodes as usize,
            max_grades: hello.max_grades as usize,
        };
        let (link, session, resumed) = self.with_state(|state, _| {
            if state.stopping && !state.links.contains_key(&id) {
                return Err(stopping());
            }
            let new = || Arc::new(Link::new(id, hello.name.clone(), own));
            let link = state.links.entry(id).or_insert_with(new).clone();
            state.trials.entry(id).or_insert_with(|| trials.collect());
            state.scheduler.join(id, offer);
            for snapshot in &hello.snapshot_ids {
                state.scheduler.add_snapshot(id, snapshot.as_str().into());
            }
            let (session, resumed) = link.attach();
            Ok((link, session, resumed))
        })?;
        let episodes = hello.max_episodes;
        tracing::info!(?runtimes, episodes, resumed, "worker {:?} joined", hello.name);
        self.joined.send_replace(true);
        Ok((link, session, resumed))
    }

    /// Those of a worker's runtimes that are strong enough. The scheduler hears of no other.
    fn accepted<'a>(&self, offered: &'a [String]) -> Result<Vec<&'a str>, Status> {
        let weakest = self.config.farm.weakest_runtime.as_deref();
        let mut runtimes: Vec<&str> = offered.iter().map(String::as_str).collect();
        runtimes.retain(|runtime| isolation::at_least(weakest).any(|name| name == *runtime));
        if runtimes.is_empty() {
            return Err(Status::failed_precondition(format!(
                "`farm.weakest_runtime` leaves {}, and the worker offers {}; change `worker.runtimes`",
                isolation::at_least(weakest).collect::<Vec<_>>().join(", "),
                offered.join(", ")
            )));
        }
        Ok(runtimes)
    }

    pub fn disconnect(&self, link: &Link, session: Session, reason: &str) {
        let unexpected = self.with_state(|state, now| {
            let current = link.detach(session);
            if current {
                state.scheduler.disconnect(link.id, now);
            }
            current && !state.stopping
        });
        if unexpected {
            tracing::warn!("worker {:?} is disconnected: {reason}", link.name);
        }
    }

    /// Gives up workers at once, with no grace period.
    pub fn lose_workers(&self, lost: impl Fn(&Link) -> bool) {
        self.with_state(|state, _| {
            for link in state.links.values().filter(|link| lost(link)) {
                state.scheduler.lose(link.id);
            }
        });
    }

    pub fn link(&self, id: WorkerId) -> Option<Arc<Link>> {
        self.with_state(|state, _| state.links.get(&id).cloned())
    }

    /// Returns once any worker has ever joined.
    pub async fn first_worker(&self) {
        let _ = self.joined.subscribe().wait_for(|&joined| joined).await;
    }

    pub fn offers(&self, runtime: &str) -> bool {
        self.with_state(|state, _| state.scheduler.runtimes().any(|one| one.name() == runtime))
    }

    /// Empty while there is no worker.
    pub fn runtimes(&self) -> Vec<Runtime> {
        self.with_state(|state, _| state.scheduler.runtimes().cloned().collect())
    }

    pub fn default_runtime(&self) -> Option<Runtime> {
        let configured = self.config.farm.runtime.as_deref().map(Runtime::from);
        configured
            .or_else(|| self.with_state(|state, _| state.scheduler.default_runtime().cloned()))
    }
}
