//! Reads a stack of unpacked layers as overlayfs would, and writes OCI layers from it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::attributes::{self, Attributes, IMPLIED};
use super::{OPAQUE, WHITEOUT};

/// Writes one layer that has the effect of all of `layers`, of which the first is the top one.
/// The same layers always give the same bytes.
pub fn pack(layers: &[PathBuf], out: impl Write) -> io::Result<()> {
    let mut packer = Packer::new(out);
    packer.add_contents(layers, Path::new(""))?;
    packer.finish()?.flush()
}

/// A layer to put on top of `layers`, if they need one.
///
/// overlayfs takes a folder's owner and mode from the top layer that has the folder. So a layer
/// that holds `tmp/x` but does not list `tmp` would take the sticky bit off `/tmp`. This layer lists
/// such folders again, which leaves the others as they are, to be shared between images.
pub fn mend(layers: &[PathBuf]) -> io::Result<Option<Vec<u8>>> {
    let mut folders = Vec::new();
    find_hidden(layers, Path::new(""), &mut folders)?;
    if folders.is_empty() {
        return Ok(None);
    }
    let mut packer = Packer::new(Vec::new());
    for (path, attributes) in &folders {
        packer.add_folder(path, attributes)?;
    }
    packer.finish().map(Some)
}

/// Adds the folders whose attributes are hidden, each after the folders above it.
fn find_hidden(
    stack: &[PathBuf],
    path: &Path,
    found: &mut Vec<(PathBuf, Attributes)>,
) -> io::Result<()> {
    for (name, copies) in list(stack)?.into_iter().filter(|(_, copies)| copies.len() > 1) {
        let folder = Folder::of(copies)?;
        if folder.stack.len() < 2 {
            continue;
        }
        let (path, start) = (path.join(name), found.len());
        find_hidden(&folder.stack, &path, found)?;
        if let Some(listed) = folder.listed {
            let is_plain = (listed.uid, listed.gid, listed.mode) == (0, 0, 0o755);
            if found.len() > start || (folder.top_is_implied && !is_plain) {
                found.insert(start, (path, listed));
            }
        }
    }
    Ok(())
}

/// Each name in a stack of folders, with its copies from the top down.
pub(super) fn list(stack: &[PathBuf]) -> io::Result<BTreeMap<OsString, Vec<PathBuf>>> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for folder in stack {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            names.entry(entry.file_name()).or_default().push(entry.path());
        }
    }
    Ok(names)
}

/// The copies of a folder that show through.
#[derive(Default)]
pub(super) struct Folder {
    pub stack: Vec<PathBuf>,
    /// From the top copy that its layer lists.
    pub listed: Option<Attributes>,
    top_is_implied: bool,
    pub is_opaque: bool,
}

impl Folder {
    pub fn of(copies: Vec<PathBuf>) -> io::Result<Self> {
        let mut folder = Self::default();
        for copy in copies {
            let metadata = copy.symlink_metadata()?;
            folder.is_opaque = !metadata.is_dir() || attributes::is_opaque(&copy);
            if metadata.is_dir() {
                if (metadata.mtime(), metadata.mtime_nsec()) == (IMPLIED.tv_sec, 0) {
                    folder.top_is_implied |= folder.stack.is_empty();
                } else if folder.listed.is_none() {
                    folder.listed = Some(Attributes::of_file(&copy, &metadata)?);
                }
                folder.stack.push(copy);
            }
            if folder.is_opaque {
                break;
            }
        }
        Ok(folder)
    }
}

pub(super) struct Packer<W: Write> {
    archive: Builder<W>,
    /// The first path of each file that has several.
    links: HashMap<u64, PathBuf>,
}

impl<W: Write> Packer<W> {
    pub fn new(out: W) -> Self {
        Self { archive: Builder::new(out), links: HashMap::new() }
    }

    pub fn finish(self) -> io::Result<W> {
        self.archive.into_inner()
    }

    pub fn add_folder(&mut self, path: &Path, attributes: &Attributes) -> io::Result<()> {
        self.add_empty(path, EntryType::Directory, attributes)
    }

    pub fn add_whiteout(&mut self, path: &Path) -> io::Result<()> {
        let mut whiteout = OsString::from(WHITEOUT);
        whiteout.extend(path.file_name());
        self.add_marker(&path.with_file_name(whiteout))
    }

    fn add_contents(&mut self, stack: &[PathBuf], folder: &Path) -> io::Result<()> {
        for (name, copies) in list(stack)? {
            let path = folder.join(&name);
            let metadata = copies[0].symlink_metadata()?;
            if metadata.is_dir() {
                let folder = Folder::of(copies)?;
                if let Some(listed) = &folder.listed {
                    self.add_folder(&path, listed)?;
                }
                if folder.is_opaque {
                    self.add_marker(&path.join(OPAQUE))?;
                }
                self.add_contents(&folder.stack, &path)?;
            } else if metadata.file_type().is_char_device() {
                self.add_whiteout(&path)?;
            } else {
                self.add_file(&path, &copies[0], &metadata)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, source: &Path, metadata: &Metadata) -> io::Result<()> {
        let attributes = Attributes::of_file(source, metadata)?;
        if metadata.nlink() > 1 {
            match self.links.entry(metadata.ino()) {
                Entry::Occupied(first) => {
                    let first = first.get().clone();
                    return self.add_link(path, EntryType::Link, &attributes, &first);
                }
                Entry::Vacant(first) => drop(first.insert(path.into())),
            }
        }
        if metadata.is_symlink() {
            self.add_link(path, EntryType::Symlink, &attributes, &fs::read_link(source)?)
        } else if metadata.is_file() {
            let mut header = self.header(EntryType::Regular, &attributes)?;
            header.set_size(metadata.len());
            self.archive.append_data(&mut header, path, File::open(source)?.take(metadata.len()))
        } else {
            self.add_empty(path, EntryType::Fifo, &attributes)
        }
    }

    fn add_link(
        &mut self,
        path: &Path,
        kind: EntryType,
        attributes: &Attributes,
        target: &Path,
    ) -> io::Result<()> {
        let mut header = self.header(kind, attributes)?;
        // `append_link` tidies a short target, and a link must say what it said.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.archive.append_data(&mut header, path, io::empty()),
            Err(_) => self.archive.append_link(&mut header, path, target),
        }
    }

    fn add_marker(&mut self, path: &Path) -> io::Result<()> {
        self.add_empty(path, EntryType::Regular, &Attributes::implied())
    }

    fn add_empty(&mut self, path: &Path, kind: EntryType, of: &Attributes) -> io::Result<()> {
        let mut header = self.header(kind, of)?;
        self.archive.append_data(&mut header, path, io::empty())
    }

    /// Also writes the pax records that go before the header.
    fn header(&mut self, kind: EntryType, attributes: &Attributes) -> io::Result<Header> {
        let Attributes { uid, gid, mode, mtime, xattrs } = attributes;
        let mut records: Vec<_> = xattrs
            .iter()
            .map(|(name, value)| (format!("SCHILY.xattr.{name}"), value.clone()))
            .collect();
        if mtime.tv_nsec != 0 {
            let exact = format!("{}.{:09}", mtime.tv_sec, mtime.tv_nsec);
            records.insert(0, ("mtime".into(), exact.into()));
        }
        self.archive
            .append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_uid((*uid).into());
        header.set_gid((*gid).into());
        header.set_mode(*mode);
        header.set_mtime(mtime.tv_sec.try_into().unwrap_or(0));
        header.set_size(0);
        Ok(header)
    }
}
