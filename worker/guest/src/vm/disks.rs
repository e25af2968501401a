//! Mounts a machine's disks: each read-only one holds layers, and the writable one is for scratch.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::MsFlags;

use super::{LAYERS, NO_DISK_BYTES, SCRATCH};
use crate::jail::mounts;

const BUS: &str = "/sys/bus/virtio";
const BLOCK_DEVICE: &str = "0x0002";
const SECTOR_BYTES: u64 = 512;

/// Runs `load_driver` so that the driver takes no device until [`mount`].
pub fn unseen(load_driver: impl FnOnce() -> Result<()>) -> Result<()> {
    let switch = Path::new(BUS).join("drivers_autoprobe");
    fs::write(&switch, "0")?;
    load_driver()?;
    Ok(fs::write(&switch, "1")?)
}

pub fn mount() -> Result<()> {
    let read = |folder: &Path, name| fs::read_to_string(folder.join(name));
    for device in fs::read_dir(Path::new(BUS).join("devices"))? {
        let device = device?;
        if read(&device.path(), "device")?.trim() == BLOCK_DEVICE {
            fs::write(Path::new(BUS).join("drivers_probe"), device.file_name().as_encoded_bytes())?;
        }
    }
    for disk in fs::read_dir("/sys/block")? {
        let disk = disk?;
        if read(&disk.path(), "size")?.trim().parse::<u64>()? * SECTOR_BYTES <= NO_DISK_BYTES {
            continue;
        }
        let device = Path::new("/dev").join(disk.file_name());
        let mount = |kind, target: &Path, flags, options| {
            nix::mount::mount(Some(&device), target, Some(kind), flags, Some(options))
                .with_context(|| format!("mounting {} as {kind}", device.display()))
        };
        if read(&disk.path(), "ro")?.trim() == "0" {
            // It is thrown away with the machine, so nothing on it has to survive a crash.
            mount("ext4", Path::new(SCRATCH), MsFlags::empty(), "nobarrier,noinit_itable")?;
            continue;
        }
        let folder = Path::new("/").join(disk.file_name());
        fs::create_dir(&folder)?;
        mount("erofs", &folder, MsFlags::MS_RDONLY, "")?;
        for layer in fs::read_dir(folder)? {
            let layer = layer?;
            let target = Path::new(LAYERS).join(layer.file_name());
            fs::create_dir_all(&target)?;
            mounts::bind(layer.path(), target)?;
        }
    }
    Ok(())
}
