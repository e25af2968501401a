//! Keeps the slots, images and episodes of one machine, and works for a farm.

pub mod fault;

/// The guest, a static Linux program.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
