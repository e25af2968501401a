//! A worker's session with its farm.

mod dial;

pub use dial::dial;
