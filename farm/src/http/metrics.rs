//! The farm's metrics, but for the recorder's own. Labels take only a few fixed values.

use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use rollfarm_proto::v1::{Action, GetStatusResponse, Status};
use rollfarm_proto::worker::Heartbeat;

use crate::api::action;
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

/// Until this is called, once in a process, metrics cost next to nothing and go nowhere.
pub fn install() -> Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    describe_counter!(EPISODES, "Episodes that have ended, by status.");
    describe_gauge!(RUNNING, "Episodes that are on a worker.");
    describe_gauge!(QUEUED, "Episodes that wait for a worker.");
    describe_histogram!(QUEUE_WAIT, "How long episodes waited for a worker.");
    describe_histogram!(START, "From having a worker to being ready for a step.");
    describe_histogram!(STEP, "From sending a step to a worker to its reply, by kind.");
    describe_gauge!(WORKERS, "Workers that are ready, draining, or disconnected and waited for.");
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
pub fn count(GetStatusResponse { workers, runs, queued, .. }: &GetStatusResponse) {
    gauge!(QUEUED).set(*queued as f64);
    gauge!(RUNNING).set(runs.iter().map(|run| f64::from(run.episodes + run.grades)).sum::<f64>());
    for state in ["ready", "draining", "disconnected"] {
        let count = workers.iter().filter(|worker| worker.state == state).count();
        gauge!(WORKERS, "state" => state).set(count as f64);
    }
    gauge!(SLOTS).set(workers.iter().map(|worker| f64::from(worker.slots)).sum::<f64>());
    gauge!(READY).set(workers.iter().map(|worker| f64::from(worker.ready_sandboxes)).sum::<f64>());
}
