//! The episodes that wait for a worker, and which of them goes next.
//!
//! Those that could go to the same workers share a lane, so that one which cannot be placed holds
//! up only its like.

use std::collections::{BTreeMap, HashMap};

use super::{EpisodeId, Kind, Runtime, WorkerId};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// The one worker that will do. First, so that a worker's lanes sort together.
    pub worker: Option<WorkerId>,
    pub runtime: Option<Runtime>,
    pub verifier: Option<Runtime>,
    pub kind: Kind,
}

/// A place in the queue. The lowest goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket(u64);

#[derive(Default)]
pub struct Queue {
    /// No lane is empty.
    lanes: BTreeMap<Lane, BTreeMap<Ticket, EpisodeId>>,
    places: HashMap<EpisodeId, (Lane, Ticket)>,
    last: Ticket,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn push(&mut self, episode: EpisodeId, lane: Lane) {
        self.last.0 += 1;
        self.insert(episode, lane, self.last);
    }

    pub fn remove(&mut self, episode: EpisodeId) -> Option<Lane> {
        let (lane, ticket) = self.places.remove(&episode)?;
        let tickets = self.lanes.get_mut(&lane)?;
        tickets.remove(&ticket);
        if tickets.is_empty() {
            self.lanes.remove(&lane);
        }
        Some(lane)
    }

    /// Takes out the episode that has waited longest of those that `worker` could be given.
    pub fn pop(
        &mut self,
        worker: WorkerId,
        fits: impl Fn(&Lane) -> bool,
    ) -> Option<(EpisodeId, Lane)> {
        let lanes = self.lanes_of(None).chain(self.lanes_of(Some(worker)));
        let heads =
            lanes.filter(|(lane, _)| fits(lane)).filter_map(|(_, all)| all.first_key_value());
        let (_, &episode) = heads.min()?;
        Some((episode, self.remove(episode)?))
    }

    /// Lets the episodes that wait for `worker` go to any other. They keep their places.
    pub fn unpin(&mut self, worker: WorkerId) {
        let pinned: Vec<Lane> = self.lanes_of(Some(worker)).map(|(lane, _)| lane.clone()).collect();
        for lane in pinned {
            for (ticket, episode) in self.lanes.remove(&lane).unwrap_or_default() {
                self.insert(episode, Lane { worker: None, ..lane.clone() }, ticket);
            }
        }
    }

    fn insert(&mut self, episode: EpisodeId, lane: Lane, ticket: Ticket) {
        self.lanes.entry(lane.clone()).or_default().insert(ticket, episode);
        self.places.insert(episode, (lane, ticket));
    }

    fn lanes_of(
        &self,
        worker: Option<WorkerId>,
    ) -> impl Iterator<Item = (&Lane, &BTreeMap<Ticket, EpisodeId>)> {
        let first = Lane { worker, runtime: None, verifier: None, kind: Kind::Episode };
        self.lanes.range(first..).take_while(move |(lane, _)| lane.worker == worker)
    }
}
