//! Looks at, stops and kills the processes of the sandbox.

use std::io;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{CWD, OFlags};
use tokio::time::{Instant, sleep};

use crate::folder;

/// To an init, "all" is every other process of its sandbox.
pub const ALL: Pid = Pid::from_raw(-1);
/// Killed processes can take a while to give back gigabytes, under a CPU limit.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const GLANCE: Duration = Duration::from_millis(1);
/// The unit of times in /proc.
const TICK: Duration = Duration::from_millis(10);

fn numbered(folder: &str) -> Vec<Pid> {
    let names = folder::open(folder).and_then(folder::names).unwrap_or_default();
    names.iter().filter_map(|name| name.to_str().ok()?.parse().ok()).map(Pid::from_raw).collect()
}

/// Every process but init.
pub fn all() -> Vec<Pid> {
    numbered("/proc").into_iter().filter(|pid| pid.as_raw() != 1).collect()
}

pub fn read(pid: Pid, file: &str) -> Option<String> {
    folder::read_start(CWD, format!("/proc/{pid}/{file}"), OFlags::empty(), 8192).ok()
}

pub struct Stat {
    state: u8,
    pub parent: Pid,
    threads: u32,
    /// With that of the children that it has waited for.
    pub cpu_time: Duration,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(&read(pid, "stat")?)
    }

    pub fn parse(line: &str) -> Option<Self> {
        // The name, in brackets, is the process's own choice and may hold anything.
        let fields: Vec<_> = line.rsplit_once(')')?.1.split_whitespace().collect();
        let ticks: u32 = fields
            .get(11..15)?
            .iter()
            .filter_map(|n| n.parse::<u32>().ok())
            .fold(0, u32::saturating_add);
        Some(Self {
            state: *fields.first()?.as_bytes().first()?,
            parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
            threads: fields.get(17)?.parse().ok()?,
            cpu_time: TICK * ticks,
        })
    }

    /// A process whose first thread has ended looks like a zombie while its others run on.
    pub fn is_alive(&self) -> bool {
        !matches!(self.state, b'Z' | b'X') || self.threads > 1
    }

    /// How many of its threads are running, or waiting for a processor or a disk.
    pub fn busy_threads(&self, pid: Pid) -> usize {
        let busy = |stat: &Self| matches!(stat.state, b'R' | b'D');
        if self.threads <= 1 {
            return busy(self).into();
        }
        let thread = |id| Self::parse(&read(pid, &format!("task/{id}/stat"))?);
        let others = numbered(&format!("/proc/{pid}/task")).into_iter().filter_map(thread);
        others.filter(busy).count().max(busy(self).into())
    }
}

/// The CPU time so far, and how many threads want more right now.
pub fn activity(of: impl Iterator<Item = (Pid, Stat)>) -> (Duration, usize) {
    of.fold((Duration::ZERO, 0), |(time, busy), (pid, stat)| {
        (time + stat.cpu_time, busy + stat.busy_threads(pid))
    })
}

pub fn is_alive(pid: Pid) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.is_alive())
}

pub fn freeze(frozen: bool) {
    let _ = kill(ALL, if frozen { Signal::SIGSTOP } else { Signal::SIGCONT });
}

/// No process escapes: the kernel sends the signal to all at once, and lets none fork meanwhile.
pub async fn kill_all() -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    // Listed once, for a command that starts meanwhile is no part of this.
    let doomed = if kill(ALL, Signal::SIGKILL).is_ok() { all() } else { Vec::new() };
    while doomed.iter().copied().any(is_alive) {
        if Instant::now() > deadline {
            return Err(io::Error::other("some of the sandbox's processes do not die"));
        }
        sleep(GLANCE).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let stat = Stat::parse("7 (a) Z 0 (b) R 1 7 7 0 -1 0 9 0 0 0 1 2 3 4 20 0 1 0 55").unwrap();
        assert!(stat.is_alive());
        assert_eq!(stat.cpu_time, Duration::from_millis(100));
    }
}
