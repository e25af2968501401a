//! The few kinds of mount that the guest makes, with errors that name them.

use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Stage;

const NONE: Option<&str> = None;
pub const INERT: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

pub fn fresh(kind: &str, target: impl AsRef<Path>, flags: MsFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    mount(Some(kind), target, Some(kind), flags, Some(options))
        .with_context(|| format!("mounting {kind} at {}", target.display()))
}

pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let (source, target) = (source.as_ref(), target.as_ref());
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
        .with_context(|| format!("binding {} at {}", source.display(), target.display()))
}

/// Sets a mount's flags, and makes it read-only.
pub fn seal_with(target: impl AsRef<Path>, flags: MsFlags) -> Result<()> {
    let target = target.as_ref();
    let flags = flags | MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    mount(NONE, target, NONE, flags, NONE)
        .with_context(|| format!("making {} read-only", target.display()))
}

/// Makes a mount read-only. It keeps its other flags, which a user namespace may not drop.
pub fn seal(target: impl AsRef<Path>) -> Result<()> {
    let present = statvfs(target.as_ref())?.flags();
    let kept = [(FsFlags::ST_NODEV, MsFlags::MS_NODEV), (FsFlags::ST_NOEXEC, MsFlags::MS_NOEXEC)]
        .into_iter()
        .filter(|(flag, _)| present.contains(*flag))
        .fold(MsFlags::MS_NOSUID, |flags, (_, flag)| flags | flag);
    seal_with(target, kept)
}

/// Stops mounts from passing between this namespace and the one that it was copied from.
pub fn make_private() -> Result<()> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
        .context("making mounts private; a security module such as AppArmor may be denying `mount`")
}

/// Makes the working directory the root. Docker's seccomp profile denies `pivot_root`, so the old
/// root stays underneath, out of reach of a process with no CAP_SYS_CHROOT and no descriptor to it.
pub fn enter_working_directory(stage: &Stage) -> Result<()> {
    // gVisor cannot move a mount.
    if stage.sentry.is_none() {
        move_to_root()?;
    }
    chroot_here()
}

pub fn move_to_root() -> Result<()> {
    mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE).context("moving the root")
}

pub fn chroot_here() -> Result<()> {
    nix::unistd::chroot(".")?;
    Ok(nix::unistd::chdir("/")?)
}
