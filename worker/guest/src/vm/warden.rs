//! Runs on the host, between a worker and one monitor. It confines the monitor, and kills it when
//! its own stdin closes, so that no machine outlives its worker.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, SFlag, mknod, stat, umask};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Gid, Uid, chdir, chown, geteuid, pivot_root, setgroups, setresgid, setresuid};
use rollfarm_proto::vm::{Bind, Jail};
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

use super::message;
use crate::children;
use crate::jail::{map_own_ids, mounts};

const KVM: &str = "/dev/kvm";

/// Exits as the monitor did, with 128 plus the signal if it was killed.
pub fn keep_monitor() -> Result<()> {
    let lifeline = io::stdin();
    let jail: Jail = message::receive(lifeline.lock())?;
    let is_root = geteuid().is_root();
    if is_root {
        setgroups(&[])?;
    } else {
        map_own_ids()?;
    }
    let apart = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWPID;
    unshare(apart).context("making the monitor's namespaces")?;
    furnish(&jail, is_root)?;

    let monitor = children::fork(|| {
        let Err(error) = exec(&jail, is_root);
        eprintln!("rollfarm guest: {error:#}");
        1
    })?;
    let pid = rustix::process::Pid::from_raw(monitor.as_raw()).context("no process")?;
    let exit = pidfd_open(pid, PidfdFlags::empty())?;
    let mut either = [lifeline.as_fd(), exit.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while poll(&mut either, PollTimeout::NONE) == Err(Errno::EINTR) {}
    kill(monitor, Signal::SIGKILL)?;
    children::exit(match waitpid(monitor, None)? {
        WaitStatus::Exited(_, code) => code,
        WaitStatus::Signaled(_, signal, _) => 128 + signal as i32,
        _ => children::KILLED,
    })
}

fn furnish(jail: &Jail, is_root: bool) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    mounts::make_private()?;
    // The jailer copies Firecracker here.
    mounts::fresh("tmpfs", &jail.root, MsFlags::MS_NOSUID, "mode=755,size=256m")?;
    let place = |path: &str| -> Result<_> {
        let inside = Path::new(&jail.root).join(path.trim_start_matches('/'));
        fs::create_dir_all(inside.parent().context("the root itself cannot be bound")?)?;
        Ok(inside)
    };
    let bind = |Bind { source, target, writable }: &Bind| {
        let target = place(target)?;
        match Path::new(source).is_dir() {
            true => fs::create_dir(&target)?,
            false => drop(File::create(&target)?),
        }
        mounts::bind(source, &target)?;
        if *writable { Ok(()) } else { mounts::seal(target) }
    };
    jail.binds.iter().try_for_each(bind)?;
    match (jail.kvm && !jail.by_jailer, is_root) {
        (false, _) => {}
        (true, false) => bind(&Bind { source: KVM.into(), target: KVM.into(), writable: true })?,
        // The host's own is not for the monitor's user.
        (true, true) => {
            let device = place(KVM)?;
            mknod(&device, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, stat(KVM)?.st_rdev)?;
            chown(&device, Some(Uid::from_raw(jail.id)), None)?;
        }
    }
    Ok(())
}

fn exec(jail: &Jail, is_root: bool) -> Result<std::convert::Infallible> {
    let (program, arguments) = jail.argv.split_first().context("no monitor is named")?;
    let nothing = File::open("/dev/null")?;
    // A core would hold all of an episode's memory.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    if !jail.by_jailer {
        chdir(Path::new(&jail.root))?;
        pivot_root(".", ".").context("leaving the host's root")?;
        umount2(".", MntFlags::MNT_DETACH)?;
        chdir("/")?;
        mounts::seal("/")?;
        if is_root {
            let (uid, gid) = (Uid::from_raw(jail.id), Gid::from_raw(jail.id));
            setresgid(gid, gid, gid)?;
            setresuid(uid, uid, uid)?;
        } else {
            // It stays root of its user namespace in name, and loses every capability at `exec`.
            set_capabilities_secure_bits(
                CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
            )?;
        }
    }
    prctl::set_no_new_privs()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(&jail.env).stdin(nothing);
    Err(command.exec()).with_context(|| format!("running {program}"))
}
