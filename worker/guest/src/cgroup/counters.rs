//! Reads what a cgroup has used.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rollfarm_proto::guest::Usage;
use rustix::fs::OFlags;

use super::Version;
use crate::folder;

/// The cgroup `name`, under the folders of the controllers that count memory and CPU time.
pub struct Counters<'a> {
    pub version: Version,
    pub memory: BorrowedFd<'a>,
    pub cpu: BorrowedFd<'a>,
    pub name: &'a str,
}

impl Counters<'_> {
    /// Reads the cgroup that a container engine shows at /sys/fs/cgroup.
    pub fn of_container<T>(read: impl FnOnce(Counters<'_>) -> io::Result<T>) -> io::Result<T> {
        let root = folder::open("/sys/fs/cgroup")?;
        let Ok(memory) = folder::follow(&root, "memory") else {
            let root = root.as_fd();
            return read(Counters { version: Version::V2, memory: root, cpu: root, name: "." });
        };
        let cpu = folder::follow(&root, "cpuacct")?;
        read(Counters { version: Version::V1, memory: memory.as_fd(), cpu: cpu.as_fd(), name: "." })
    }

    fn number(&self, root: BorrowedFd<'_>, file: &str, key: &str) -> io::Result<u64> {
        let text =
            folder::read_start(root, format!("{}/{file}", self.name), OFlags::empty(), 4096)?;
        number(&text, key).ok_or_else(|| io::Error::other(format!("{file} holds no number")))
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let (cpu_microseconds, peak_memory_bytes) = match self.version {
            Version::V1 => (
                self.number(self.cpu, "cpuacct.usage", "")? / 1000,
                self.number(self.memory, "memory.max_usage_in_bytes", "")?,
            ),
            // `memory.peak` came with Linux 5.19.
            Version::V2 => (
                self.number(self.cpu, "cpu.stat", "usage_usec ")?,
                self.number(self.memory, "memory.peak", "")
                    .or_else(|_| self.number(self.memory, "memory.current", ""))?,
            ),
        };
        Ok(Usage { cpu_microseconds, peak_memory_bytes })
    }

    pub fn meters(&self) -> io::Result<Meters> {
        let (memory, cpu) = match self.version {
            Version::V1 => ("memory.oom_control", "cpuacct.usage"),
            Version::V2 => ("memory.events", "cpu.stat"),
        };
        let open = |root, file| {
            folder::open_file(root, format!("{}/{file}", self.name), OFlags::RDONLY, 0)
        };
        Ok(Meters { memory: open(self.memory, memory)?, cpu: open(self.cpu, cpu)? })
    }
}

fn number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// The counters that a sandbox's init reads, which cannot see its cgroup.
pub struct Meters {
    memory: File,
    cpu: File,
}

impl Meters {
    pub fn from_descriptors([memory, cpu]: [OwnedFd; 2]) -> Self {
        Self { memory: memory.into(), cpu: cpu.into() }
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.memory.as_fd(), self.cpu.as_fd()]
    }

    /// How many processes the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        number(&read_anew(&self.memory), "oom_kill ").unwrap_or(0)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        cpu_time(&self.cpu)
    }
}

/// Reads `cpuacct.usage` or `cpu.stat`.
pub fn cpu_time(file: &File) -> Option<Duration> {
    let text = read_anew(file);
    let version_2 = number(&text, "usage_usec ").map(Duration::from_micros);
    version_2.or_else(|| number(&text, "").map(Duration::from_nanos))
}

pub fn read_anew(file: &File) -> String {
    let mut buffer = [0; 256];
    let length = file.read_at(&mut buffer, 0).unwrap_or(0);
    String::from_utf8_lossy(&buffer[..length]).into()
}
