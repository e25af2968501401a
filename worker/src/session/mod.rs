//! A worker's life: it joins a farm, works for it, and joins again when the connection breaks.

mod client;
mod connection;
mod dial;
mod ledger;
mod pipe;
mod ticket;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use backon::{BackoffBuilder, ExponentialBuilder};
use rollfarm_proto::worker::Hello;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::client::Bearer;
use self::connection::{Connection, Failure};
use self::dial::Address;
pub use self::dial::dial;
use self::ledger::Ledger;
pub(crate) use self::pipe::{Broken, Pipe, PipeReader, PipeWriter};
pub(crate) use self::ticket::Ticket;
use crate::config::Config;
use crate::episode::{Episodes, Machine};
use crate::images::Store;
use crate::pool::Pool;
use crate::snapshot::Snapshots;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// However short the grace period, the first connection gets this long.
const MIN_FIRST_WAIT: Duration = Duration::from_secs(30);

/// What a worker does once its farm has been out of reach for the grace period, and it has ended
/// its episodes and slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnLoss {
    Exit,
    Redial,
}

/// Works for the farm at `url` until `shutdown`, and leaves nothing running.
pub async fn run(
    config: Config,
    url: &str,
    token: Option<&str>,
    on_loss: OnLoss,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let farm =
        Farm { url, address: Address::parse(url)?, bearer: token.map(Bearer::new).transpose()? };
    let state = &config.worker.state_dir;
    let store = Store::open(&state.join("images"), &config.images)?;
    let snapshots = Snapshots::open(&state.join("snapshots"), &config.snapshots, store.clone())?;
    let _sweeper = AbortOnDropHandle::new(tokio::spawn(snapshots.clone().keep_sweeping()));
    let result = loop {
        // Not cut short by a shutdown: a pool that is half started could not be cleared away.
        let pool = Pool::start(&config, store.clone()).await?;
        let (config, store, snapshots) = (config.clone(), store.clone(), snapshots.clone());
        let mut shift = Shift::new(Arc::new(Machine { config, pool, store, snapshots }));
        let ended = shutdown.run_until_cancelled(shift.work(&farm, on_loss)).await;
        shift.end().await;
        match ended {
            None => break Ok(()),
            Some(Failure::Unreachable(error)) if on_loss == OnLoss::Redial => {
                tracing::warn!("{error:#}; ended all episodes and slots");
            }
            Some(Failure::Unreachable(error) | Failure::Rejected(error)) => break Err(error),
        }
    };
    store.flush().await;
    result
}

struct Farm<'a> {
    url: &'a str,
    address: Address,
    bearer: Option<Bearer>,
}

/// A worker as one farm knows it: one epoch, one pool of slots, and the episodes in them.
struct Shift {
    machine: Arc<Machine>,
    epoch: u64,
    farm_epoch: Option<u64>,
    ledger: Ledger,
    episodes: Episodes,
}

impl Shift {
    fn new(machine: Arc<Machine>) -> Self {
        let episodes = Episodes::new(machine.clone());
        Self {
            machine,
            epoch: rand::random(),
            farm_epoch: None,
            ledger: Ledger::default(),
            episodes,
        }
    }

    async fn work(&mut self, farm: &Farm<'_>, on_loss: OnLoss) -> Failure {
        loop {
            // Before the first welcome there is nothing to give up.
            let grace = match (self.farm_epoch, on_loss) {
                (None, OnLoss::Redial) => Duration::MAX,
                (None, OnLoss::Exit) => self.machine.config.worker.grace.max(MIN_FIRST_WAIT),
                (Some(_), _) => self.machine.config.worker.grace,
            };
            let connection = match self.join(farm, grace).await {
                Ok(connection) => connection,
                Err(failure) => return failure,
            };
            let welcome = connection.welcome;
            let known = self.farm_epoch.replace(welcome.farm_epoch);
            if known.is_some_and(|known| known != welcome.farm_epoch || !welcome.resumed) {
                tracing::warn!("the farm no longer knows this worker's episodes; ending them");
                self.ledger = Ledger::default();
                self.episodes.abandon().await;
                self.episodes = Episodes::new(self.machine.clone());
            }
            tracing::info!("joined the farm at {}", farm.url);
            let error = connection.serve(&self.ledger, &self.episodes, &self.machine.pool).await;
            tracing::warn!("lost the farm at {}: {error:#}", farm.url);
            sleep(FIRST_RETRY).await;
        }
    }

    async fn join(&self, farm: &Farm<'_>, grace: Duration) -> Result<Connection, Failure> {
        let mut last_error = None;
        let attempts = async {
            let backoff = ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_jitter();
            let mut delays = backoff.with_max_delay(LONGEST_RETRY).without_max_times().build();
            loop {
                match Connection::open(&farm.address, farm.bearer.clone(), self.hello().await).await
                {
                    Ok(connection) => return Ok(connection),
                    Err(Failure::Rejected(error)) => return Err(error),
                    Err(Failure::Unreachable(error)) => {
                        if last_error.is_none() {
                            tracing::warn!(
                                "cannot reach {}, and will keep trying: {error:#}",
                                farm.url
                            );
                        }
                        last_error = Some(error);
                    }
                }
                sleep(delays.next().unwrap_or(LONGEST_RETRY)).await;
            }
        };
        match timeout(grace, attempts).await {
            Ok(joined) => joined
                .with_context(|| format!("the farm at {} refused this worker", farm.url))
                .map_err(Failure::Rejected),
            Err(elapsed) => {
                let gone = format!("the farm at {} has been out of reach for {grace:?}", farm.url);
                Err(Failure::Unreachable(last_error.unwrap_or(elapsed.into()).context(gone)))
            }
        }
    }

    async fn hello(&self) -> Hello {
        let worker = &self.machine.config.worker;
        Hello {
            name: worker.name.clone(),
            epoch: self.epoch,
            version: env!("CARGO_PKG_VERSION").into(),
            runtimes: self.machine.pool.runtimes(),
            max_episodes: worker.max_episodes,
            max_grades: worker.max_grades,
            snapshot_ids: self.machine.snapshots.ids().await,
        }
    }

    async fn end(self) {
        self.ledger.detach();
        self.episodes.abandon().await;
        self.machine.pool.shutdown().await;
    }
}
