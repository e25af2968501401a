//! What the scheduler is asked for, and why it may say no.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::{Asset, EpisodeId, Run, Runtime, WorkerId};

/// Each kind has room of its own, so a trainer that holds episodes can always have answers graded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Mostly idle, and kept alive by a lease.
    Episode,
    /// Bound by CPU, and given up as soon as nobody waits for it.
    Grade,
}

/// A number for each kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub episodes: usize,
    pub grades: usize,
}

impl Index<Kind> for Counts {
    type Output = usize;

    fn index(&self, kind: Kind) -> &usize {
        match kind {
            Kind::Episode => &self.episodes,
            Kind::Grade => &self.grades,
        }
    }
}

impl IndexMut<Kind> for Counts {
    fn index_mut(&mut self, kind: Kind) -> &mut usize {
        match kind {
            Kind::Episode => &mut self.episodes,
            Kind::Grade => &mut self.grades,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    /// More than one make a group.
    pub episodes: Vec<EpisodeId>,
    pub run: Run,
    /// Among the requests of one client, the highest goes first.
    pub priority: i32,
    pub lane: Lane,
    pub affinity: Affinity,
}

/// Which workers will do.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub kind: Kind,
    /// `None` for the default.
    pub runtime: Option<Runtime>,
    /// The verifier's own runtime, which the same worker must have.
    pub verifier: Option<Runtime>,
    /// It has failed this work before, and will do only if there is no other.
    pub avoid: Option<WorkerId>,
}

/// Which of those workers would be quickest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Affinity {
    /// One that has the image, unless it is a good deal busier than one that has not.
    Image(Asset),
    /// One that has the snapshot, however busy.
    Snapshot(Asset),
    /// The one that is about to take the snapshot.
    Parent(WorkerId),
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    QueueFull {
        retry_after: Duration,
    },
    /// The workers and the quotas could never take more than `most` together.
    TooMany {
        most: usize,
    },
    /// They cannot take more than `room` right now.
    NoRoom {
        room: usize,
    },
}
