//! The `[records]` section of the config, and the cost that its prices give an episode.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::EpisodeRow;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Syncs the journal before each acknowledgement, not only within a second of it.
    pub fsync_each: bool,
    /// Rows go to Parquet when this much has gathered, counted before compression.
    pub file_size: ByteSize,
    /// Rows go to Parquet when the oldest has waited this long.
    #[serde(with = "humantime_serde")]
    pub file_age: Duration,
    /// Acknowledgements wait while more than this is queued for Parquet.
    pub max_backlog: ByteSize,
    /// How much of a step's input is kept.
    pub max_input: ByteSize,
    /// The price of one hour of CPU time.
    pub cpu_hour_price: f64,
    /// The price of holding one GiB of memory for an hour.
    pub gib_hour_price: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            fsync_each: false,
            file_size: ByteSize::mib(64),
            file_age: Duration::from_secs(60),
            max_backlog: ByteSize::mib(256),
            max_input: ByteSize::mib(16),
            cpu_hour_price: 0.04,
            gib_hour_price: 0.005,
        }
    }
}

impl Config {
    pub(super) fn check(&self) -> Result<(), super::Error> {
        for (key, price) in
            [("cpu_hour_price", self.cpu_hour_price), ("gib_hour_price", self.gib_hour_price)]
        {
            if !(price.is_finite() && price >= 0.0) {
                return Err(super::Error::Price { key, price });
            }
        }
        Ok(())
    }

    /// CPU time used, plus peak memory held from start to end. Waiting in the queue is free.
    pub(super) fn cost(&self, row: &EpisodeRow) -> f64 {
        let micros = row.started_at.map_or(0, |start| row.ended_at.saturating_sub(start).max(0));
        let gib = row.outcome.peak_memory_bytes as f64 / bytesize::GIB as f64;
        let gib_seconds = gib * micros as f64 / 1e6;
        (row.outcome.cpu_seconds * self.cpu_hour_price + gib_seconds * self.gib_hour_price) / 3600.0
    }
}
