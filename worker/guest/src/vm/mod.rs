//! A virtual machine's first process. It loads the kernel's modules, takes the worker's orders, and
//! starts the slot. Its exit ends the machine.

mod disks;
mod fuse;
mod message;
mod ports;
mod warden;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::time::{ClockId, clock_settime};
use rollfarm_proto::vm::{Order, Receipt, order};

pub use self::message::{MAX_MESSAGE, MAX_READ, encode};
pub use self::ports::Port;
pub(crate) use self::ports::Transport;
pub(crate) use self::warden::keep_monitor;
use crate::children;
use crate::jail::mounts;

/// Where the initial file system has this program, and modules to load in the order of their names.
pub const PROGRAM: &str = "/init";
pub const MODULES: &str = "/modules";
/// The folders for the slot's `Setup`. Under `SHARE`, each host folder has its number as its name.
pub const STAGE: &str = "/stage";
pub const LAYERS: &str = "/layers";
pub const SCRATCH: &str = "/scratch";
pub const SHARE: &str = "/share";
/// A disk of this size stands for none.
pub const NO_DISK_BYTES: u64 = 4096;
pub const SEED_BYTES: usize = 64;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub(crate) fn run(transport: Transport) -> Result<()> {
    ensure!(std::process::id() == 1, "`vm` must be a machine's first process");
    for folder in ["/dev", "/proc", "/sys", STAGE, LAYERS, SCRATCH, SHARE] {
        fs::create_dir_all(folder)?;
    }
    for (kind, folder) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        mounts::fresh(kind, folder, MsFlags::MS_NOSUID, "")?;
    }
    load_modules()?;
    let mut control = transport.open(Port::Control)?;
    let mut unattached = Some((transport.open(Port::Slot)?, transport.open(Port::Share)?));
    loop {
        message::send(&mut control, &Receipt {})?;
        match message::receive::<Order>(&mut control)?.kind {
            Some(order::Kind::Reseed(seed)) => reseed(&seed).context("reseeding")?,
            Some(order::Kind::SetClock(nanoseconds)) => {
                clock_settime(ClockId::CLOCK_REALTIME, Duration::from_nanos(nanoseconds).into())?;
            }
            Some(order::Kind::Attach(_)) => {
                let (slot, share) = unattached.take().context("the disks are attached already")?;
                disks::mount()?;
                let device = fuse::mount(SHARE)?;
                vital(move || fuse::serve(device, share));
                vital(move || run_slot(slot));
            }
            None => bail!("an order of an unknown kind"),
        }
    }
}

/// Runs `work` on a thread, and ends the machine if that returns.
fn vital(work: impl FnOnce() -> Result<()> + Send + 'static) {
    thread::spawn(|| {
        if let Err(error) = work() {
            eprintln!("rollfarm guest: {error:#}");
        }
        children::exit(1)
    });
}

fn load_modules() -> Result<()> {
    let mut modules = fs::read_dir(MODULES)?.map(|e| Ok(e?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let name = path.to_string_lossy();
        let load = || {
            let loaded = finit_module(File::open(&path)?, c"", ModuleInitFlags::empty());
            loaded.with_context(|| format!("loading {name}, which must be this kernel's own"))
        };
        if name.ends_with("virtio_blk.ko") { disks::unseen(load) } else { load() }?;
    }
    Ok(fs::remove_dir_all(MODULES)?)
}

/// Until this, every clone of a machine gives the same random bytes.
fn reseed(seed: &[u8]) -> Result<()> {
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        bytes: libc::c_int,
        seed: [u8; SEED_BYTES],
    }
    let bytes = SEED_BYTES as libc::c_int;
    let entropy = Entropy { bits: 8 * bytes, bytes, seed: seed.try_into()? };
    let random = File::open("/dev/urandom")?;
    // SAFETY: the call reads two numbers and as many bytes as the second says, and all outlive it.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &entropy) })?;
    // SAFETY: the call takes no argument.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) })?;
    Ok(())
}

/// The slot reaps every child and takes mounts out of view, so it gets namespaces of its own.
fn run_slot(port: File) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS)?;
    let mut slot = Command::new(PROGRAM);
    slot.arg("slot").env_clear().stdin(port.try_clone()?).stdout(port);
    bail!("the slot ended with {}", slot.status()?)
}
