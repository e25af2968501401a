//! The running farm: it feeds the scheduler, carries out its decisions, and sees each episode
//! through to one recorded outcome.
//!
//! Work is done by tasks of the farm's own, and a call only waits for it. So a call that is dropped
//! loses nothing, and one that is sent again finds the work that the first began.

mod episode;
mod excerpt;
mod fork;
mod kept;
mod life;
mod records;
mod relay;
mod state;
mod step;
mod trials;
mod workers;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rollfarm_proto::v1::{OpenEpisodeResponse, Outcome};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tonic::Status;

pub use self::episode::Ending;
use self::episode::Episode;
pub use self::kept::Key;
use self::kept::Recalled;
pub use self::life::{Job, Order};
use self::records::{Receipt, Records};
use self::state::State;
use crate::config::Config;
use crate::http::metrics::Census;
use crate::record::{self, Recorder};
use crate::scheduler::{EpisodeId, QueueFull, Time};

/// How late a lease, a wait in the queue or a grace period may run out.
const TICK: Duration = Duration::from_millis(100);

/// How long workers have to end their episodes when the farm stops.
const STOP_WAIT: Duration = Duration::from_secs(10);

pub struct Farm {
    pub config: Config,
    records: Records,
    started: Instant,
    state: Mutex<State>,
    tasks: TaskTracker,
    joined: watch::Sender<bool>,
    trial_ended: watch::Sender<()>,
}

/// Keeps an episode's lease from running while a call waits on it.
pub struct Hold {
    farm: Arc<Farm>,
    episode: Arc<Episode>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.farm.with_state(|state, now| state.scheduler.release(self.episode.id, now));
    }
}

/// An episode that a call has asked for or named.
pub enum Found {
    Live(Hold),
    Ended(Receipt<Arc<Outcome>>),
}

pub enum Refusal {
    QueueFull,
    Other(Status),
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::QueueFull => Self::resource_exhausted(
                "the queue is full; try again later, add workers or raise `queue.size`",
            ),
            Refusal::Other(status) => status,
        }
    }
}

impl Farm {
    pub async fn start(config: Config) -> Result<Arc<Self>, record::Error> {
        let recorder = match &config.farm.out {
            Some(out) => Some(Recorder::open(out, &config.records).await?),
            None => None,
        };
        let farm = Arc::new(Self {
            records: Records(recorder),
            started: Instant::now(),
            state: Mutex::new(State::new(&config)),
            tasks: TaskTracker::new(),
            joined: watch::Sender::new(false),
            trial_ended: watch::Sender::new(()),
            config,
        });
        let weak = Arc::downgrade(&farm);
        tokio::spawn(async move {
            while weak.upgrade().map(|farm| farm.tick()).is_some() {
                tokio::time::sleep(TICK).await;
            }
        });
        Ok(farm)
    }

    /// Refuses new episodes, and returns once every one that there is has its outcome.
    pub async fn stop(&self, ending: Ending) {
        self.with_state(|state, _| {
            state.stopping = true;
            state.live.values().for_each(|episode| episode.end(ending));
        });
        self.tasks.close();
        self.lose_workers(|link| !link.is_connected());
        if tokio::time::timeout(STOP_WAIT, self.tasks.wait()).await.is_err() {
            self.lose_workers(|_| true);
            self.tasks.wait().await;
        }
    }

    pub fn recorder(&self) -> Option<&Recorder> {
        self.records.0.as_ref()
    }

    pub async fn flush(&self) -> Result<(), Status> {
        self.records.flush().await
    }

    /// Starts an episode, or finds the one that this request has started before.
    pub fn admit(self: &Arc<Self>, order: &Arc<Order>) -> Result<Found, Refusal> {
        let ready = self.records.ready();
        self.with_state(|state, now| {
            if let Some(key) = order.key {
                if let Some(episode) = state.requested.get(&key) {
                    state.scheduler.hold(episode.id);
                    return Ok(Found::Live(Hold { farm: self.clone(), episode: episode.clone() }));
                }
                match state.outcomes.recall(key) {
                    Recalled::Result(outcome) => return Ok(Found::Ended(outcome)),
                    Recalled::Dropped => return Err(Refusal::Other(no_longer_kept())),
                    Recalled::Unknown => {}
                }
            }
            if state.stopping {
                return Err(Refusal::Other(stopping()));
            }
            ready.map_err(Refusal::Other)?;
            let episode = Episode::new();
            if let Some(need) = order.need() {
                let submitted = state.scheduler.submit(episode.id, need, now);
                submitted.map_err(|QueueFull| Refusal::QueueFull)?;
            }
            state.live.insert(episode.id, episode.clone());
            state.requested.extend(order.key.map(|key| (key, episode.clone())));
            self.tasks.spawn(life::live(self.clone(), episode.clone(), order.clone()));
            Ok(Found::Live(Hold { farm: self.clone(), episode }))
        })
    }

