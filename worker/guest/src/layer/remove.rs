//! Removes a tree of any depth and any modes, without following a link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, Mode};
use rustix::io::Errno;

use crate::folder::enter;

/// Removes a file or a tree. It is no error if there is none.
pub fn remove(path: &Path) -> io::Result<()> {
    remove_at(fs::CWD, path.as_os_str().as_bytes())
}

/// Holds one descriptor and does not recurse, because the tree's maker chose its depth.
pub fn remove_at(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        Err(Errno::NOENT) => return Ok(()),
        result => return Ok(result?),
    }
    let mut here = open_up(parent, name)?;
    let mut levels = vec![Level::new(name.into(), &here)?];
    while let Some(mut level) = levels.pop() {
        if let Some(folder) = level.folders.pop() {
            here = open_up(here.as_fd(), &folder)?;
            levels.extend([level, Level::new(folder, &here)?]);
        } else if let Some(above) = levels.last() {
            here = enter(&here, "..")?;
            if identity(&here)? != above.identity {
                return Err(io::Error::other("a folder was moved while it was being removed"));
            }
            fs::unlinkat(&here, &*level.name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

struct Level {
    name: Vec<u8>,
    identity: (u64, u64),
    /// Those in it that are still to go.
    folders: Vec<Vec<u8>>,
}

impl Level {
    fn new(name: Vec<u8>, folder: &OwnedFd) -> io::Result<Self> {
        Ok(Self { name, identity: identity(folder)?, folders: remove_files(folder)? })
    }
}

fn identity(folder: &OwnedFd) -> io::Result<(u64, u64)> {
    Ok(fs::fstat(folder).map(|stat| (stat.st_dev, stat.st_ino))?)
}

fn open_up(parent: BorrowedFd, name: &[u8]) -> io::Result<OwnedFd> {
    let folder = enter(parent, name).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
            enter(parent, name)
        }
        _ => Err(error),
    })?;
    // If the folder is someone else's, the removal itself says so.
    let _ = fs::fchmod(&folder, Mode::RWXU);
    Ok(folder)
}

/// Returns the names of the folders, which are left.
fn remove_files(folder: &OwnedFd) -> io::Result<Vec<Vec<u8>>> {
    let mut folders = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if matches!(name, b"." | b"..") {
            continue;
        }
        match fs::unlinkat(folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => folders.push(name.into()),
            Err(Errno::NOENT) => {}
            result => result?,
        }
    }
    Ok(folders)
}
