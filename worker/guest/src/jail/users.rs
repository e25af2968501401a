//! Makes user namespaces.

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{getegid, geteuid};

use crate::{children, packet};

const IDS: u32 = 65536;

/// A user namespace whose ids 0 to 65535 are the caller's from `base` on.
pub fn user_namespace(base: u32) -> Result<OwnedFd> {
    let (ours, theirs) = packet::pair()?;
    let holder = children::fork(|| {
        let errno = unshare(CloneFlags::CLONE_NEWUSER).err().map_or(0, |errno| errno as u8);
        let _ = packet::send(&theirs, &[errno], &[]);
        let _ = packet::receive(&theirs);
        0
    })?;
    drop(theirs);
    let namespace = (|| {
        if let [errno @ 1..=255] = packet::receive(&ours)?.0[..] {
            return Err(std::io::Error::from_raw_os_error(errno.into()));
        }
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{holder}/{map}"), format!("0 {base} {IDS}"))?;
        }
        fs::File::open(format!("/proc/{holder}/ns/user"))
    })();
    kill(holder, Signal::SIGKILL)?;
    waitpid(holder, None)?;
    Ok(namespace.context("making a user namespace")?.into())
}

/// Enters a new user namespace, in which the caller's own ids are root's. Needs no privilege.
pub fn map_own_ids() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER).context("making a user namespace")?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("0 {uid} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {gid} 1")))
        .context("mapping ids in a user namespace")
}
