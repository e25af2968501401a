//! The names of the things that the scheduler deals in.

use std::fmt::{self, Display};
use std::ops::Add;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EpisodeId(pub Uuid);

impl Display for EpisodeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

impl FromStr for EpisodeId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

/// A worker's epoch. A worker that restarts is another worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SnapshotId(Arc<str>);

impl From<&str> for SnapshotId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Runtime(Arc<str>);

impl Runtime {
    pub fn name(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Runtime {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How long the farm has been running.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(wait))
    }
}
