//! The farm's metrics, but for the recorder's own. Labels take only a few fixed values.

use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use rollfarm_proto::v1::{Action, Status};
use rollfarm_proto::worker::Heartbeat;

use crate::api::action;
use crate::dispatch::link::Link;
use crate::record::{self, status_name};

const EPISODES: &str = "rollfarm_episodes_total";
const RUNNING: &str = "rollfarm_running_episodes";
const QUEUED: &str = "rollfarm_queued_episodes";
const QUEUE_WAIT: &str = "rollfarm_queue_wait_seconds";
const START: &str = "rollfarm_episode_start_seconds";
const STEP: &str = "rollfarm_step_seconds";
const WORKERS: &str = "rollfarm_workers";
const SLOTS: &str = "rollfarm_slots";
const READY: &str = "rollfarm_ready_sandboxes";
const POOL_HITS: &str = "rollfarm_pool_hits_total";
const POOL_MISSES: &str = "rollfarm_pool_misses_total";

const BUCKETS: [f64; 16] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10., 60., 300., 1800.,
];

/// The farm at one moment.
pub struct Census {
    pub queued: usize,
    pub running: usize,
    pub workers: Vec<Arc<Link>>,
}

/// Until this is called, once in a process, metrics cost next to nothing and go nowhere.
pub fn install() -> Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    describe_counter!(EPISODES, "Episodes that have ended, by status.");
    describe_gauge!(RUNNING, "Episodes that are on a worker.");
    describe_gauge!(QUEUED, "Episodes that wait for a worker.");
    describe_histogram!(QUEUE_WAIT, "How long episodes waited for a worker.");
    describe_histogram!(START, "From having a worker to being ready for a step.");
    describe_histogram!(STEP, "From sending a step to a worker to its reply, by kind.");
    describe_gauge!(WORKERS, "Workers that are connected, or in their grace period.");
    describe_gauge!(SLOTS, "Slots on all workers.");
    describe_gauge!(READY, "Sandboxes made ahead of demand.");
    describe_counter!(POOL_HITS, "Sandboxes that were ready when they were needed.");
    describe_counter!(POOL_MISSES, "Sandboxes that had to be made on demand.");
    // A rate needs a sample from before the first event.
    for status in (1..).map_while(|number| Status::try_from(number).ok()) {
        counter!(EPISODES, "status" => status_name(status)).increment(0);
    }
    pool_reported(&Heartbeat::default(), &Heartbeat::default());
    record::describe_metrics();
    Ok(handle)
}

pub fn ended(status: Status) {
    counter!(EPISODES, "status" => status_name(status)).increment(1);
}

pub fn waited(time: Duration) {
    histogram!(QUEUE_WAIT).record(time);
}

pub fn started(time: Duration) {
    histogram!(START).record(time);
}

pub fn stepped(Action { kind }: &Action, time: Duration) {
    histogram!(STEP, "kind" => kind.as_ref().map_or("", action::name)).record(time);
}

pub fn pool_reported(before: &Heartbeat, now: &Heartbeat) {
    counter!(POOL_HITS).increment(now.pool_hits.saturating_sub(before.pool_hits));
    counter!(POOL_MISSES).increment(now.pool_misses.saturating_sub(before.pool_misses));
}

/// Sets the gauges, just before they are read.
pub fn count(Census { queued, running, workers }: &Census) {
    gauge!(QUEUED).set(*queued as f64);
    gauge!(RUNNING).set(*running as f64);
    let connected = workers.iter().filter(|worker| worker.is_connected()).count();
    gauge!(WORKERS, "state" => "connected").set(connected as f64);
    gauge!(WORKERS, "state" => "disconnected").set((workers.len() - connected) as f64);
    let pools = || workers.iter().map(|worker| worker.pool());
    gauge!(SLOTS).set(pools().map(|pool| f64::from(pool.slots)).sum::<f64>());
    gauge!(READY).set(pools().map(|pool| f64::from(pool.ready_sandboxes)).sum::<f64>());
}
