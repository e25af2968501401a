//! A worker's own folder, `workers/<id>/`. A lock shows that its owner lives, so that whoever
//! starts next can sweep up after those that died.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::net::UnixListener;

const LOCK: &str = "lock";
const GUEST: &str = "guest";
/// What the lock file holds. A folder in another format is left to a worker that knows it.
const FORMAT: &str = "1\n";

/// The folder of this worker or of a dead one, held against all others.
pub struct Home {
    id: String,
    state_dir: PathBuf,
    dir: PathBuf,
    _lock: File,
}

impl Home {
    /// Makes this worker's folder, and takes hold of those whose owners are dead.
    pub fn claim(state_dir: &Path) -> anyhow::Result<(Self, Vec<Self>)> {
        Self::try_claim(state_dir).with_context(|| {
            let dir = state_dir.display();
            format!("cannot use the state folder {dir}; set worker.state_dir to a writable one")
        })
    }

    fn try_claim(state_dir: &Path) -> io::Result<(Self, Vec<Self>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir.join("workers"))?;
        let state_dir = state_dir.canonicalize()?;
        let workers = state_dir.join("workers");
        // Without this, a folder that is made but not yet locked would look dead.
        let turn = File::open(&workers)?;
        turn.lock()?;

        let mut dead = Vec::new();
        for entry in fs::read_dir(&workers)? {
            if let Ok(id) = entry?.file_name().into_string()
                && let Ok(home) = Self::hold(&state_dir, id)
                && fs::read_to_string(home.dir.join(LOCK)).is_ok_and(|f| FORMAT.starts_with(&f))
            {
                dead.push(home);
            }
        }
        let id = hex::encode(rand::random::<[u8; 6]>());
        fs::create_dir(workers.join(&id))?;
        let own = Self::hold(&state_dir, id)?;
        fs::write(own.dir.join(LOCK), FORMAT)?;
        Ok((own, dead))
    }

    fn hold(state_dir: &Path, id: String) -> io::Result<Self> {
        let dir = state_dir.join("workers").join(&id);
        let lock = OpenOptions::new().create(true).append(true).open(dir.join(LOCK))?;
        lock.try_lock()?;
        Ok(Self { id, state_dir: state_dir.into(), dir, _lock: lock })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    /// Tells this state folder from one at the same path in another container.
    pub fn state_identity(&self) -> io::Result<String> {
        let metadata = self.state_dir.metadata()?;
        Ok(format!("{}:{}", metadata.dev(), metadata.ino()))
    }

    /// Whether the worker `id` of the same state folder lives, or has yet to be swept.
    pub fn has_neighbour(&self, id: &str) -> bool {
        self.dir.with_file_name(id).try_exists().unwrap_or(true)
    }

    pub fn slot_dir(&self, slot: u64) -> PathBuf {
        self.dir.join(format!("slot-{slot}"))
    }

    pub fn slot_dirs(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// The guest as a file, for runtimes that have to name it by a path.
    pub fn guest_file(&self) -> io::Result<PathBuf> {
        let path = self.dir.join(GUEST);
        if !path.exists() {
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(crate::GUEST)?;
            file.as_file().set_permissions(fs::Permissions::from_mode(0o555))?;
            file.persist(&path)?;
        }
        Ok(path)
    }

    /// Removes the folder. Call it once nothing that the folder records is left.
    pub async fn remove(&self) -> io::Result<()> {
        remove_tree(&self.dir).await
    }
}

/// Removes a folder that sandboxes have written to, however deep it is and whatever its modes.
pub async fn remove_tree(dir: &Path) -> io::Result<()> {
    let dir = dir.to_owned();
    tokio::task::spawn_blocking(move || rollfarm_guest::layer::remove(&dir)).await?
}

/// Listens at `dir/name`, which may be longer than a socket's address can be.
pub fn listen(dir: &Path, name: &str) -> io::Result<UnixListener> {
    let dir = File::open(dir)?;
    UnixListener::bind(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folders_of_dead_workers_are_handed_over_for_sweeping() {
        let state = tempfile::tempdir().unwrap();
        let (_live, _) = Home::claim(state.path()).unwrap();
        let workers = state.path().join("workers");
        for (id, format) in [("dead", FORMAT), ("newer", "2\n")] {
            fs::create_dir(workers.join(id)).unwrap();
            fs::write(workers.join(id).join(LOCK), format).unwrap();
        }

        let (_own, dead) = Home::claim(state.path()).unwrap();
        assert_eq!(dead.iter().map(Home::id).collect::<Vec<_>>(), ["dead"]);
        let (_next, while_it_is_swept) = Home::claim(state.path()).unwrap();
        assert!(while_it_is_swept.is_empty());
    }

    #[tokio::test]
    async fn a_socket_can_be_made_under_a_long_path() {
        let state = tempfile::tempdir().unwrap();
        let dir = state.path().join("x".repeat(200));
        fs::create_dir(&dir).unwrap();
        let _listener = listen(&dir, "socket").unwrap();
        assert!(dir.join("socket").exists());
    }
}
