//! A farm's Unix socket, in a folder that only its user can enter.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;
use tokio::net::UnixListener;

/// A socket's path has 107 bytes, of which our own names take some.
const MAX_PARENT_BYTES: usize = 80;

/// Removes its folder when dropped. One that is left by a crash is removed by the next to start.
pub struct Socket {
    pub url: String,
    _folder: TempDir,
    _alive: File,
}

impl Socket {
    /// With a `name`, its path is the same each time, unless `state_dir` is too deep for a socket.
    pub fn bind(state_dir: &Path, name: Option<&str>) -> anyhow::Result<(Self, UnixListener)> {
        let parent = std::path::absolute(state_dir.join("sockets"))?;
        Self::bind_in(&parent, name).with_context(|| {
            format!("cannot make a socket in {}; set `worker.state_dir`", parent.display())
        })
    }

    fn bind_in(parent: &Path, name: Option<&str>) -> io::Result<(Self, UnixListener)> {
        let mut turn = None;
        let parent = if parent.to_str().is_some_and(|path| path.len() <= MAX_PARENT_BYTES) {
            DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
            // Held until the new folder is locked, so that no other farm takes it for a dead one.
            if turn.insert(File::open(parent)?).lock().is_ok() {
                sweep(parent)?;
            }
            parent.to_owned()
        } else {
            PathBuf::from("/tmp")
        };
        let mut builder = tempfile::Builder::new();
        builder.prefix("rollfarm-").permissions(Permissions::from_mode(0o700));
        let name = name.filter(|name| turn.is_some() && !parent.join(name).exists());
        if let Some(name) = name {
            builder.prefix(name).rand_bytes(0);
        }
        let folder = builder.tempdir_in(parent)?;
        let alive = File::open(folder.path())?;
        // Where folders cannot be locked, none is swept either.
        let _ = alive.lock();
        let path = folder.path().join("farm");
        let listener = UnixListener::bind(&path)?;
        let url = format!("unix:{}", path.display());
        Ok((Self { url, _folder: folder, _alive: alive }, listener))
    }
}

fn sweep(parent: &Path) -> io::Result<()> {
    for entry in fs::read_dir(parent)? {
        let path = entry?.path();
        if File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(path);
        }
    }
    Ok(())
}
