//! What a file has besides its name and content: owner, mode, time and extended attributes.

use std::fs::Metadata;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::invalid;

/// Marks a folder that its layer implies but does not list. A time, unlike an extended attribute,
/// can be kept on every file system, and says nothing to a sandbox.
pub const IMPLIED: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

pub const CAPABILITY: &str = "security.capability";
// overlayfs hides names under `user.overlay.` from the sandboxes of a user who is not root.
const NOTED_OWNER: &str = "user.overlay.rollfarm.owner";
const NOTED_CAPABILITY: &str = "user.overlay.rollfarm.capability";
/// The kernel's limit on a value, and on a list of names.
const MAX_XATTR: usize = 64 << 10;
const USUAL_XATTR: usize = 256;

pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    pub fn implied() -> Self {
        Self { uid: 0, gid: 0, mode: 0o755, mtime: IMPLIED, xattrs: Vec::new() }
    }

    pub fn of_entry(entry: &mut tar::Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header();
        // Some writers leave numbers blank. The largest id would mean "do not change".
        let id = |id: io::Result<u64>| {
            let id = u32::try_from(id.unwrap_or(0)).ok().filter(|&id| id != u32::MAX);
            id.ok_or_else(|| invalid("its owner is out of range"))
        };
        let seconds = header.mtime().ok().and_then(|time| time.try_into().ok()).unwrap_or(0);
        let mut this = Self {
            uid: id(header.uid())?,
            gid: id(header.gid())?,
            mode: header.mode().unwrap_or(0o644) & 0o7777,
            mtime: Timespec { tv_sec: seconds, tv_nsec: 0 },
            xattrs: Vec::new(),
        };
        let is_folder = header.entry_type().is_dir();
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let key = record.key().unwrap_or_default();
            if key == "mtime" {
                this.mtime = record.value().ok().and_then(parse_time).unwrap_or(this.mtime);
            } else if key.starts_with("GNU.sparse.") {
                return Err(invalid("sparse files in pax format are not supported"));
            } else if let Some(name) = key.strip_prefix("SCHILY.xattr.").filter(|n| is_kept(n)) {
                this.xattrs.push((name.into(), record.value_bytes().into()));
            }
        }
        if is_folder && this.mtime == IMPLIED {
            this.mtime.tv_sec += 1;
        }
        Ok(this)
    }

    /// What the archive said of an unpacked file.
    pub fn of_file(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        let (uid, gid) = if is_root() { (metadata.uid(), metadata.gid()) } else { (0, 0) };
        let mtime = Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() as _ };
        let mut this = Self { uid, gid, mode: metadata.mode() & 0o7777, mtime, xattrs: Vec::new() };
        let names = match read_sized(|buffer| fs::llistxattr(path, buffer)) {
            Err(Errno::NOTSUP) => Vec::new(),
            names => names?,
        };
        for name in names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok()) {
            let value = || read_sized(|buffer| fs::lgetxattr(path, name, buffer));
            if name == NOTED_OWNER {
                let note = String::from_utf8_lossy(&value()?).into_owned();
                let numbers: Vec<u32> = note.split(':').flat_map(str::parse).collect();
                if let [uid, gid, mode] = numbers[..] {
                    (this.uid, this.gid, this.mode) = (uid, gid, mode);
                }
            } else if name == NOTED_CAPABILITY {
                this.xattrs.push((CAPABILITY.into(), value()?));
            } else if is_kept(name) {
                this.xattrs.push((name.into(), value()?));
            }
        }
        this.xattrs.sort();
        Ok(this)
    }

    /// The order matters: `chown` clears set-id bits and capabilities, and a mode without the
    /// write bit would keep a user from setting extended attributes.
    pub fn apply(&self, file: BorrowedFd, is_folder: bool) -> io::Result<()> {
        let root = is_root();
        let mut mode = self.mode;
        if root {
            fs::fchown(file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))?;
        } else {
            mode |= if is_folder { 0o500 } else { 0o400 };
            if (self.uid, self.gid, self.mode) != (0, 0, mode) {
                let note = format!("{}:{}:{}", self.uid, self.gid, self.mode);
                set_xattr(file, NOTED_OWNER, note.as_bytes())?;
            }
        }
        for (name, value) in &self.xattrs {
            let noted = !root && name == CAPABILITY;
            set_xattr(file, if noted { NOTED_CAPABILITY } else { name }, value)?;
        }
        fs::fchmod(file, Mode::from_raw_mode(mode))?;
        Ok(fs::futimens(file, &times(self.mtime))?)
    }

    pub fn apply_to_link(&self, folder: BorrowedFd, name: &[u8]) -> io::Result<()> {
        if is_root() {
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(fs::utimensat(folder, name, &times(self.mtime), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

pub fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

pub fn make_opaque(folder: BorrowedFd) -> io::Result<()> {
    Ok(fs::fsetxattr(folder, opaque_name(), b"y", XattrFlags::empty())?)
}

pub fn is_opaque(folder: &Path) -> bool {
    let mut value = [0];
    fs::lgetxattr(folder, opaque_name(), &mut value[..]).is_ok() && value == *b"y"
}

fn opaque_name() -> &'static str {
    if is_root() { "trusted.overlay.opaque" } else { "user.overlay.opaque" }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// An archive may not speak to overlayfs, which would follow its redirects, or to an LSM.
pub fn is_kept(xattr: &str) -> bool {
    let for_overlay =
        xattr.starts_with("user.overlay.") || xattr.starts_with("user.fuseoverlayfs.");
    xattr == CAPABILITY || (xattr.starts_with("user.") && !for_overlay)
}

fn set_xattr(file: BorrowedFd, name: &str, value: &[u8]) -> io::Result<()> {
    match fs::fsetxattr(file, name, value, XattrFlags::empty()) {
        Err(Errno::NOTSUP) => Ok(()),
        Err(Errno::INVAL | Errno::RANGE | Errno::TOOBIG) => {
            Err(invalid(format!("its extended attribute {name:?} is malformed")))
        }
        result => Ok(result?),
    }
}

/// Tries a small buffer first, since most files have no extended attribute.
pub fn read_sized(read: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let within = |size| {
        let mut buffer = vec![0; size];
        let length = read(&mut buffer)?;
        buffer.truncate(length);
        Ok(buffer)
    };
    match within(USUAL_XATTR) {
        Err(Errno::RANGE) => within(MAX_XATTR),
        result => result,
    }
}

fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanoseconds as _ })
}
