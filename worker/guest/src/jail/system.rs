//! A sandbox's /dev, /proc and /sys, its host name and its loopback.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use rustix::net::{AddressFamily, SocketType};

use super::mounts::{self, INERT};
use super::{Stage, Users, place};

pub const HOST_NAME: &str = "sandbox";
/// Each with its major and minor number.
const DEVICES: [(&str, u64, u64); 6] = [
    ("full", 1, 7),
    ("null", 1, 3),
    ("random", 1, 8),
    ("tty", 5, 0),
    ("urandom", 1, 9),
    ("zero", 1, 5),
];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// Terminals come out of one pool for the whole host.
const MAX_TERMINALS: u32 = 64;
/// The parts of /proc that Docker hides, and those that it or its AppArmor profile makes read-only.
const HIDDEN: [&str; 10] = [
    "acpi",
    "asound",
    "interrupts",
    "kcore",
    "keys",
    "latency_stats",
    "sched_debug",
    "scsi",
    "timer_list",
    "timer_stats",
];
const READ_ONLY: [&str; 6] = ["bus", "fs", "irq", "pressure", "sys", "sysrq-trigger"];
/// All of /sys that a sandbox sees. Programs count and identify processors there.
const PROCESSORS: &str = "devices/system";

/// Builds, once for the slot, the parts that every sandbox binds. `owner` is a sandbox's root.
pub fn build_templates(stage: &Path, owner: u32) -> Result<()> {
    let options = format!("mode=755,size=64k,uid={owner},gid={owner}");
    let template = |name| -> Result<_> {
        let path = stage.join(name);
        fs::create_dir(&path)?;
        mounts::fresh("tmpfs", &path, INERT, &options)?;
        Ok(path)
    };
    let dev = template(place::DEV)?;
    for (name, ..) in DEVICES {
        fs::write(dev.join(name), "")?;
        mounts::bind(Path::new("/dev").join(name), dev.join(name))?;
        // A writable bind would carry its times from one sandbox to the next.
        mounts::seal(dev.join(name))?;
    }
    add_links_and_folders(&dev)?;
    let sys = template(place::SYS)?;
    let processors = Path::new("/sys").join(PROCESSORS);
    if processors.is_dir() {
        fs::create_dir_all(sys.join(PROCESSORS))?;
        mounts::bind(processors, sys.join(PROCESSORS))?;
        mounts::seal(sys.join(PROCESSORS))?;
    }
    for template in [dev, sys, template(place::EMPTY)?] {
        mounts::seal(template)?;
    }

    for top in [place::TOP, place::TOP_WITH_HOSTS] {
        for mount_point in ["dev", "proc", "sys"] {
            fs::create_dir_all(stage.join(top).join(mount_point))?;
        }
    }
    let etc = stage.join(place::TOP_WITH_HOSTS).join("etc");
    fs::create_dir(&etc)?;
    let hosts = format!("127.0.0.1\tlocalhost\n::1\tip6-localhost\n127.0.1.1\t{HOST_NAME}\n");
    fs::write(etc.join("hosts"), hosts)?;
    for path in [etc.join("hosts"), etc] {
        std::os::unix::fs::chown(path, Some(owner), Some(owner))?;
    }
    Ok(())
}

fn add_links_and_folders(dev: &Path) -> std::io::Result<()> {
    for (name, target) in DEVICE_LINKS {
        symlink(target, dev.join(name))?;
    }
    fs::create_dir(dev.join("pts"))?;
    fs::create_dir(dev.join("shm"))
}

/// gVisor opens no device for writing on a read-only mount, so there /dev is made anew each time.
fn make_devices(dev: &Path) -> Result<()> {
    mounts::fresh("tmpfs", dev, MsFlags::MS_NOSUID, "mode=755,size=64k")?;
    for (name, major, minor) in DEVICES {
        mknod(&dev.join(name), SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(dev.join(name), fs::Permissions::from_mode(0o666))?;
    }
    Ok(add_links_and_folders(dev)?)
}

/// Mounts /dev and /sys in the working directory.
pub fn mount_templates(stage: &Stage) -> Result<()> {
    match stage.sentry {
        Some(_) => make_devices(Path::new("dev"))?,
        None => mounts::bind(stage.path.join(place::DEV), "dev")?,
    }
    mounts::bind(stage.path.join(place::SYS), "sys")
}

pub enum Mask {
    EmptyFolder,
    EmptyFile,
    ReadOnly,
}

/// Looks in the slot's own /proc, which has the same entries as a sandbox's.
pub fn find_proc_masks(proc: &Path) -> Vec<(&'static str, Mask)> {
    let hidden = HIDDEN.into_iter().filter_map(|name| match proc.join(name).metadata().ok()? {
        entry if entry.is_dir() => Some((name, Mask::EmptyFolder)),
        _ => Some((name, Mask::EmptyFile)),
    });
    let read_only = READ_ONLY.into_iter().filter(|name| proc.join(name).exists());
    hidden.chain(read_only.map(|name| (name, Mask::ReadOnly))).collect()
}

/// Mounts, in the working directory, what is new for each sandbox.
pub fn mount_own(stage: &Stage, memory_bytes: u64) -> Result<()> {
    let group = if matches!(stage.users, Users::Single) { "" } else { ",gid=5" };
    let most = if stage.sentry.is_some() { String::new() } else { format!(",max={MAX_TERMINALS}") };
    let terminals = format!("newinstance,ptmxmode=0666,mode=0620{most}{group}");
    let no_programs = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    mounts::fresh("devpts", "dev/pts", no_programs, &terminals)?;
    mounts::fresh("tmpfs", "dev/shm", INERT, &format!("mode=1777,size={memory_bytes}"))?;
    mounts::fresh("proc", "proc", INERT | no_programs, "")?;
    for (name, mask) in &stage.proc_masks {
        let entry = Path::new("proc").join(name);
        match mask {
            Mask::EmptyFolder => mounts::bind(stage.path.join(place::EMPTY), entry)?,
            Mask::EmptyFile => mounts::bind("dev/null", entry)?,
            Mask::ReadOnly => {
                mounts::bind(&entry, &entry)?;
                mounts::seal_with(entry, INERT | no_programs)?;
            }
        }
    }
    Ok(())
}

/// Names the new UTS namespace, and brings up the new network namespace's only interface.
pub fn start_network() -> Result<()> {
    nix::unistd::sethostname(HOST_NAME).context("setting the host name")?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    let request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) };
    match Errno::result(result) {
        // gVisor lacks the call, and has the loopback up already.
        Ok(_) | Err(Errno::ENOTTY) => Ok(()),
        Err(errno) => Err(errno).context("bringing up the loopback"),
    }
}
