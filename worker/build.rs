//! Builds the guest as a static program, for `include_bytes!` to embed.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["guest/src", "guest/examples", "guest/Cargo.toml", "../proto/rollfarm/guest"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = env::var("TARGET")?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // OUT_DIR is TARGET_DIR/PROFILE/build/CRATE/out. One folder serves every profile and clippy.
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("static");
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package=rollfarm-guest", "--example=guest", "--profile=guest"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest did not build".into());
    }
    std::fs::copy(target_dir.join(target).join("guest/examples/guest"), out.join("guest"))?;
    Ok(())
}
