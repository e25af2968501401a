//! Lets through only those parts of the policy's archive that stay within its artifacts.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, EntryType, Header};

/// For the headers of one entry, which the `tar` crate holds in memory.
const MAX_HEADER_BYTES: u64 = 64 * 1024;
/// For the paths of all entries, which are kept.
const MAX_INDEX_BYTES: usize = 64 << 20;

/// Its paths are absolute, and the archives' start at the root.
pub struct Sieve {
    pub roots: Vec<PathBuf>,
    /// The tests and the reward: nothing replaces them, and no link leads to them.
    pub protected: Vec<PathBuf>,
    /// The most that the files may hold.
    pub room: u64,
}

impl Sieve {
    pub fn run(mut self, source: impl Read, sink: impl Write) -> io::Result<()> {
        let too_large = || io::Error::other("they are too large, or too many");
        let allowance = Cell::new(MAX_HEADER_BYTES);
        let mut source = Archive::new(Rationed { source, allowance: &allowance });
        let mut sink = Builder::new(sink);
        let (mut kept, mut index_bytes) = (HashMap::new(), 0);
        for entry in source.entries()? {
            let mut entry = entry?;
            let (path, kind, size) =
                (rooted(&entry.path()?), entry.header().entry_type(), entry.size());
            self.room = self.room.checked_sub(size).ok_or_else(too_large)?;
            allowance.set(size + MAX_HEADER_BYTES);
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            match path.filter(|path| self.admits(path, kind, &target, &kept)) {
                Some(path) => {
                    let mut header = plain(entry.header())?;
                    let name = relative(&path);
                    match kind {
                        EntryType::Symlink => sink.append_link(&mut header, name, target)?,
                        EntryType::Link => {
                            sink.append_link(&mut header, name, relative(&target))?
                        }
                        EntryType::Directory => sink.append_data(&mut header, name, io::empty())?,
                        _ => {
                            header.set_size(size);
                            sink.append_data(&mut header, name, &mut entry)?;
                        }
                    }
                    index_bytes += path.as_os_str().len() + size_of::<(PathBuf, EntryType)>();
                    kept.insert(path, kind);
                }
                None => drop(io::copy(&mut entry, &mut io::sink())?),
            }
            if index_bytes > MAX_INDEX_BYTES {
                return Err(too_large());
            }
            allowance.set(MAX_HEADER_BYTES);
        }
        // The sender says how it fared only once all that it sent has been read.
        io::copy(&mut source.into_inner(), &mut io::sink())?;
        sink.into_inner()?.flush()
    }

    fn admits(
        &self,
        path: &Path,
        kind: EntryType,
        target: &Path,
        kept: &HashMap<PathBuf, EntryType>,
    ) -> bool {
        let Some(root) = self.roots.iter().find(|root| path.starts_with(root)) else {
            return false;
        };
        let is_free = !kept.contains_key(path)
            && path.ancestors().all(|above| kept.get(above).is_none_or(|kind| kind.is_dir()));
        is_free
            && match kind {
                EntryType::Directory => !self.protected.iter().any(|other| path.starts_with(other)),
                _ if self.touches_protected(path) => false,
                EntryType::Regular => true,
                EntryType::Link => {
                    rooted(target).and_then(|target| kept.get(&target)) == Some(&EntryType::Regular)
                }
                EntryType::Symlink => {
                    follow(path, target, root).is_some_and(|end| !self.touches_protected(&end))
                }
                _ => false,
            }
    }

    /// Whether a path is a protected one, is in one or holds one.
    fn touches_protected(&self, path: &Path) -> bool {
        self.protected.iter().any(|other| path.starts_with(other) || other.starts_with(path))
    }
}

