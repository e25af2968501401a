//! The program inside a slot, which makes sandboxes and runs their commands, and the protocol
//! that a worker speaks to it.

pub mod layer;
pub mod wire;
