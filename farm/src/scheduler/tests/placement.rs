//! Which worker an episode goes to, and what becomes of it there.

use super::*;

fn submit(scheduler: &mut Scheduler, number: u64, change: impl FnOnce(&mut Lane)) {
    scheduler.submit(with_lane(request([number], "r"), change), START).unwrap();
}

#[test]
fn a_request_that_cannot_be_placed_holds_up_no_other_kind_or_runtime() {
    let mut scheduler = with_worker(offer(&["a"], 1, 1));
    submit(&mut scheduler, 1, |lane| lane.runtime = Some("b".into()));
    submit(&mut scheduler, 2, |lane| lane.kind = Kind::Grade);
    submit(&mut scheduler, 3, |lane| lane.kind = Kind::Grade);
    submit(&mut scheduler, 4, |_| {});
    assert_eq!(placements(&mut scheduler), [(2, 1), (4, 1)]);
    scheduler.finish(id(2), START);
    join(&mut scheduler, 2, offer(&["b"], 1, 1));
    assert_eq!(placements(&mut scheduler), [(3, 1), (1, 2)]);
}

#[test]
fn an_episode_goes_only_to_a_worker_that_also_has_its_verifiers_runtime() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    join(&mut scheduler, 2, offer(&["a", "b"], 1, 1));
    for number in [1, 2] {
        submit(&mut scheduler, number, |lane| lane.verifier = Some("b".into()));
    }
    assert_eq!(placements(&mut scheduler), [(1, 2)]);
    scheduler.finish(id(1), START);
    assert_eq!(placements(&mut scheduler), [(2, 2)]);
}

#[test]
fn a_withheld_runtime_gets_no_episode_until_it_is_restored() {
    let mut scheduler = with_worker(offer(&["a", "b"], 9, 1));
    scheduler.withhold(WorkerId(1), &"b".into(), START);
    submit(&mut scheduler, 1, |lane| lane.runtime = Some("b".into()));
    submit(&mut scheduler, 2, |_| {});
    assert_eq!(placed(&mut scheduler), [2]);
    scheduler.restore(WorkerId(1), &"b".into(), START);
    assert_eq!(placed(&mut scheduler), [1]);
}

#[test]
fn a_later_worker_does_not_change_the_default_runtime() {
    let mut scheduler = with_worker(offer(&["strong"], 1, 1));
    join(&mut scheduler, 0, offer(&["weak"], 9, 1));
    (1..=2).for_each(|number| submit(&mut scheduler, number, |_| {}));
    assert_eq!(placements(&mut scheduler), [(1, 1)]);
}

#[test]
fn a_worker_with_the_image_is_preferred_until_it_is_much_busier() {
    let mut scheduler = with_worker(offer(&["a"], 20, 1));
    join(&mut scheduler, 2, offer(&["a"], 20, 1));
    scheduler.add_asset(WorkerId(2), Asset::named("host"));
    (1..=4).for_each(|number| submit(&mut scheduler, number, |_| {}));
    assert_eq!(placements(&mut scheduler), [(1, 2), (2, 2), (3, 2), (4, 1)]);
}

#[test]
fn a_snapshot_and_forks_move_only_when_their_worker_is_full() {
    for affinity in [Affinity::Snapshot(Asset::named("s")), Affinity::Parent(WorkerId(2))] {
        let mut scheduler = with_worker(offer(&["a"], 9, 1));
        join(&mut scheduler, 2, offer(&["a"], 2, 1));
        scheduler.add_asset(WorkerId(2), Asset::named("s"));
        scheduler.submit_now(Request { affinity, ..request(1..=3, "r") }).unwrap();
        assert_eq!(placements(&mut scheduler), [(1, 2), (2, 2), (3, 1)]);
        assert_eq!(scheduler.submit_now(request(4..13, "r")), Err(Refusal::NoRoom { room: 8 }));
    }
}

#[test]
fn a_retry_waits_for_another_worker_unless_there_is_none() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    join(&mut scheduler, 2, offer(&["a"], 1, 1));
    (1..=2)
        .for_each(|number| submit(&mut scheduler, number, |lane| lane.avoid = Some(WorkerId(1))));
    assert_eq!(placements(&mut scheduler), [(1, 2)]);
    scheduler.disconnect(WorkerId(2), START);
    assert_eq!(placements(&mut scheduler), [(2, 1)]);
}

