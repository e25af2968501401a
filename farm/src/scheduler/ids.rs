//! The names of the things that the scheduler deals in.

use std::fmt::{self, Display};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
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

/// An image or a snapshot, by a hash of its name. A collision only costs a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Asset(u64);

impl Asset {
    pub fn named(name: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(name))
    }
}

/// Whoever holds one token.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Client(Arc<str>);

impl Client {
    /// Holds the farm's own token, or is the one user of a private farm.
    pub const OPERATOR: &str = "default";

    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn is_operator(&self) -> bool {
        self.name() == Self::OPERATOR
    }
}

impl From<&str> for Client {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

/// Runs of the same name are different runs if their clients differ.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Run {
    pub client: Client,
    pub name: Arc<str>,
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
