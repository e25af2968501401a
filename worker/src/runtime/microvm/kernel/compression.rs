//! The ways in which kernels and their modules are compressed.

use std::io::{Read, Seek, Write};
use std::process::Command;

use anyhow::{Context, ensure};

const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK: usize = 8 << 20;

/// Ignores what follows the compressed data: a kernel has its size there. Anything that is not
/// compressed comes back as it is.
pub fn expand(data: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut out = Vec::new();
    if data.starts_with(b"\x1f\x8b") {
        flate2::read::GzDecoder::new(data).read_to_end(&mut out)?;
    } else if data.starts_with(b"\x28\xb5\x2f\xfd") {
        zstd::Decoder::new(data)?.single_frame().read_to_end(&mut out)?;
    } else if data.starts_with(b"\xfd7zXZ\0") {
        out = xz(data)?;
    } else if let Some(mut blocks) = data.strip_prefix(LZ4_LEGACY) {
        while let Some((length, rest)) = blocks.split_first_chunk()
            && let Some((block, rest)) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)
        {
            out.extend(lz4_flex::block::decompress(block, LZ4_BLOCK)?);
            blocks = rest;
        }
    } else {
        out = data.into();
    }
    Ok(out)
}

fn xz(data: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut input = tempfile::tempfile()?;
    input.write_all(data).and(input.rewind())?;
    let ran = Command::new("xz").args(["--decompress", "--single-stream"]).stdin(input).output();
    let ran = ran.context("cannot run xz; install xz-utils")?;
    ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
    Ok(ran.stdout)
}
