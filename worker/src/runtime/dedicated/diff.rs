//! Makes a layer of what a container has changed, from Docker's list of changes and its archives.
//!
//! Committing the container would mean exporting its whole image to get at the top layer.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bollard::models::ChangeType;
use bollard::query_parameters::DownloadFromContainerOptions;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tar::{Archive, Builder, Entry, EntryType, Header};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::oci::{FILESTORE, WRITE_THROUGH};
use crate::runtime::Loss;
use crate::runtime::engine::Container;

const ADDED: ChangeType = ChangeType::_1;
const DELETED: ChangeType = ChangeType::_2;
/// An old folder with more changed entries than this is fetched whole, and filtered here.
const MAX_REQUESTS_PER_FOLDER: usize = 32;
const BUFFER: usize = 64 * 1024;

/// In the order of a walk: each folder is followed by all that is in it.
type Changes = BTreeMap<PathBuf, ChangeType>;

/// The layer's tar archive. What is under `binds`, which are bound from the host, is left out.
pub fn changes(
    container: Container,
    binds: Vec<PathBuf>,
) -> BoxStream<'static, Result<Bytes, Loss>> {
    let (reader, writer) = tokio::io::duplex(BUFFER);
    let writing = tokio::spawn(async move {
        let changes = container.docker.container_changes(&container.name).await?;
        let changes = changes.into_iter().flatten().map(|change| (change.path.into(), change.kind));
        let bound = |path: &Path| binds.iter().any(|bind| path.starts_with(bind));
        let changes: Changes = changes.filter(|(path, _): &(PathBuf, _)| !bound(path)).collect();
        anyhow::ensure!(
            !changes.keys().any(|path| path.to_string_lossy().starts_with(FILESTORE)),
            "runsc hides them; give it the option {WRITE_THROUGH}"
        );
        let out = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(writer));
        tokio::task::spawn_blocking(move || {
            check_mount_points(&container, &changes, &binds)?;
            write_layer(&container, &changes, out)
        })
        .await?
    });
    let failure = stream::once(writing)
        .filter_map(async |written| written.map_err(anyhow::Error::from).flatten().err().map(Err));
    ReaderStream::with_capacity(reader, BUFFER)
        .map_err(anyhow::Error::from)
        .chain(failure)
        .map_err(|error| Loss::Refused(format!("Docker cannot give the changes: {error:#}")))
        .boxed()
}

/// Fails if there is a file or a link where a container of the snapshot would need a mount point.
fn check_mount_points(
    container: &Container,
    changes: &Changes,
    binds: &[PathBuf],
) -> anyhow::Result<()> {
    for bind in binds {
        for above in
            bind.ancestors().filter(|path| changes.get(*path).is_some_and(|kind| *kind != DELETED))
        {
            let mut archive = download(container, above);
            let first = archive.entries()?.next().transpose()?;
            anyhow::ensure!(
                first.is_some_and(|entry| entry.header().entry_type().is_dir()),
                "something is in the way of the mount at {}",
                bind.display()
            );
        }
    }
    Ok(())
}

fn download(container: &Container, path: &Path) -> Archive<impl Read> {
    let options = DownloadFromContainerOptions { path: path.to_string_lossy().into() };
    let download = container.docker.download_from_container(&container.name, Some(options));
    let download = StreamReader::new(download.map_err(io::Error::other).boxed());
    Archive::new(SyncIoBridge::new(download))
}

fn write_layer(container: &Container, changes: &Changes, out: impl Write) -> anyhow::Result<()> {
    // Dropped after a failure, a `Builder` would end the archive as if it were whole.
    let mut layer = Builder::new(Valve(Some(out)));
    let written = append_all(container, changes, &mut layer);
    if written.is_err() {
        layer.get_mut().0 = None;
    }
    written?;
    Ok(layer.into_inner()?.flush()?)
}

fn append_all(
    container: &Container,
    changes: &Changes,
    layer: &mut Builder<impl Write>,
) -> anyhow::Result<()> {
    let mut fetched_whole: Option<&Path> = None;
    for (path, kind) in changes {
        if *kind == DELETED {
            append_whiteout(path, layer)?;
        } else if !fetched_whole.is_some_and(|folder| path.starts_with(folder)) {
            let below = changes.range::<Path, _>((Bound::Excluded(&**path), Bound::Unbounded));
            let below = below.take_while(|(other, _)| other.starts_with(path));
            let entries = below.filter(|(other, _)| other.parent() == Some(path)).count();
            let whole = entries > MAX_REQUESTS_PER_FOLDER || (*kind == ADDED && entries > 0);
            append_path(container, path, whole, changes, layer)
                .with_context(|| format!("cannot copy {path:?}"))?;
            fetched_whole = whole.then_some(path);
        }
    }
    Ok(())
}

fn append_whiteout(path: &Path, layer: &mut Builder<impl Write>) -> io::Result<()> {
    let mut name = OsString::from(".wh.");
    name.push(path.file_name().unwrap_or_default());
    let mut header = Header::new_gnu();
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    layer.append_data(&mut header, relative(&path.with_file_name(name)), io::empty())
}

/// Appends `path`, and if `whole`, the changed paths below it.
fn append_path(
    container: &Container,
    path: &Path,
    whole: bool,
    changes: &Changes,
    layer: &mut Builder<impl Write>,
) -> anyhow::Result<()> {
    let mut archive = download(container, path);
    let parent = path.parent().unwrap_or(path);
    for entry in archive.entries()?.take(if whole { usize::MAX } else { 1 }) {
        let entry = entry?;
        let path = parent.join(entry.path()?);
        // Docker's list is JSON, so it has lost the bytes of a name that is not UTF-8.
        if changes.contains_key(Path::new(&*path.to_string_lossy())) {
            append_entry(entry, &path, parent, layer)?;
        }
    }
    Ok(())
}

fn append_entry(
    mut entry: Entry<impl Read>,
    path: &Path,
    archive_root: &Path,
    layer: &mut Builder<impl Write>,
) -> io::Result<()> {
    let mut attributes = Vec::new();
    for extension in entry.pax_extensions()?.into_iter().flatten() {
        let extension = extension?;
        if let Some(key) = extension.key().ok().filter(|key| key.starts_with("SCHILY.xattr.")) {
            attributes.push((key.to_owned(), extension.value_bytes().to_vec()));
        }
    }
    layer.append_pax_extensions(attributes.iter().map(|(key, value)| (&**key, &**value)))?;

    let old = entry.header();
    let mut header = Header::new_gnu();
    header.set_entry_type(old.entry_type());
    header.set_mode(old.mode()?);
    header.set_uid(old.uid()?);
    header.set_gid(old.gid()?);
    header.set_mtime(old.mtime()?);
    header.set_size(entry.size());
    match (header.entry_type(), entry.link_name()?.map(PathBuf::from)) {
        (EntryType::Link, Some(target)) => {
            layer.append_link(&mut header, relative(path), relative(&archive_root.join(target)))
        }
        (_, Some(target)) => layer.append_link(&mut header, relative(path), target),
        (_, None) => layer.append_data(&mut header, relative(path), entry),
    }
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// A writer that can be shut.
struct Valve<W>(Option<W>);

impl<W: Write> Write for Valve<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush)
    }
}
