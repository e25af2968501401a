//! Prepares, once, what all of a slot's sandboxes are made from, and takes all else out of view.
//!
//! Each sandbox starts with a copy of every mount that is left, so few is both safe and quick.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, chdir, pivot_root};
use rollfarm_proto::guest::Setup;
use rollfarm_proto::guest::setup::Place;
use rustix::fs::{CWD, XattrFlags};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::thread::CapabilitySet;

use crate::cgroup::Hierarchy;
use crate::children;
use crate::jail::mounts::{self, INERT};
use crate::jail::{
    Stage, Users, build_templates, find_proc_masks, map_own_ids, place, user_namespace,
};
use crate::sentry::Sentry;

/// `close_stream` runs in a parent that stays behind, if there is one.
pub fn build(setup: &Setup, close_stream: impl FnOnce()) -> Result<(Stage, Option<Hierarchy>)> {
    let on_host = setup.place() == Place::Host;
    if !on_host && std::process::id() != 1 {
        bail!("the guest must be the first process of its container or machine");
    }
    let most_files = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    let privileged =
        rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN);
    if on_host {
        if !privileged {
            map_own_ids()?;
        }
        let apart =
            CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWCGROUP;
        unshare(apart).context("making the slot's namespaces")?;
    }
    mounts::make_private()?;
    let mut path = PathBuf::from(&setup.stage);
    mounts::fresh("tmpfs", &path, INERT, "mode=755,size=1m")?;
    chdir(&path)?;
    for name in [place::LAYERS, place::SCRATCH, place::PROC, place::CHANGES, place::ROOT] {
        fs::create_dir(name)?;
    }
    let cgroups = setup.cgroups.then(|| Hierarchy::open(Path::new(place::ROOT))).transpose()?;

    let on_gvisor = setup.place() == Place::Gvisor;
    let sentry = on_gvisor
        .then(|| Sentry::open(Path::new(place::ROOT), setup.host_cpu_account))
        .transpose()?;

    let folders: BTreeMap<_, _> = (setup.folders.keys().enumerate())
        .map(|(index, name)| (name.clone(), PathBuf::from(format!("folder{index}"))))
        .collect();
    let users = match setup.place() {
        Place::Gvisor | Place::Vm => Users::Kernel,
        _ if !privileged => Users::Single,
        _ => choose_ids(setup)?,
    };
    match setup.place() {
        // Each layer is a mount of its own there, from a read-only disk.
        Place::Vm => mounts::bind(&setup.layers, place::LAYERS)?,
        _ => share(Path::new(&setup.layers), Path::new(place::LAYERS), &users)?,
    }
    for (name, target) in &folders {
        fs::create_dir(target)?;
        share(Path::new(&setup.folders[name]), target, &users)?;
    }
    let has_scratch = !setup.scratch.is_empty();
    if has_scratch {
        mounts::bind(&setup.scratch, place::SCRATCH)?;
    }
    build_templates(Path::new("."), users.base())?;
    let tmpfs_has_xattrs = !matches!(users, Users::Single)
        || rustix::fs::setxattr(place::ROOT, "user.probe", b"", XattrFlags::empty()).is_ok();

    if on_host {
        become_first_process(close_stream)?;
    }
    mounts::fresh("proc", place::PROC, INERT | MsFlags::MS_NOEXEC, "")?;
    if on_host {
        pivot_root(".", ".").context("leaving the host's root")?;
        umount2(".", MntFlags::MNT_DETACH)?;
        path = "/".into();
    } else {
        detach_all_but(&path)?;
    }
    if setup.place() == Place::Container {
        // Docker's root may be FUSE, which would be asked about every path that starts there.
        mounts::move_to_root()?;
        mounts::chroot_here()?;
        path = "/".into();
    }
    chdir(&path)?;
    let proc_masks = find_proc_masks(Path::new(place::PROC));
    Ok((Stage { proc_masks, path, users, folders, has_scratch, tmpfs_has_xattrs, sentry }, cgroups))
}

/// Sandboxes get ids that are nobody's on the host if the kernel can show them the layers under
/// those ids, which takes Linux 5.19. If not, they get the host's ids, as a plain container does;
/// either way they hold no capability outside their user namespace.
fn choose_ids(setup: &Setup) -> Result<Users> {
    let shifted = user_namespace(setup.id_base).and_then(|namespace| {
        bind_shifted(Path::new(&setup.layers), Path::new(place::LAYERS), &namespace)?;
        umount2(place::LAYERS, MntFlags::MNT_DETACH)?;
        Ok(Users::Namespace { namespace, base: setup.id_base })
    });
    shifted.or_else(|_| Ok(Users::Namespace { namespace: user_namespace(0)?, base: 0 }))
}

/// Binds a folder read-only, with its ids shifted if its file system can do that.
fn share(source: &Path, target: &Path, users: &Users) -> Result<()> {
    let shifted = matches!(users, Users::Namespace { namespace, base: 1.. }
        if bind_shifted(source, target, namespace).is_ok());
    // Mounts inside the folder would stay writable, so they come along only where a user
    // namespace may not leave them out.
    if !shifted
        && nix::mount::mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
            .is_err()
    {
        mounts::bind(source, target)?;
        set_attributes(
            &open_tree(CWD, target, OpenTreeFlags::OPEN_TREE_CLOEXEC)?,
            libc::MOUNT_ATTR_RDONLY,
            0,
        )?;
    }
    mounts::seal(target)
}

/// Fails, leaving nothing mounted, unless the result can be a layer of an overlay.
fn bind_shifted(source: &Path, target: &Path, namespace: &OwnedFd) -> Result<()> {
    let tree =
        open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    set_attributes(&tree, libc::MOUNT_ATTR_IDMAP, namespace.as_raw_fd() as u64)?;
    move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let options = format!("lowerdir={}:{}", target.display(), place::CHANGES);
    let trial = mounts::fresh("overlay", place::ROOT, MsFlags::MS_RDONLY, &options);
    umount2(if trial.is_ok() { Path::new(place::ROOT) } else { target }, MntFlags::MNT_DETACH)?;
    trial
}

fn set_attributes(tree: &OwnedFd, attr_set: u64, userns_fd: u64) -> nix::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the call reads an empty string and one `mount_attr`, and both outlive it.
    let result = unsafe {
        let size = size_of_val(&attributes);
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            size,
        )
    };
    Errno::result(result).map(drop)
}

/// Goes on as the first process of a new pid namespace. The original process waits for it.
fn become_first_process(close_stream: impl FnOnce()) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWPID)?;
    // SAFETY: the guest has one thread until its stage is built.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Child => Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?),
        ForkResult::Parent { child } => {
            close_stream();
            children::exit(match waitpid(child, None) {
                Ok(WaitStatus::Exited(_, code)) => code,
                _ => children::KILLED,
            })
        }
    }
}

fn detach_all_but(stage: &Path) -> Result<()> {
    let table = fs::read_to_string(Path::new(place::PROC).join("self/mountinfo"))?;
    for point in table.lines().rev().filter_map(|line| line.split(' ').nth(4)).map(Path::new) {
        if !point.starts_with(stage) && !stage.starts_with(point) {
            // One that stays is only hidden, like the stage itself.
            let _ = umount2(point, MntFlags::MNT_DETACH);
        }
    }
    Ok(())
}
