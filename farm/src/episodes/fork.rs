//! Forks: a snapshot of the parent, and new episodes from it on the same worker.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::try_join_all;
use rollfarm_proto::v1::{Action, ForkResponse, Snapshot, action};
use tonic::Status;

use super::episode::{Episode, Placement};
use super::step::Answer;
use super::{Farm, Hold, Job, Key, Order, Receipt, life, no_such_episode};
use crate::record::EpisodeRow;
use crate::scheduler::{EpisodeId, NoRoom};

/// Nobody asked for a fork's snapshot, so it does not take up disk for as long as others do.
const SNAPSHOT_SECONDS: f64 = 3600.0;

impl Farm {
    pub async fn fork(
        self: &Arc<Self>,
        id: EpisodeId,
        key: Option<Key>,
        count: u32,
    ) -> Result<ForkResponse, Status> {
        self.once(id, key, |farm, parent| farm.make_forks(parent, count)).await
    }

    async fn make_forks(
        self: Arc<Self>,
        parent: Arc<Episode>,
        count: u32,
    ) -> Result<Answer, Status> {
        let (placement, row) = parent.running().ok_or_else(|| no_such_episode(parent.id))?;
        // Room comes first, so that a refusal leaves no snapshot step behind.
        let Some(forks) = self.reserve(&parent, placement, count)? else {
            return Ok(Answer::over(parent.outcome.wait().await));
        };
        let kind = action::Kind::Snapshot(Snapshot { expires_after_seconds: SNAPSHOT_SECONDS });
        let answer = self.take(&parent, Action { kind: Some(kind) }, Bytes::new(), None).await;
        let Some(taken) = answer.as_ref().ok().and_then(Answer::observation) else {
            self.with_state(|state, _| {
                for fork in &forks {
                    state.scheduler.finish(fork.episode.id);
                    state.live.remove(&fork.episode.id);
                }
            });
            return answer;
        };

        let (parent_id, parent_step) = (row.episode_id.clone(), Some(taken.index));
        let order = Arc::new(Order {
            key: None,
            row: EpisodeRow { parent_id, parent_step, started_at: None, ..row.clone() },
            job: Job::Fork(taken.snapshot_id.clone()),
        });
        for fork in &forks {
            self.tasks.spawn(life::live(self.clone(), fork.episode.clone(), order.clone()));
        }
        let opened = try_join_all(forks.iter().map(Hold::opening)).await?;
        let Receipt { value, journaled } = answer?;
        let journaled = journaled && opened.iter().all(|fork| fork.journaled);
        let forks = opened.into_iter().map(|fork| fork.value).collect();
        Ok(Receipt {
            value: Arc::new(ForkResponse { forks, ..Arc::unwrap_or_clone(value) }),
            journaled,
        })
    }

    /// `None` if the parent is ending.
    fn reserve(
        self: &Arc<Self>,
        parent: &Episode,
        Placement { link, runtime }: &Placement,
        count: u32,
    ) -> Result<Option<Vec<Hold>>, Status> {
        let forks: Vec<_> = (0..count).map(|_| Episode::new()).collect();
        let ids: Vec<_> = forks.iter().map(|fork| fork.id).collect();
        self.with_state(|state, _| {
            if parent.ending.initialized() {
                return Ok(None);
            }
            state.scheduler.submit_forks(&ids, link.id, runtime).map_err(|NoRoom(room)| {
                Status::resource_exhausted(format!(
                    "count: worker {:?} has room for {room} more episodes, not {count}; \
                     close some, or raise `worker.max_episodes`",
                    link.name
                ))
            })?;
            state.live.extend(ids.into_iter().zip(forks.iter().cloned()));
            Ok(Some(
                forks.into_iter().map(|episode| Hold { farm: self.clone(), episode }).collect(),
            ))
        })
    }
}
