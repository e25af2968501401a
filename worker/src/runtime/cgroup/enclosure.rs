//! One slot's cgroup: the caps that hold the slot from outside, and what they have seen.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::PathBuf;

use anyhow::Context;
use cgroups_rs::cpu::CpuController;
use cgroups_rs::memory::MemController;
use cgroups_rs::pid::PidController;
use cgroups_rs::{Cgroup, CgroupPid, ControllIdentifier, Controller, MaxValue, Subsystem};
use tokio::process::Command;

use super::dirs;
use crate::runtime::Loss;

const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// The kernel takes no smaller quota.
const MIN_CPU_QUOTA: i64 = 1000;

/// What all the processes of a slot may use together.
pub struct Caps {
    pub memory_bytes: u64,
    pub pids: u32,
    pub cpus: f64,
}

/// Its methods block, briefly.
pub struct Enclosure {
    /// One for each hierarchy.
    pub(super) cgroups: Vec<Cgroup>,
}

impl Enclosure {
    fn controller<'a, T>(&'a self) -> Option<&'a T>
    where
        T: Controller + ControllIdentifier,
        &'a T: From<&'a Subsystem>,
    {
        self.cgroups.iter().find_map(Cgroup::controller_of)
    }

    /// The first of these files that it has. Their names differ between cgroup versions.
    fn file(&self, names: &[&str]) -> Option<PathBuf> {
        let dirs: Vec<_> = self.cgroups.iter().flat_map(dirs).collect();
        let mut paths = names.iter().flat_map(|name| dirs.iter().map(move |dir| dir.join(name)));
        paths.find(|path| path.exists())
    }

    pub fn limit(&self, caps: &Caps) -> anyhow::Result<()> {
        let memory: &MemController = self.controller().context("no memory controller")?;
        let bytes = i64::try_from(caps.memory_bytes).unwrap_or(i64::MAX);
        memory.set_limit(bytes)?;
        // Refused where the kernel does not count swap. Version 1 counts it with memory.
        let _ = memory.set_memswap_limit(if memory.v2() { 0 } else { bytes });
        let pids: &PidController = self.controller().context("no pids controller")?;
        pids.set_pid_max(MaxValue::Value(caps.pids.into()))?;
        if let Some(cpu) = self.controller::<CpuController>() {
            let quota = MIN_CPU_QUOTA.max((caps.cpus * CPU_PERIOD_MICROSECONDS as f64) as i64);
            // Version 1 refuses more than a cgroup above allows, and then that limit holds.
            let _ = cpu.set_cfs_quota_and_period(Some(quota), Some(CPU_PERIOD_MICROSECONDS));
        }
        Ok(())
    }

    pub fn add(&self, pid: u32) -> anyhow::Result<()> {
        for cgroup in &self.cgroups {
            let added = cgroup.add_task_by_tgid(CgroupPid::from(u64::from(pid)));
            added.with_context(|| format!("cannot enter the cgroup {}", cgroup.path()))?;
        }
        Ok(())
    }

    /// Has the command's process join before its program starts, so that no child of it is missed.
    pub fn receive(&self, command: &mut Command) -> io::Result<()> {
        let open = |dir: PathBuf| {
            let door = |name| OpenOptions::new().write(true).open(dir.join(name));
            // Version 1 moves a thread far sooner than a process.
            door("tasks").or_else(|_| door("cgroup.procs"))
        };
        let doors: Vec<_> =
            self.cgroups.iter().flat_map(dirs).map(open).collect::<Result<_, _>>()?;
        let join =
            move || doors.iter().try_for_each(|door| rustix::io::write(door, b"0").map(drop));
        // SAFETY: the closure only calls `write`, which is async-signal-safe.
        unsafe { command.pre_exec(move || Ok(join()?)) };
        Ok(())
    }

    /// Returns what freezes and thaws it, without waiting.
    pub fn freezer(&self) -> io::Result<impl Fn(bool) + Send + Sync + use<>> {
        let path = self.file(&["cgroup.freeze", "freezer.state"]).ok_or(io::ErrorKind::NotFound)?;
        let words = if path.ends_with("cgroup.freeze") { ["0", "1"] } else { ["THAWED", "FROZEN"] };
        let file = OpenOptions::new().write(true).open(path)?;
        Ok(move |frozen| {
            // This fails only once the cgroup is gone.
            let _ = rustix::io::pwrite(&file, words[usize::from(frozen)].as_bytes(), 0);
        })
    }

    /// The file that counts its CPU time.
    pub fn cpu_account(&self) -> io::Result<File> {
        File::open(self.file(&["cpuacct.usage", "cpu.stat"]).ok_or(io::ErrorKind::NotFound)?)
    }

    /// How many threads it holds.
    pub fn tasks(&self) -> Option<u32> {
        self.controller::<PidController>()?.get_pid_current().ok()?.try_into().ok()
    }

    /// The cap that it has run into. With one sandbox in the slot, that is the policy's doing.
    pub fn breach(&self) -> Option<Loss> {
        let happened = |names: &[&str], key: &str| {
            let text = self.file(names).and_then(|path| fs::read_to_string(path).ok());
            text.unwrap_or_default().lines().any(|l| l.strip_prefix(key).is_some_and(|n| n != "0"))
        };
        // A kill alone could be the whole machine's shortage, which is not the policy's fault.
        let at_own_limit = happened(&["memory.events"], "oom ")
            || happened(&["memory.failcnt"], "")
            || happened(&["memory.memsw.failcnt"], "");
        if at_own_limit && happened(&["memory.events", "memory.oom_control"], "oom_kill ") {
            Some(Loss::out_of_memory("the sandbox was killed at its memory limit".into()))
        } else if happened(&["pids.events"], "max ") {
            Some(Loss::died("the sandbox died at its limit on processes".into()))
        } else {
            None
        }
    }
}
