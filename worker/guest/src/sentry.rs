//! What gVisor's kernel, the Sentry, has counted. It enforces no cgroup limit, but it does keep
//! accounts, and as its slot holds one sandbox at a time, what they gain is that sandbox's.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};

use crate::jail::mounts;

pub struct Sentry {
    memory: File,
    cpu: File,
}

impl Sentry {
    /// Mounts the accounts at `place` for long enough to open them.
    pub fn open(place: &Path) -> Result<Self> {
        let open = |controller: &str, file: &str| {
            mounts::fresh("cgroup", place, MsFlags::empty(), controller)?;
            let file = File::open(place.join(file)).with_context(|| format!("opening {file}"))?;
            umount2(place, MntFlags::MNT_DETACH)?;
            anyhow::Ok(file)
        };
        Ok(Self {
            memory: open("memory", "memory.usage_in_bytes")?,
            cpu: open("cpuacct", "cpuacct.usage")?,
        })
    }

    /// The accounts from now on.
    pub fn start_counting(&self) -> Result<Accounts> {
        let sentry = Self { memory: self.memory.try_clone()?, cpu: self.cpu.try_clone()? };
        Ok(Accounts { memory_before: read(&self.memory), cpu_before: read(&self.cpu), sentry })
    }
}

pub struct Accounts {
    sentry: Sentry,
    memory_before: u64,
    cpu_before: u64,
}

impl Accounts {
    pub fn memory_bytes(&self) -> u64 {
        read(&self.sentry.memory).saturating_sub(self.memory_before)
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_nanos(read(&self.sentry.cpu).saturating_sub(self.cpu_before))
    }
}

fn read(file: &File) -> u64 {
    let mut buffer = [0; 32];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    String::from_utf8_lossy(&buffer[..length]).trim().parse().unwrap_or(0)
}