    /// Waits until the episode is open, or has ended without having been.
    pub async fn opening(&self, found: &Found) -> Result<OpenEpisodeResponse, Status> {
        let receipt = match found {
            Found::Live(hold) => hold.opening().await?,
            Found::Ended(outcome) => never_opened(outcome),
        };
        self.records.acknowledge(receipt)
    }

    pub async fn outcome(&self, found: &Found) -> Result<Outcome, Status> {
        let receipt = match found {
            Found::Live(hold) => hold.episode.outcome.wait().await,
            Found::Ended(outcome) => outcome,
        };
        self.records.acknowledge(receipt.clone()).map(Arc::unwrap_or_clone)
    }

    /// Ends an episode, unless something else already has, and returns its one outcome.
    pub async fn end(self: &Arc<Self>, id: EpisodeId, ending: Ending) -> Result<Outcome, Status> {
        let found = self.find(id)?;
        if let Found::Live(hold) = &found {
            hold.episode.end(ending);
        }
        self.outcome(&found).await
    }

    /// Begins a new lease, and returns whether the episode goes on.
    pub fn renew(&self, id: EpisodeId) -> bool {
        self.with_state(|state, now| {
            state.scheduler.hold(id);
            state.scheduler.release(id, now);
            state.live.get(&id).is_some_and(|episode| !episode.ending.initialized())
        })
    }

    pub fn census(&self) -> Census {
        self.with_state(|state, _| Census {
            queued: state.scheduler.queued(),
            running: state.scheduler.placed(),
            workers: state.links.values().cloned().collect(),
        })
    }

    fn find(self: &Arc<Self>, id: EpisodeId) -> Result<Found, Status> {
        self.with_state(|state, _| {
            if let Some(episode) = state.live.get(&id).filter(|live| live.running().is_some()) {
                state.scheduler.hold(id);
                return Ok(Found::Live(Hold { farm: self.clone(), episode: episode.clone() }));
            }
            match state.outcomes.recall(id.into()) {
                Recalled::Result(outcome) => Ok(Found::Ended(outcome)),
                Recalled::Dropped | Recalled::Unknown => Err(no_such_episode(id)),
            }
        })
    }

    fn tick(&self) {
        self.with_state(|state, now| {
            state.scheduler.tick(now);
            state.outcomes.expire(now);
            state.answers.expire(now);
        });
    }

    /// `event` must not drop a [`Hold`], which takes the same lock.
    fn with_state<T>(&self, event: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = event(&mut state, Time(self.started.elapsed()));
        state.carry_out();
        result
    }
}

impl Found {
    /// Returns once the episode is no longer in the queue.
    pub async fn dequeued(&self) {
        if let Self::Live(Hold { episode, .. }) = self {
            tokio::select! {
                _ = episode.placement.wait() => {}
                _ = episode.outcome.wait() => {}
            }
        }
    }
}

impl Hold {
    async fn opening(&self) -> Result<Receipt<OpenEpisodeResponse>, Status> {
        tokio::select! {
            biased;
            outcome = self.episode.outcome.wait() => Ok(never_opened(outcome)),
            opened = self.episode.opened.wait() => {
                let Receipt { value: row, journaled } = opened.as_ref().map_err(Status::clone)?;
                let (episode_id, runtime) = (row.episode_id.clone(), row.runtime.clone());
                let value = OpenEpisodeResponse { episode_id, runtime, outcome: None };
                Ok(Receipt { value, journaled: *journaled })
            }
        }
    }
}

fn never_opened(
    Receipt { value, journaled }: &Receipt<Arc<Outcome>>,
) -> Receipt<OpenEpisodeResponse> {
    let (episode_id, runtime) = (value.episode_id.clone(), value.runtime.clone());
    let value = OpenEpisodeResponse { episode_id, runtime, outcome: Some(Outcome::clone(value)) };
    Receipt { value, journaled: *journaled }
}

pub fn no_such_episode(id: impl std::fmt::Display) -> Status {
    Status::not_found(format!("episode_id: this farm has no episode {id}, or it ended long ago"))
}

fn no_longer_kept() -> Status {
    Status::already_exists(
        "request_id: the request has been carried out, and its result is no longer kept; \
         it is in the records",
    )
}

fn stopping() -> Status {
    Status::unavailable("the farm is shutting down")
}
