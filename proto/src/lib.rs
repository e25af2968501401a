//! The protocols of rollfarm: the public API, and the two internal ones behind it.
#![allow(clippy::large_enum_variant, reason = "generated code")]

/// Between a worker and a guest.
pub mod guest {
    include!(concat!(env!("OUT_DIR"), "/rollfarm.guest.rs"));
}

/// Between a worker and a virtual machine, beside the above.
pub mod vm {
    include!(concat!(env!("OUT_DIR"), "/rollfarm.vm.rs"));
}

/// The public API.
#[cfg(feature = "grpc")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/rollfarm.v1.rs"));

    /// The API's descriptors, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rollfarm.v1.bin"));
}

/// Between a farm and its workers.
#[cfg(feature = "grpc")]
pub mod worker {
    include!(concat!(env!("OUT_DIR"), "/rollfarm.worker.rs"));
}
