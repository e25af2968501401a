//! Keeps the slots, images and episodes of one machine, and works for a farm.

pub mod config;
pub mod daemon;
pub mod fault;
pub mod images;
mod session;

pub use session::dial;

/// The guest, a static Linux program.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
