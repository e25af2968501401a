//! The targets of `scripts/fuzz`, in one program. FUZZ_TARGET says which of them runs.

#![no_main]

mod frames;
mod tasks;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, slice};

use rollfarm::record;

/// Takes an input, and a folder to write in.
type Target = fn(&[u8], &Path);

static CHOSEN: LazyLock<(Target, String)> = LazyLock::new(|| {
    let target: Target = match env::var("FUZZ_TARGET").as_deref() {
        Ok("frames") => |data, _| frames::from_a_guest(data),
        Ok("journal") => |data, _| record::fuzz::read(data),
        Ok("recovery") => record::fuzz::recover,
        Ok("rows") => tasks::rows,
        Ok("harbor") => tasks::harbor,
        Ok("task") => |data, _| tasks::message(data),
        other => panic!("FUZZ_TARGET names no target: {other:?}"),
    };
    (target, env::var("FUZZ_SCRATCH").expect("FUZZ_SCRATCH names a folder"))
});

/// A panic cannot leave this function, so it aborts, and libFuzzer keeps the input.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer passes `size` bytes, never a null pointer, and keeps them until we return.
    let data = unsafe { slice::from_raw_parts(data, size) };
    let (target, scratch) = &*CHOSEN;
    target(data, Path::new(scratch));
    0
}
