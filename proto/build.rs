//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const GUEST: &str = "rollfarm/guest/guest.proto";
const VM: &str = "rollfarm/guest/vm.proto";
const API: &str = "rollfarm/v1/farm.proto";
const DISPATCH: &str = "rollfarm/worker/dispatch.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=rollfarm");
    let files: &[&str] = if env::var_os("CARGO_FEATURE_GRPC").is_some() {
        let out = PathBuf::from(env::var("OUT_DIR")?);
        let descriptors = protox::compile([API], ["."])?;
        fs::write(out.join("rollfarm.v1.bin"), descriptors.encode_to_vec())?;
        &[GUEST, VM, API, DISPATCH]
    } else {
        &[GUEST, VM]
    };
    tonic_prost_build::configure()
        .bytes(".")
        // Ordered maps give a task one encoding, and so one digest.
        .btree_map(".")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
