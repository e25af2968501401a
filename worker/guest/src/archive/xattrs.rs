//! The extended attributes that a snapshot keeps of a file or folder.

use std::os::fd::BorrowedFd;

use rustix::fs::{fgetxattr, flistxattr};

use crate::layer::attributes::{CAPABILITY, is_kept, read_sized};

/// Of one file's names and values. More might not fit on the file system that holds the layers.
const MAX_BYTES: usize = 2048;
/// What a file system spends on each, besides its name and value.
const OVERHEAD: usize = 24;
/// The length of a file capability of revision 2. Revision 3 adds the id of a namespace's root.
const PLAIN_CAPABILITY: usize = 20;

/// As pax records.
pub fn records(file: BorrowedFd) -> Vec<(String, Vec<u8>)> {
    let names = read_sized(|buffer| flistxattr(file, buffer)).unwrap_or_default();
    let names = names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let mut names: Vec<_> =
        names.filter(|name| is_kept(name) && !name.contains(['=', '\n'])).collect();
    names.sort_unstable();
    let mut room = MAX_BYTES;
    let record = |name: &str| {
        let mut value = read_sized(|buffer| fgetxattr(file, name, buffer)).ok()?;
        if name == CAPABILITY && value.len() > PLAIN_CAPABILITY {
            // The next sandbox may have another id for its root.
            value.truncate(PLAIN_CAPABILITY);
            value[3] = 2;
        }
        // The reader of archives takes any newline for the end of a record.
        if value.contains(&b'\n') {
            return None;
        }
        room = room.checked_sub(OVERHEAD + name.len() + value.len())?;
        Some((format!("SCHILY.xattr.{name}"), value))
    };
    names.into_iter().filter_map(record).collect()
}
