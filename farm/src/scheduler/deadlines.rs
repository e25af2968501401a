//! At most one deadline for each key, found in the order in which they pass.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use super::Time;

pub struct Deadlines<K> {
    by_time: BTreeSet<(Time, K)>,
    by_key: HashMap<K, Time>,
}

impl<K: Copy + Ord + Hash> Deadlines<K> {
    pub fn new() -> Self {
        Self { by_time: BTreeSet::new(), by_key: HashMap::new() }
    }

    pub fn set(&mut self, key: K, time: Time) {
        self.clear(key);
        self.by_key.insert(key, time);
        self.by_time.insert((time, key));
    }

    pub fn clear(&mut self, key: K) {
        if let Some(time) = self.by_key.remove(&key) {
            self.by_time.remove(&(time, key));
        }
    }

    pub fn take_due(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|(time, _)| *time <= now)?;
        self.clear(key);
        Some(key)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.by_time.is_empty()
    }
}
