mod random;

use std::time::Duration;

use super::*;

const BOUNDS: Bounds = Bounds {
    queue_size: 8,
    queue_wait: Duration::from_secs(100),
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

fn offer(runtimes: &[&str], max_episodes: usize, max_grades: usize) -> Offer {
    Offer { runtimes: runtimes.iter().map(|&name| name.into()).collect(), max_episodes, max_grades }
}

fn need(kind: Kind, runtime: Option<&str>) -> Need {
    Need { kind, runtime: runtime.map(Into::into), verifier: None, snapshot: None }
}

fn episode() -> Need {
    need(Kind::Episode, None)
}

fn with_worker(offer: Offer) -> Scheduler {
    let mut scheduler = Scheduler::new(BOUNDS);
    scheduler.join(WorkerId(1), offer);
    scheduler
}

fn decisions(scheduler: &mut Scheduler) -> Vec<Decision> {
    std::iter::from_fn(|| scheduler.next_decision()).collect()
}

fn place(episode: u64, worker: u64, runtime: &str) -> Decision {
    Decision::Place { episode: id(episode), worker: WorkerId(worker), runtime: runtime.into() }
}

fn end(episode: u64, cause: Cause) -> Decision {
    Decision::End { episode: id(episode), cause }
}

#[test]
fn a_request_that_cannot_be_placed_holds_up_no_other_kind_or_runtime() {
    let mut scheduler = with_worker(offer(&["a"], 4, 1));
    let needs = [
        need(Kind::Episode, Some("b")),
        need(Kind::Grade, None),
        need(Kind::Grade, None),
        episode(),
    ];
    for (number, need) in (1..).zip(needs) {
        scheduler.submit(id(number), need, START).unwrap();
    }
    assert_eq!(decisions(&mut scheduler), [place(2, 1, "a"), place(4, 1, "a")]);
    scheduler.finish(id(2));
    scheduler.join(WorkerId(2), offer(&["b"], 1, 1));
    assert_eq!(decisions(&mut scheduler), [place(3, 1, "a"), place(1, 2, "b")]);
}

#[test]
fn an_episode_goes_only_to_a_worker_that_also_has_its_verifiers_runtime() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    scheduler.join(WorkerId(2), offer(&["a", "b"], 1, 1));
    for number in [1, 2] {
        scheduler
            .submit(id(number), Need { verifier: Some("b".into()), ..episode() }, START)
            .unwrap();
    }
    scheduler.submit(id(3), episode(), START).unwrap();
    assert_eq!(decisions(&mut scheduler), [place(1, 2, "a"), place(3, 1, "a")]);
    scheduler.finish(id(3));
    scheduler.finish(id(1));
    assert_eq!(decisions(&mut scheduler), [place(2, 2, "a")]);
}

#[test]
fn a_withheld_runtime_gets_no_episode_until_it_is_restored() {
    let mut scheduler = with_worker(offer(&["a", "b"], 9, 1));
    scheduler.withhold(WorkerId(1), &"b".into());
    scheduler.submit(id(1), need(Kind::Episode, Some("b")), START).unwrap();
    scheduler.submit(id(2), episode(), START).unwrap();
    assert_eq!(decisions(&mut scheduler), [place(2, 1, "a")]);
    scheduler.restore(WorkerId(1), &"b".into());
    assert_eq!(decisions(&mut scheduler), [place(1, 1, "b")]);
}

#[test]
fn a_full_queue_refuses_only_what_would_have_to_wait() {
    let mut scheduler = with_worker(offer(&["a"], 1, 1));
    for number in 0..8 {
        scheduler.submit(id(number), need(Kind::Episode, Some("b")), START).unwrap();
    }
    assert_eq!(scheduler.submit(id(8), episode(), START), Ok(()));
    assert_eq!(scheduler.submit(id(9), episode(), START), Err(QueueFull));
}

