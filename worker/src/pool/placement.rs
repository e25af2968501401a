//! Decides which slot a new sandbox goes in, and when a slot is no longer needed.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// With this many sandboxes in the making, a guest has a core's worth of work.
const CROWDED: u32 = 8;

/// Sandboxes share a slot only within a group.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Group {
    /// `None` for a slot that has run nothing but the worker's own check.
    pub owner: Option<String>,
    pub fit: String,
}

pub struct Placement<S> {
    slots: HashMap<u64, Entry<S>>,
    /// The slots with room. The oldest are filled first, so that the others fall idle.
    open: HashMap<Group, BTreeSet<u64>>,
    capacity: u32,
    /// How many slots of one group may be started for speed rather than for room.
    spread: usize,
}

struct Entry<S> {
    slot: S,
    group: Group,
    seats: u32,
    making: u32,
    empty_since: Option<Instant>,
    /// It takes no more sandboxes, and ends with its last.
    draining: bool,
}

impl<S: Clone> Placement<S> {
    pub fn new(capacity: u32, spread: usize) -> Self {
        Self { slots: HashMap::new(), open: HashMap::new(), capacity, spread: spread.max(1) }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn slots(&self) -> impl Iterator<Item = &S> {
        self.slots.values().map(|entry| &entry.slot)
    }

    /// Takes a seat, in a slot from `start` if need be. Follow it with `made`, then `leave`.
    pub fn seat(&mut self, group: Group, start: impl FnOnce() -> (u64, S)) -> (u64, S) {
        let unowned = || Group { owner: None, fit: group.fit.clone() };
        let found = self.choose(&group).or_else(|| self.choose(&unowned()));
        let found = found.and_then(|id| Some((id, self.take_out(id)?)));
        let (id, mut entry) = found.unwrap_or_else(|| {
            let (id, slot) = start();
            let group = group.clone();
            (id, Entry { slot, group, seats: 0, making: 0, empty_since: None, draining: false })
        });
        entry.group = group;
        entry.seats += 1;
        entry.making += 1;
        entry.empty_since = None;
        let slot = entry.slot.clone();
        self.put_back(id, entry);
        (id, slot)
    }

    fn choose(&self, group: &Group) -> Option<u64> {
        let open = self.open.get(group)?;
        let making = |id: &u64| self.slots.get(id).map_or(0, |entry| entry.making);
        let first = || open.iter().copied().take(self.spread);
        let least_crowded = || first().min_by_key(making).filter(|_| open.len() >= self.spread);
        first().find(|id| making(id) < CROWDED).or_else(least_crowded)
    }

    pub fn made(&mut self, id: u64) {
        if let Some(entry) = self.slots.get_mut(&id) {
            entry.making -= 1;
        }
    }

    /// Gives up a seat. Returns the slot if it is now to be stopped.
    pub fn leave(&mut self, id: u64, reusable: bool, now: Instant) -> Option<S> {
        let mut entry = self.take_out(id)?;
        entry.seats -= 1;
        entry.draining |= !reusable;
        if entry.seats == 0 {
            if entry.draining {
                return Some(entry.slot);
            }
            entry.empty_since = Some(now);
        }
        self.put_back(id, entry);
        None
    }

    /// Forgets a slot that has died. Its seats may still be given up.
    pub fn remove(&mut self, id: u64) {
        self.take_out(id);
    }

    /// Forgets and returns the slots that have been empty for `timeout`, or for longer than `keep`
    /// others have.
    pub fn expire(&mut self, now: Instant, timeout: Duration, keep: usize) -> Vec<S> {
        let empty =
            self.slots.iter().filter_map(|(id, entry)| Some((now - entry.empty_since?, *id)));
        let mut empty: Vec<_> = empty.collect();
        empty.sort_unstable();
        let kept = empty.partition_point(|(age, _)| *age < timeout).min(keep);
        empty[kept..].iter().filter_map(|(_, id)| Some(self.take_out(*id)?.slot)).collect()
    }

    fn take_out(&mut self, id: u64) -> Option<Entry<S>> {
        let entry = self.slots.remove(&id)?;
        if let Some(open) = self.open.get_mut(&entry.group) {
            open.remove(&id);
            if open.is_empty() {
                self.open.remove(&entry.group);
            }
        }
        Some(entry)
    }

    fn put_back(&mut self, id: u64, entry: Entry<S>) {
        if entry.seats < self.capacity && !entry.draining {
            self.open.entry(entry.group.clone()).or_default().insert(id);
        }
        self.slots.insert(id, entry);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    fn seat(placement: &mut Placement<u64>, owner: Option<&str>) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        placement.seat(Group { owner: owner.map(Into::into), fit: String::new() }, || (id, id)).0
    }

    #[test]
    fn two_owners_never_share_a_slot_not_even_the_one_that_was_checked() {
        let mut placement = Placement::new(10, 1);
        let checked = seat(&mut placement, None);
        assert_eq!(seat(&mut placement, Some("a")), checked);
        placement.leave(checked, true, Instant::now());
        placement.leave(checked, true, Instant::now());
        assert_ne!(seat(&mut placement, Some("b")), checked);
    }

    #[test]
    fn slots_grow_with_demand_and_the_newest_falls_idle() {
        let (mut placement, now) = (Placement::new(2, 1), Instant::now());
        let seats = [(); 3].map(|()| seat(&mut placement, Some("a")));
        assert_eq!(placement.len(), 2);
        placement.leave(seats[2], true, now);
        placement.leave(seats[1], true, now);
        assert_eq!(seat(&mut placement, Some("a")), seats[0]);
        let minute = Duration::from_secs(60);
        assert!(placement.expire(now, minute, 1).is_empty());
        assert_eq!(placement.expire(now + minute, minute, 1), [seats[2]]);
    }

    #[test]
    fn of_too_many_empty_slots_those_that_have_been_empty_longest_go() {
        let (mut placement, now) = (Placement::new(1, 1), Instant::now());
        let seats = [(); 3].map(|()| seat(&mut placement, Some("a")));
        let second = Duration::from_secs(1);
        for (seat, later) in seats.into_iter().zip([1, 0, 2]) {
            placement.leave(seat, true, now + second * later);
        }
        assert_eq!(placement.expire(now + second * 2, second * 60, 2), [seats[1]]);
    }

    #[test]
    fn a_slot_that_is_not_reusable_takes_no_more_and_ends_with_its_last_sandbox() {
        let (mut placement, now) = (Placement::new(10, 1), Instant::now());
        let [slot, _] = [(); 2].map(|()| seat(&mut placement, Some("a")));
        assert_eq!(placement.leave(slot, false, now), None);
        assert_ne!(seat(&mut placement, Some("a")), slot);
        assert_eq!(placement.leave(slot, true, now), Some(slot));
    }

    #[test]
    fn a_rush_is_spread_over_a_bounded_number_of_slots() {
        let mut placement = Placement::new(1000, 4);
        for _ in 0..100 {
            let id = seat(&mut placement, Some("a"));
            placement.made(id);
        }
        assert_eq!(placement.len(), 1);
        for _ in 0..100 {
            seat(&mut placement, Some("a"));
        }
        assert_eq!(placement.len(), 4);
    }
}
