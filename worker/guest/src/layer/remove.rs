//! Removes a tree of any depth and any modes, without following a link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, Mode};
use rustix::io::Errno;

use super::cursor::open_folder;

/// Removes a file or a tree that nothing else is changing. It is no error if there is none.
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
    // For each level: its name, and the folders in it that are still to go.
    let mut levels = vec![(name.to_vec(), remove_files(&here)?)];
    while let Some((name, mut folders)) = levels.pop() {
        if let Some(folder) = folders.pop() {
            here = open_up(here.as_fd(), &folder)?;
            levels.extend([(name, folders), (folder, remove_files(&here)?)]);
        } else if !levels.is_empty() {
            here = open_folder(here.as_fd(), b"..")?;
            fs::unlinkat(&here, &*name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

fn open_up(parent: BorrowedFd, name: &[u8]) -> io::Result<OwnedFd> {
    let folder = open_folder(parent, name).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
            open_folder(parent, name)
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
