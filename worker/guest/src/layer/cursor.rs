//! A place in a layer that is being unpacked. It moves one name at a time and follows no link, so
//! it cannot leave the layer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, Timespec};
use rustix::io::Errno;

use super::attributes::{self, Attributes};
use super::invalid;

pub struct Cursor {
    root: OwnedFd,
    open: Vec<Folder>,
    /// How many folders it has made.
    pub folders: u64,
}

/// An open folder, with the mode and time that it gets back once its entries are written.
struct Folder {
    name: Vec<u8>,
    fd: OwnedFd,
    mode: Mode,
    mtime: Timespec,
}

impl Cursor {
    pub fn new(root: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { root: fs::open(root, flags, Mode::empty())?, open: Vec::new(), folders: 0 })
    }

    pub fn here(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(self.root.as_fd(), |folder| folder.fd.as_fd())
    }

    /// Goes to a folder, and makes it and those above it if they are missing.
    pub fn go(&mut self, path: &[&[u8]]) -> io::Result<()> {
        let shared = self.open.iter().zip(path).take_while(|(open, name)| open.name == **name);
        let shared = shared.count();
        for folder in self.open.drain(shared..) {
            folder.close()?;
        }
        path[shared..].iter().try_for_each(|name| self.enter(name, None))
    }

    /// Goes into a folder here. With no attributes, the folder is only implied.
    pub fn enter(&mut self, name: &[u8], attributes: Option<&Attributes>) -> io::Result<()> {
        let here = self.here();
        let found = look(here, name)?;
        let is_new = !found.as_ref().is_some_and(is_folder);
        if is_new {
            if found.as_ref().is_some_and(|found| !is_whiteout(found)) && attributes.is_none() {
                let name = String::from_utf8_lossy(name);
                return Err(invalid(format!("it lies under {name:?}, which is a link or a file")));
            }
            if found.is_some() {
                fs::unlinkat(here, name, AtFlags::empty())?;
            }
            fs::mkdirat(here, name, Mode::RWXU)?;
        }
        let fd = open_folder(here, name)?;
        if is_new && found.is_some() {
            // It takes the place of something that hid the layers below.
            attributes::make_opaque(fd.as_fd())?;
        }
        match attributes {
            Some(attributes) => {
                fs::fchmod(&fd, Mode::RWXU)?;
                attributes.apply(fd.as_fd(), true)?;
            }
            None if is_new => Attributes::implied().apply(fd.as_fd(), true)?,
            None => {}
        }
        self.folders += u64::from(is_new);
        self.open.push(Folder::new(name, fd)?);
        Ok(())
    }

    /// Opens a folder that is already there, without moving.
    pub fn peek(&self, path: &[&[u8]]) -> io::Result<OwnedFd> {
        path.iter().try_fold(self.root.try_clone()?, |fd, name| open_folder(fd.as_fd(), name))
    }
}

impl Folder {
    fn new(name: &[u8], fd: OwnedFd) -> io::Result<Self> {
        let stat = fs::fstat(&fd)?;
        let mode = Mode::from_raw_mode(stat.st_mode);
        if !mode.contains(Mode::RWXU) {
            fs::fchmod(&fd, mode | Mode::RWXU)?;
        }
        let mtime = Timespec { tv_sec: stat.st_mtime as _, tv_nsec: stat.st_mtime_nsec as _ };
        Ok(Self { name: name.into(), fd, mode, mtime })
    }

    fn close(self) -> io::Result<()> {
        if !self.mode.contains(Mode::RWXU) {
            fs::fchmod(&self.fd, self.mode)?;
        }
        Ok(fs::futimens(&self.fd, &attributes::times(self.mtime))?)
    }
}

pub fn open_folder(parent: BorrowedFd, name: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, Mode::empty())?)
}

pub fn look(folder: BorrowedFd, name: &[u8]) -> io::Result<Option<Stat>> {
    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

pub fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

/// A layer holds no other device.
pub fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
}
