//! Results that are kept for a while, so that a request which is sent again is not carried out again.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::scheduler::Time;

/// What a result costs beyond its encoded size: its structs, and its places in the tables.
const OVERHEAD_BYTES: usize = 512;

/// How many requests are still recognised after their results were dropped.
const MAX_DROPPED: usize = 1 << 19;

/// Names a request or an episode.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 16]);

impl Key {
    /// `scope` tells apart different requests that were given the same id. No id, no key.
    pub fn of_request(id: &str, scope: &[&[u8]]) -> Option<Self> {
        (!id.is_empty()).then(|| Self::hash(id.as_bytes(), scope))
    }

    /// Another client's key for the same episode is another key.
    pub fn of_episode(client: &str, id: &str) -> Self {
        Self::hash(id.as_bytes(), &[b"episode", client.as_bytes()])
    }

    /// For one of the episodes that a request leads to.
    pub fn part(self, nth: u32) -> Self {
        Self::hash(&self.0, &[b"part", &nth.to_le_bytes()])
    }

    /// As the journal and the workers keep it: empty for none.
    pub fn stored(key: Option<Self>) -> Bytes {
        key.map(|key| Bytes::copy_from_slice(&key.0)).unwrap_or_default()
    }

    pub fn from_stored(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    fn hash(id: &[u8], scope: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in [id].iter().chain(scope) {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        let hash = hash.finalize();
        Self(std::array::from_fn(|index| hash[index]))
    }
}

impl From<Key> for [u8; 16] {
    fn from(key: Key) -> Self {
        key.0
    }
}

#[derive(Debug, PartialEq)]
pub enum Recalled<T> {
    Result(T),
    /// It was carried out, and its result has had to make room.
    Dropped,
    Unknown,
}

/// Keeps each result for `window`, or until newer ones fill `max_bytes`. The newest always stays.
pub struct Kept<T> {
    window: Duration,
    max_bytes: usize,
    bytes: usize,
    results: HashMap<Key, Option<T>>,
    /// Each with when it expires, and its size. The oldest is first.
    whole: VecDeque<(Time, Key, usize)>,
    dropped: VecDeque<(Time, Key)>,
}

impl<T: Clone> Kept<T> {
    pub fn new(window: Duration, max_bytes: usize) -> Self {
        let (results, whole, dropped) = Default::default();
        Self { window, max_bytes, bytes: 0, results, whole, dropped }
    }

    pub fn keep(&mut self, key: Key, result: T, encoded_bytes: usize, now: Time) {
        let bytes = encoded_bytes + OVERHEAD_BYTES;
        self.bytes += bytes;
        while self.bytes > self.max_bytes && self.drop_oldest() {}
        self.results.insert(key, Some(result));
        self.whole.push_back((now + self.window, key, bytes));
        self.expire(now);
    }

    pub fn recall(&self, key: Key) -> Recalled<T> {
        match self.results.get(&key) {
            Some(Some(result)) => Recalled::Result(result.clone()),
            Some(None) => Recalled::Dropped,
            None => Recalled::Unknown,
        }
    }

    pub fn expire(&mut self, now: Time) {
        while self.whole.front().is_some_and(|&(expires, ..)| expires <= now) {
            self.drop_oldest();
        }
        while let Some(&(expires, key)) = self.dropped.front()
            && (expires <= now || self.dropped.len() > MAX_DROPPED)
        {
            self.dropped.pop_front();
            self.results.remove(&key);
        }
    }

    fn drop_oldest(&mut self) -> bool {
        let Some((expires, key, bytes)) = self.whole.pop_front() else { return false };
        self.bytes -= bytes;
        self.results.insert(key, None);
        self.dropped.push_back((expires, key));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: &str) -> Key {
        Key::of_request(id, &[]).unwrap()
    }

    fn at(seconds: u64) -> Time {
        Time(Duration::from_secs(seconds))
    }

    #[test]
    fn a_result_that_made_room_is_still_recognised_until_its_window_ends() {
        let mut kept = Kept::new(Duration::from_secs(10), 3000);
        kept.keep(key("old"), 1, 1000, at(0));
        kept.keep(key("huge"), 2, 9000, at(5));
        assert_eq!(kept.recall(key("old")), Recalled::Dropped);
        assert_eq!(kept.recall(key("huge")), Recalled::Result(2));
        kept.expire(at(10));
        assert_eq!(kept.recall(key("old")), Recalled::Unknown);
        assert_eq!(kept.recall(key("huge")), Recalled::Result(2));
        kept.expire(at(15));
        assert_eq!((kept.results.len(), kept.bytes), (0, 0));
    }

    #[test]
    fn parts_of_a_key_do_not_run_together() {
        assert_ne!(Key::of_request("ab", &[b"c"]), Key::of_request("a", &[b"bc"]));
        assert_eq!(Key::of_request("", &[b"c"]), None);
    }
}