/// Where a link leads, if it stays within `root`. A `..` after a name is refused, because that
/// name may be another link, whose parent is not what the text suggests.
fn follow(link: &Path, target: &Path, root: &Path) -> Option<PathBuf> {
    let mut end = link.parent().filter(|parent| parent.starts_with(root))?.to_path_buf();
    let mut descended = false;
    for component in target.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if descended || end == root => return None,
            Component::ParentDir => drop(end.pop()),
            _ => {
                descended = true;
                end.push(component);
            }
        }
    }
    (end.starts_with(root) && !target.as_os_str().is_empty()).then_some(end)
}

fn rooted(name: &Path) -> Option<PathBuf> {
    let path: PathBuf = Path::new("/").join(name).components().collect();
    path.components().all(|component| component != Component::ParentDir).then_some(path)
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// A header with no set-id bits and no extensions.
fn plain(from: &Header) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_entry_type(from.entry_type());
    header.set_mode(from.mode()? & 0o1777);
    header.set_uid(from.uid()?);
    header.set_gid(from.gid()?);
    header.set_mtime(from.mtime()?);
    header.set_size(0);
    Ok(header)
}

struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use EntryType::{Directory, Fifo, Link, Regular, Symlink};

    use super::*;

    fn sieve(archive: &[u8], room: u64) -> io::Result<Vec<(String, u32)>> {
        let protected = vec!["/app/tests/expected".into(), "/tests".into()];
        let mut sieved = Vec::new();
        Sieve { roots: vec!["/app".into(), "/out".into()], protected, room }
            .run(archive, &mut sieved)?;
        let describe = |entry: io::Result<tar::Entry<&[u8]>>| {
            let entry = entry?;
            Ok((entry.path()?.display().to_string(), entry.header().mode()?))
        };
        Archive::new(&sieved[..]).entries()?.map(describe).collect()
    }

    fn archive(entries: &[(EntryType, &str, &str, bool)]) -> Vec<u8> {
        let mut archive = Builder::new(Vec::new());
        for &(kind, path, target, _) in entries {
            let mut header = Header::new_gnu();
            let content = if kind == Regular { &b"data"[..] } else { &[] };
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn nothing_leaves_the_artifacts_or_reaches_the_tests() {
        let entries = [
            (Directory, "app", "", true),
            (Regular, "app/src/main", "", true),
            (Symlink, "app/bin/near", "../src/main", true),
            (Symlink, "app/absolute", "/app/src", true),
            (Link, "app/hard", "app/src/main", true),
            (Regular, "app/tests/more", "", true),
            (Regular, "etc/passwd", "", false),
            (Regular, "app/../etc/passwd", "", false),
            (Regular, "application", "", false),
            (Regular, "app/tests/expected", "", false),
            (Regular, "app/absolute/through", "", false),
            (Symlink, "app/src/main", "x", false),
            (Symlink, "app/tests", "src", false),
            (Symlink, "app/peek", "tests/expected", false),
            (Symlink, "app/near-tests", "tests", false),
            (Symlink, "app/itself", ".", false),
            (Symlink, "app/up", "../app/src", false),
            (Symlink, "app/turn", "absolute/../x", false),
            (Symlink, "app/away", "/tests/expected", false),
            (Symlink, "out", "/app/src/main", false),
            (Link, "app/hard-away", "tests/expected", false),
            (Link, "app/moved-link", "app/bin/near", false),
            (Fifo, "app/fifo", "", false),
        ];
        let kept = entries.iter().filter(|entry| entry.3).map(|entry| (entry.1.to_owned(), 0o755));
        assert_eq!(sieve(&archive(&entries), 1000).unwrap(), kept.collect::<Vec<_>>());
    }

    #[test]
    fn neither_files_nor_headers_may_be_endless() {
        assert!(sieve(&archive(&[(Regular, "app/a", "", true)]), 3).is_err());
        let mut long = Builder::new(Vec::new());
        let name = "a".repeat(2 * MAX_HEADER_BYTES as usize);
        long.append_data(&mut Header::new_gnu(), name, io::empty()).unwrap();
        let error = sieve(&long.into_inner().unwrap(), 1000).unwrap_err();
        assert!(error.to_string().contains("header is too large"), "{error}");
    }
}
