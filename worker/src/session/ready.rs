//! A file that is there while the worker is joined. A worker has no port for a probe to ask.

use std::fs;
use std::path::PathBuf;

use crate::config::Worker;

pub struct ReadyFile(PathBuf);

impl ReadyFile {
    pub fn create(config: &Worker) -> Option<Self> {
        let path = config.ready_file.clone()?;
        if let Err(error) = fs::write(&path, "") {
            tracing::warn!("cannot write `worker.ready_file`, {}: {error}", path.display());
        }
        Some(Self(path))
    }

    /// Removes the file of a worker that was killed.
    pub fn clear(config: &Worker) {
        drop(config.ready_file.clone().map(Self));
    }
}

impl Drop for ReadyFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
