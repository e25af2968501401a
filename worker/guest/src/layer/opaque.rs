//! Says with whiteouts what opaque folders say, for an overlay that cannot read their marks.

use std::io;
use std::path::{Path, PathBuf};

use super::attributes::Attributes;
use super::pack::{Folder, Packer, list};

enum Entry {
    Folder(Attributes),
    Whiteout,
}

/// A layer that deletes, by name, all that the opaque folders of `layers` hide; if they hide
/// anything. Each of `grafts` is a folder of this machine that lies under them, at its own path.
pub fn spell_out(layers: &[PathBuf], grafts: &[PathBuf]) -> io::Result<Option<Vec<u8>>> {
    let mut entries = Vec::new();
    find(layers, layers, Path::new(""), grafts, &mut entries)?;
    if entries.is_empty() {
        return Ok(None);
    }
    let mut packer = Packer::new(Vec::new());
    for (path, entry) in &entries {
        match entry {
            Entry::Folder(attributes) => packer.add_folder(path, attributes)?,
            Entry::Whiteout => packer.add_whiteout(path)?,
        }
    }
    packer.finish().map(Some)
}

/// `stack` has every copy of a folder, and `shown` those that no opaque one hides.
fn find(
    stack: &[PathBuf],
    shown: &[PathBuf],
    path: &Path,
    grafts: &[PathBuf],
    found: &mut Vec<(PathBuf, Entry)>,
) -> io::Result<()> {
    let is_shown = |copy: &PathBuf| shown.iter().any(|folder| copy.parent() == Some(folder));
    let is_folder = |copy: &PathBuf| copy.symlink_metadata().is_ok_and(|found| found.is_dir());
    for (name, mut copies) in list(stack)? {
        let (path, start) = (path.join(name), found.len());
        if !is_shown(&copies[0]) {
            found.push((path, Entry::Whiteout));
            continue;
        }
        let absolute = Path::new("/").join(&path);
        if copies.len() == 1 && !grafts.iter().any(|graft| graft.starts_with(&absolute)) {
            continue;
        }
        let mut folder = Folder::of(copies.iter().take_while(|c| is_shown(c)).cloned().collect())?;
        copies.truncate(copies.iter().take_while(|copy| is_folder(copy)).count());
        if grafts.contains(&absolute) {
            copies.push(absolute.clone());
            folder.stack.extend((!folder.is_opaque).then_some(absolute));
        }
        find(&copies, &folder.stack, &path, grafts, found)?;
        if let Some(listed) = folder.listed.filter(|_| found.len() > start) {
            found.insert(start, (path, Entry::Folder(listed)));
        }
    }
    Ok(())
}
