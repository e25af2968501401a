//! What the tests of the scheduler share.

mod ledger;
mod placement;
mod simulation;
mod turns;

use std::time::Duration;

use super::*;

const BOUNDS: Bounds = Bounds {
    queue_size: 1000,
    queue_wait: Duration::from_secs(100_000),
    reservation: Duration::from_secs(10),
    lease: Duration::from_secs(10),
    worker_grace: Duration::from_secs(30),
};

const START: Time = Time(Duration::ZERO);

fn at(seconds: u64) -> Time {
    Time(Duration::from_secs(seconds))
}

fn id(number: u64) -> EpisodeId {
    EpisodeId(uuid::Uuid::from_u128(number.into()))
}

fn offer(runtimes: &[&str], episodes: usize, grades: usize) -> Offer {
    let runtimes = runtimes.iter().map(|&name| name.into()).collect();
    Offer { runtimes, most: Counts { episodes, grades } }
}

/// `run` is `name` or `client/name`.
fn request(numbers: impl IntoIterator<Item = u64>, run: &str) -> Request {
    let (client, name) = run.split_once('/').unwrap_or((Client::OPERATOR, run));
    Request {
        episodes: numbers.into_iter().map(id).collect(),
        run: Run { client: client.into(), name: name.into() },
        priority: 0,
        lane: Lane { kind: Kind::Episode, runtime: None, verifier: None, avoid: None },
        affinity: Affinity::Image(Asset::named("host")),
    }
}

fn with_lane(mut request: Request, change: impl FnOnce(&mut Lane)) -> Request {
    change(&mut request.lane);
    request
}

fn join(scheduler: &mut Scheduler, worker: u64, offer: Offer) {
    scheduler.introduce(WorkerId(worker), offer);
    scheduler.connect(WorkerId(worker), START);
}

fn with_worker(offer: Offer) -> Scheduler {
    let mut scheduler = Scheduler::new(BOUNDS, Quotas::default());
    join(&mut scheduler, 1, offer);
    scheduler
}

fn decisions(scheduler: &mut Scheduler) -> Vec<Decision> {
    std::iter::from_fn(|| scheduler.next_decision()).collect()
}

/// The episodes that have been placed since the last look, each with its worker.
fn placements(scheduler: &mut Scheduler) -> Vec<(u64, u64)> {
    let placement = |decision| match decision {
        Decision::Place { episode, worker, .. } => Some((episode.0.as_u64_pair().1, worker.0)),
        _ => None,
    };
    decisions(scheduler).into_iter().filter_map(placement).collect()
}

fn placed(scheduler: &mut Scheduler) -> Vec<u64> {
    placements(scheduler).into_iter().map(|(episode, _)| episode).collect()
}

fn end(episode: u64, cause: Cause) -> Decision {
    Decision::End { episode: id(episode), cause }
}