#[test]
fn a_worker_takes_what_its_machine_can_bear() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    scheduler.limit(WorkerId(1), Counts { episodes: 1, grades: 1 }, START);
    (1..=3).for_each(|number| submit(&mut scheduler, number, |_| {}));
    assert_eq!(placed(&mut scheduler), [1]);
    scheduler.limit(WorkerId(1), Counts { episodes: 2, grades: 1 }, START);
    assert_eq!(placed(&mut scheduler), [2]);
}

#[test]
fn a_drained_worker_gets_nothing_and_is_dismissed_after_its_last_episode() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    submit(&mut scheduler, 1, |_| {});
    scheduler.drain(WorkerId(1), START);
    submit(&mut scheduler, 2, |_| {});
    assert_eq!(decisions(&mut scheduler).len(), 1);
    scheduler.finish(id(1), START);
    assert_eq!(decisions(&mut scheduler), [Decision::Dismiss(WorkerId(1))]);
}

#[test]
fn a_lease_runs_only_while_no_call_waits() {
    let mut scheduler = with_worker(offer(&["a"], 1, 1));
    submit(&mut scheduler, 1, |_| {});
    scheduler.tick(at(500));
    scheduler.release(id(1), at(500));
    scheduler.tick(at(509));
    assert_eq!(decisions(&mut scheduler).len(), 1);
    scheduler.tick(at(510));
    assert_eq!(decisions(&mut scheduler), [end(1, Cause::LeaseExpired)]);
}

#[test]
fn a_worker_keeps_its_episodes_for_the_grace_period_and_no_longer() {
    let mut scheduler = with_worker(offer(&["a"], 2, 1));
    submit(&mut scheduler, 1, |_| {});
    scheduler.disconnect(WorkerId(1), START);
    submit(&mut scheduler, 2, |_| {});
    scheduler.tick(at(29));
    assert_eq!(placed(&mut scheduler), [1]);
    scheduler.connect(WorkerId(1), at(29));
    scheduler.tick(at(40));
    assert_eq!(placed(&mut scheduler), [2]);
    scheduler.disconnect(WorkerId(1), at(40));
    scheduler.tick(at(70));
    let give_up = Decision::GiveUp { worker: WorkerId(1), episodes: 2 };
    let lost = [end(1, Cause::WorkerLost), end(2, Cause::WorkerLost), give_up];
    assert_eq!(decisions(&mut scheduler), lost);
}

#[test]
fn an_earlier_farms_episode_takes_room_where_it_is_found_or_else_is_lost() {
    let mut scheduler = Scheduler::new(BOUNDS, Quotas::default());
    for number in [1, 2] {
        scheduler.expect(id(number), request([], "r").run, Kind::Episode, START);
        scheduler.hold(id(number));
    }
    submit(&mut scheduler, 3, |_| {});
    scheduler.introduce(WorkerId(1), offer(&["a"], 1, 1));
    scheduler.find(WorkerId(1), id(1));
    scheduler.connect(WorkerId(1), START);
    scheduler.tick(at(30));
    assert_eq!(decisions(&mut scheduler), [end(2, Cause::WorkerLost)]);
}

#[test]
fn a_hundred_thousand_episodes_pass_through_two_hundred_workers_in_order() {
    let mut scheduler = Scheduler::new(Bounds { queue_size: 99_000, ..BOUNDS }, Quotas::default());
    (0..200).for_each(|worker| join(&mut scheduler, worker, offer(&["a"], 5, 1)));
    (0..100_000).for_each(|number| submit(&mut scheduler, number, |_| {}));
    assert_eq!(scheduler.queued(), 99_000);
    for number in 0..100_000 {
        let next = scheduler.next_decision();
        assert!(matches!(next, Some(Decision::Place { episode, .. }) if episode == id(number)));
        scheduler.finish(id(number), START);
    }
    assert_eq!((scheduler.queued(), scheduler.runs().count()), (0, 0));
}
