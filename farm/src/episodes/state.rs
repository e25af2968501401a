//! What the farm keeps under its one lock: the scheduler, and the things that its ids stand for.

use std::collections::HashMap;
use std::sync::Arc;

use rollfarm_proto::v1::Outcome;

use super::episode::{Episode, Placement};
use super::kept::{Kept, Key};
use super::records::Receipt;
use super::step::Answer;
use super::trials::Trials;
use crate::config::Config;
use crate::dispatch::link::Link;
use crate::scheduler::{Bounds, Decision, EpisodeId, Scheduler, WorkerId};

pub struct State {
    pub scheduler: Scheduler,
    pub links: HashMap<WorkerId, Arc<Link>>,
    pub trials: HashMap<WorkerId, Trials>,
    pub live: HashMap<EpisodeId, Arc<Episode>>,
    /// The live episodes that were asked for with a `request_id`.
    pub requested: HashMap<Key, Arc<Episode>>,
    /// By episode and by request. Apart from `answers`, so that large outputs cannot push them out.
    pub outcomes: Kept<Receipt<Arc<Outcome>>>,
    pub answers: Kept<Answer>,
    pub stopping: bool,
}

impl State {
    pub fn new(Config { farm, queue, .. }: &Config) -> Self {
        let half = usize::try_from(farm.retry_memory.as_u64() / 2).unwrap_or(usize::MAX);
        Self {
            scheduler: Scheduler::new(Bounds {
                queue_size: queue.size,
                queue_wait: queue.wait,
                lease: farm.lease,
                worker_grace: farm.worker_grace,
            }),
            links: HashMap::new(),
            trials: HashMap::new(),
            live: HashMap::new(),
            requested: HashMap::new(),
            outcomes: Kept::new(farm.retry_window, half),
            answers: Kept::new(farm.retry_window, half),
            stopping: false,
        }
    }

    /// Hands the scheduler's decisions to the episodes and links that they are about.
    pub fn carry_out(&mut self) {
        while let Some(decision) = self.scheduler.next_decision() {
            match decision {
                Decision::Place { episode, worker, runtime } => {
                    if let Some((episode, link)) =
                        self.live.get(&episode).zip(self.links.get(&worker))
                    {
                        let _ = episode.placement.set(Placement { link: link.clone(), runtime });
                    }
                }
                Decision::End { episode, cause } => {
                    if let Some(episode) = self.live.get(&episode) {
                        episode.end(cause.into());
                    }
                }
                Decision::GiveUp(worker) => {
                    self.trials.remove(&worker);
                    if let Some(link) = self.links.remove(&worker) {
                        link.close();
                        if !self.stopping {
                            tracing::warn!("worker {:?} is gone, with all that it held", link.name);
                        }
                    }
                }
            }
        }
    }
}
