//! Walks folders by descriptor, so that no link that a sandbox has planted is followed by mistake.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, fstat, openat, statat};
use rustix::path::Arg;

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Opens a folder, following links.
pub fn open(path: impl Arg) -> io::Result<OwnedFd> {
    follow(CWD, path)
}

pub fn follow(parent: impl AsFd, path: impl Arg) -> io::Result<OwnedFd> {
    Ok(openat(parent, path, FOLDER, Mode::empty())?)
}

/// Opens a folder that is directly in `parent`, and is not a link.
pub fn enter(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let name = name.into_c_str()?;
    // gVisor follows a link despite `NOFOLLOW`, if it is asked for a folder.
    let named = statat(&parent, &*name, AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(named.st_mode) != FileType::Directory {
        return Err(rustix::io::Errno::NOTDIR.into());
    }
    let folder = openat(parent, &*name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
    let opened = fstat(&folder)?;
    if (opened.st_dev, opened.st_ino) != (named.st_dev, named.st_ino) {
        return Err(rustix::io::Errno::NOTDIR.into());
    }
    Ok(folder)
}

/// Opens a folder under `root`, through no link.
pub fn descend(root: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    parts(path)?.into_iter().try_fold(enter(root, ".")?, enter)
}

/// The names along a path. `..` is refused.
pub fn parts(path: &Path) -> io::Result<Vec<&OsStr>> {
    let part = |component| match component {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(io::Error::other("the path has `..` in it"))),
        _ => None,
    };
    path.components().filter_map(part).collect()
}

/// What a folder holds, in order.
pub fn names(folder: impl AsFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if entry.file_name() != c"." && entry.file_name() != c".." {
            names.push(entry.file_name().to_owned());
        }
    }
    names.sort();
    Ok(names)
}

/// Opens a regular file. A pipe or a device in its place is an error, not a wait.
pub fn open_file(parent: impl AsFd, path: impl Arg, flags: OFlags, mode: u32) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = openat(parent, path, flags, Mode::from_raw_mode(mode))?;
    match FileType::from_raw_mode(fstat(&file)?.st_mode) {
        FileType::RegularFile => Ok(file.into()),
        FileType::Directory => Err(rustix::io::Errno::ISDIR.into()),
        _ => Err(io::Error::other("not a regular file")),
    }
}

/// The start of a regular file, as text.
pub fn read_start(
    parent: impl AsFd,
    path: impl Arg,
    flags: OFlags,
    most: u64,
) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(2048);
    open_file(parent, path, flags | OFlags::RDONLY, 0)?.take(most).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
