//! The farm: takes requests, schedules them on workers and records them.

pub mod cli;
pub mod config;
pub mod record;
pub mod tasks;
