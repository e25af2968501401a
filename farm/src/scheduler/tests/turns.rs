//! Who goes first when there is not room for all.

use super::*;

fn quota(name: &str, change: impl FnOnce(&mut Quota)) -> HashMap<String, Quota> {
    let mut quota = Quota::default();
    change(&mut quota);
    [(name.into(), quota)].into()
}

/// Queues 100 episodes of each run, and returns how many of each get into `room`.
fn shares_of(room: usize, runs: &[&str], quotas: Quotas) -> Vec<usize> {
    let mut scheduler = Scheduler::new(BOUNDS, quotas);
    for number in 0..100 * runs.len() {
        scheduler.submit(request([number as u64], runs[number / 100]), START).unwrap();
    }
    join(&mut scheduler, 1, offer(&["a"], room, 1));
    let placed = placed(&mut scheduler);
    (0..runs.len() as u64).map(|run| placed.iter().filter(|&n| n / 100 == run).count()).collect()
}

#[test]
fn room_goes_by_shares_and_more_runs_give_a_client_no_more() {
    assert_eq!(shares_of(12, &["one", "two", "three"], Quotas::default()), [4, 4, 4]);
    assert_eq!(shares_of(12, &["x/one", "x/two", "y/one"], Quotas::default()), [3, 3, 6]);
    let runs = quota("two", |quota| quota.share = 3);
    assert_eq!(shares_of(12, &["one", "two"], Quotas { runs, ..Quotas::default() }), [3, 9]);
}

#[test]
fn what_a_quota_holds_back_goes_to_others() {
    let clients = quota("x", |quota| quota.max_placed.episodes = 2);
    let quotas = Quotas { clients, ..Quotas::default() };
    assert_eq!(shares_of(12, &["x/one", "x/two", "y/one"], quotas), [1, 1, 10]);
}

#[test]
fn a_higher_priority_goes_first_but_not_for_ever() {
    let mut scheduler = Scheduler::new(BOUNDS, Quotas::default());
    for number in 0..200 {
        let priority = i32::from(number > 0);
        scheduler.submit(Request { priority, ..request([number], "r") }, START).unwrap();
    }
    join(&mut scheduler, 1, offer(&["a"], 200, 1));
    assert_eq!(placed(&mut scheduler).iter().position(|&number| number == 0), Some(65));
}

#[test]
fn a_priority_takes_nothing_from_another_client() {
    let mut scheduler = Scheduler::new(BOUNDS, Quotas::default());
    for number in 1..=4 {
        scheduler.submit(Request { priority: 9, ..request([number], "x/r") }, START).unwrap();
    }
    scheduler.submit(request([5], "y/r"), START).unwrap();
    join(&mut scheduler, 1, offer(&["a"], 2, 1));
    assert_eq!(placed(&mut scheduler), [1, 5]);
}

#[test]
fn two_groups_of_eight_take_turns_in_room_for_twelve() {
    let mut scheduler = with_worker(offer(&["a"], 6, 1));
    join(&mut scheduler, 2, offer(&["a"], 6, 1));
    scheduler.submit(request(0..8, "one"), START).unwrap();
    scheduler.submit(request(8..16, "two"), START).unwrap();
    assert_eq!(placed(&mut scheduler), Vec::from_iter(0..8));
    (0..3).for_each(|number| scheduler.finish(id(number), START));
    assert!(placed(&mut scheduler).is_empty());
    scheduler.finish(id(3), START);
    assert_eq!(placed(&mut scheduler), Vec::from_iter(8..16));
    assert_eq!(scheduler.submit(request(16..29, "one"), START), Err(Refusal::TooMany { most: 12 }));
}

#[test]
fn room_that_is_kept_for_a_group_lapses_later_each_time() {
    let mut scheduler = with_worker(offer(&["a"], 4, 1));
    scheduler.submit(request([1], "holder"), START).unwrap();
    scheduler.submit(request(10..14, "group"), START).unwrap();
    assert_eq!(placed(&mut scheduler), [1]);
    for (number, asked, let_in) in [(2, 0, 10), (3, 10, 30)] {
        scheduler.submit(request([number], "holder"), at(asked)).unwrap();
        scheduler.tick(at(let_in - 1));
        assert!(placed(&mut scheduler).is_empty());
        scheduler.tick(at(let_in));
        assert_eq!(placed(&mut scheduler), [number]);
    }
}

#[test]
fn no_room_is_kept_for_a_group_that_the_machines_cannot_bear() {
    let mut scheduler = with_worker(offer(&["a"], 9, 1));
    scheduler.limit(WorkerId(1), Counts { episodes: 4, grades: 1 }, START);
    scheduler.submit(request(10..15, "group"), START).unwrap();
    scheduler.submit(request([1], "single"), START).unwrap();
    assert_eq!(placed(&mut scheduler), [1]);
}

#[test]
fn a_group_leaves_the_queue_whole() {
    let mut scheduler = Scheduler::new(BOUNDS, Quotas::default());
    scheduler.submit(request(1..=2, "r"), START).unwrap();
    scheduler.tick(START + BOUNDS.queue_wait);
    let timed_out = [end(1, Cause::QueueTimeout), end(2, Cause::QueueTimeout)];
    assert_eq!((decisions(&mut scheduler), scheduler.queued()), (timed_out.into(), 0));
}

#[test]
fn a_full_queue_refuses_only_what_would_have_to_wait_and_says_for_how_long() {
    let clients = quota("x", |quota| quota.max_queued = 1);
    let quotas = Quotas { clients, ..Quotas::default() };
    let mut scheduler = Scheduler::new(Bounds { queue_size: 2, ..BOUNDS }, quotas);
    join(&mut scheduler, 1, offer(&["a"], 1, 1));
    let waiting = |number, run| with_lane(request([number], run), |l| l.runtime = Some("b".into()));
    let full = |seconds| Err(Refusal::QueueFull { retry_after: Duration::from_secs(seconds) });
    assert_eq!(scheduler.submit(waiting(1, "x/r"), START), Ok(()));
    assert_eq!(scheduler.submit(waiting(2, "x/r"), at(10)), full(1));
    assert_eq!(scheduler.submit(waiting(3, "y/r"), at(10)), Ok(()));
    assert_eq!(scheduler.submit(waiting(4, "y/r"), at(50)), full(5));
    assert_eq!(scheduler.submit(request([5], "y/r"), at(50)), Ok(()));
    assert_eq!((placed(&mut scheduler), scheduler.queued()), (vec![5], 2));
}