#[test]
fn a_lease_runs_only_while_no_call_waits() {
    let mut scheduler = with_worker(offer(&["a"], 1, 1));
    scheduler.submit(id(1), episode(), START).unwrap();
    scheduler.tick(at(500));
    scheduler.release(id(1), at(500));
    scheduler.tick(at(509));
    assert_eq!(decisions(&mut scheduler), [place(1, 1, "a")]);
    scheduler.tick(at(510));
    assert_eq!(decisions(&mut scheduler), [end(1, Cause::LeaseExpired)]);
}

#[test]
fn a_worker_keeps_its_episodes_for_the_grace_period_and_no_longer() {
    let mut scheduler = with_worker(offer(&["a"], 2, 1));
    scheduler.submit(id(1), episode(), START).unwrap();
    scheduler.disconnect(WorkerId(1), START);
    scheduler.submit(id(2), episode(), START).unwrap();
    scheduler.tick(at(29));
    assert_eq!(decisions(&mut scheduler), [place(1, 1, "a")]);
    scheduler.join(WorkerId(1), offer(&["a"], 2, 1));
    scheduler.tick(at(40));
    assert_eq!(decisions(&mut scheduler), [place(2, 1, "a")]);
    scheduler.disconnect(WorkerId(1), at(40));
    scheduler.tick(at(70));
    let lost =
        [end(1, Cause::WorkerLost), end(2, Cause::WorkerLost), Decision::GiveUp(WorkerId(1))];
    assert_eq!(decisions(&mut scheduler), lost);
}

#[test]
fn an_episode_from_a_snapshot_waits_for_its_worker_until_that_is_lost() {
    let mut scheduler = with_worker(offer(&["a"], 1, 1));
    scheduler.add_snapshot(WorkerId(1), "s".into());
    scheduler.join(WorkerId(2), offer(&["a"], 9, 1));
    for number in [1, 2] {
        let need = Need { snapshot: Some("s".into()), ..episode() };
        scheduler.submit(id(number), need, START).unwrap();
    }
    assert_eq!(decisions(&mut scheduler), [place(1, 1, "a")]);
    scheduler.lose(WorkerId(1));
    assert_eq!(decisions(&mut scheduler).last(), Some(&place(2, 2, "a")));
}

#[test]
fn episodes_spread_over_workers_by_their_capacity() {
    let mut scheduler = with_worker(offer(&["a"], 10, 1));
    scheduler.join(WorkerId(2), offer(&["a"], 30, 1));
    for number in 0..20 {
        scheduler.submit(id(number), episode(), START).unwrap();
    }
    let on_first =
        |decision: &&Decision| matches!(decision, Decision::Place { worker: WorkerId(1), .. });
    assert_eq!(decisions(&mut scheduler).iter().filter(on_first).count(), 5);
}

#[test]
fn a_later_worker_does_not_change_the_default_runtime() {
    let mut scheduler = with_worker(offer(&["strong"], 1, 1));
    scheduler.join(WorkerId(0), offer(&["weak"], 9, 1));
    scheduler.submit(id(1), episode(), START).unwrap();
    scheduler.submit(id(2), episode(), START).unwrap();
    assert_eq!(decisions(&mut scheduler), [place(1, 1, "strong")]);
}

#[test]
fn a_hundred_thousand_episodes_pass_through_two_hundred_workers_in_order() {
    let mut scheduler = Scheduler::new(Bounds { queue_size: 50_000, ..BOUNDS });
    for worker in 0..200 {
        scheduler.join(WorkerId(worker), offer(&["a"], 250, 1));
    }
    for number in 0..100_000 {
        scheduler.submit(id(number), episode(), START).unwrap();
    }
    assert_eq!((scheduler.placed(), scheduler.queued()), (50_000, 50_000));
    for number in 0..100_000 {
        let next = scheduler.next_decision();
        assert!(matches!(next, Some(Decision::Place { episode, .. }) if episode == id(number)));
        scheduler.finish(id(number));
    }
    assert_eq!((scheduler.placed(), scheduler.queued()), (0, 0));
}
