//! Sends what a sandbox has changed, as an OCI layer.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rollfarm_proto::guest::failure::Cause;
use tokio::sync::mpsc;

use super::Slot;
use super::sandbox::Sandbox;
use crate::archive::{Packer, Upper};
use crate::folder;
use crate::jail::{Made, Users, root};
use crate::wire::frame::{Kind, MAX_CHUNK};
use crate::wire::serve::{Answer, DONE, Sink, failure};

const CHUNKS_AHEAD: usize = 4;

pub async fn send(slot: &Slot, sandbox: &Sandbox, sink: &Sink) -> Answer {
    let files = sandbox.body().await?.files;
    if sandbox.is_dead() {
        return Err(sandbox.death().await);
    }
    let users = &slot.workshop.stage.users;
    let upper = Upper {
        xattr_namespace: if matches!(users, Users::Single) { "user" } else { "trusted" },
        base: users.base(),
        // A renamed folder of the image is stored whole, though it took no room.
        max_bytes: sandbox.plan.disk_bytes.saturating_mul(2).saturating_add(1 << 30),
    };
    let grafts = sandbox.plan.root.iter().flat_map(|root| &root.grafts);
    let grafts: Vec<PathBuf> =
        grafts.map(|graft| graft.path.trim_start_matches('/').into()).collect();
    let plan = sandbox.plan.root.clone().unwrap_or_default();
    let (sender, mut chunks) = mpsc::channel(CHUNKS_AHEAD);
    let packing = tokio::task::spawn_blocking(move || {
        root::check_mount_points(&files.root, &plan)?;
        let out = BufWriter::with_capacity(MAX_CHUNK, Chunks(sender));
        pack(Packer::layer(out, upper), &files, &grafts)
    });
    while let Some(chunk) = chunks.recv().await
        && sink.send(Kind::Stdout, chunk).await.is_ok()
    {}
    drop(chunks);
    match packing.await {
        Ok(packed) => packed.map_err(|error| failure(Cause::Request, error)).and(DONE),
        Err(error) => Err(failure(Cause::Guest, error)),
    }
}

fn pack(mut packer: Packer<impl Write>, files: &Made, grafts: &[PathBuf]) -> anyhow::Result<()> {
    let merged = Some(&files.root);
    packer.add_contents(&folder::enter(&files.changes, root::upper(0))?, Path::new(""), merged)?;
    for (index, path) in grafts.iter().enumerate() {
        let upper = folder::enter(&files.changes, root::upper(index + 1))?;
        if folder::names(&upper)?.is_empty() {
            continue;
        }
        let mut above: Vec<_> =
            path.ancestors().filter(|path| path.file_name().is_some()).collect();
        while let Some(path) = above.pop() {
            packer.add_folder(&folder::descend(&files.root, path)?, path)?;
        }
        packer.add_contents(&upper, path, merged)?;
    }
    if !root::has_our_hosts(&files.root) {
        packer.add_marker(Path::new(root::HOSTS_CHANGED))?;
    }
    Ok(packer.finish()?.flush()?)
}

struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Bytes::copy_from_slice(data));
        sent.map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
