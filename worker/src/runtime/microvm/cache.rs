//! Disks and templates, each a folder that appears whole and never changes. All workers with one
//! state folder share them, and a lock keeps one that is in use from being evicted.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::sync::OwnedMutexGuard;

use super::blocking;

/// Holds an entry's id. Its lock shows that the entry is in use, and its time when it last was.
const ID: &str = "id";
const NOTE_DIGITS: usize = 3;

#[derive(Clone)]
pub struct Cache {
    dir: PathBuf,
    notes: PathBuf,
    /// Where entries are made and removed. It is swept if the worker dies.
    workshop: PathBuf,
    max_bytes: u64,
    /// Ends the names of entries that are good only until the host boots again.
    boot: String,
    making: Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>,
}

#[derive(Clone)]
pub struct Entry {
    pub dir: PathBuf,
    /// Differs for an entry that is made again under the same name.
    pub id: String,
    _lock: Arc<File>,
}

/// An entry in the making. Whoever else in this worker wants it waits until this is dropped.
pub struct Draft {
    cache: Cache,
    name: String,
    dir: TempDir,
    _turn: OwnedMutexGuard<()>,
}

pub enum Claim {
    Found(Entry),
    Missing(Draft),
}

impl Cache {
    pub fn open(dir: PathBuf, workshop: &Path, max_bytes: u64) -> io::Result<Self> {
        let (dir, notes) = (dir.join("entries"), dir.join("wanted"));
        for folder in [&dir, &notes] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let boot = format!(".{}", short(&fs::read_to_string("/proc/sys/kernel/random/boot_id")?));
        Ok(Self { dir, notes, workshop: workshop.into(), max_bytes, boot, making: Arc::default() })
    }

    /// The name of an entry that has been written through to the disk.
    pub fn lasting(&self, kind: &str, key: &str) -> String {
        format!("{kind}-{}", short(key))
    }

    /// The name of one that depends on this processor and kernel, or that a power cut could damage.
    pub fn passing(&self, kind: &str, key: &str) -> String {
        self.lasting(kind, key) + &self.boot
    }

    /// Whether an entry is there, or was asked about before. Names share a fixed number of notes, so
    /// an old question may be forgotten.
    pub fn is_wanted_again(&self, name: &str) -> bool {
        let note = self.notes.join(&short(name)[..NOTE_DIGITS]);
        self.dir.join(name).exists()
            || fs::read_to_string(&note).is_ok_and(|noted| noted == name)
            || fs::write(note, name).is_err()
    }

    pub fn get(&self, name: &str) -> Option<Entry> {
        let dir = self.dir.join(name);
        let mut lock = File::open(dir.join(ID)).ok()?;
        lock.try_lock_shared().ok()?;
        let mut id = String::new();
        lock.read_to_string(&mut id).ok()?;
        lock.set_modified(SystemTime::now()).ok()?;
        // It may have been evicted just before it was locked.
        let is_there = fs::read_to_string(dir.join(ID)).is_ok_and(|present| present == id);
        is_there.then(|| Entry { dir, id, _lock: Arc::new(lock) })
    }

    pub async fn claim(&self, name: String) -> io::Result<Claim> {
        let turn = {
            let mut making = self.making.lock().unwrap_or_else(PoisonError::into_inner);
            making.retain(|_, turn| turn.strong_count() > 0);
            let turn = making.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            making.insert(name.clone(), Arc::downgrade(&turn));
            turn
        };
        let turn = turn.lock_owned().await;
        Ok(match self.get(&name) {
            Some(entry) => Claim::Found(entry),
            None => {
                Claim::Missing(Draft { cache: self.clone(), name, dir: self.bin()?, _turn: turn })
            }
        })
    }

    fn bin(&self) -> io::Result<TempDir> {
        tempfile::Builder::new().prefix("draft-").tempdir_in(&self.workshop)
    }

    /// Removes an entry. Machines that have its files open go on.
    pub fn discard(&self, dir: &Path) {
        if let Ok(bin) = self.bin() {
            let _ = fs::rename(dir, bin.path().join("entry"));
        }
    }

    /// Removes what is left from before the host booted, and the least recently used of the rest.
    fn evict(&self) -> io::Result<()> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.dir)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_good = !name.contains('.') || name.ends_with(&self.boot);
            let files = fs::read_dir(entry.path()).into_iter().flatten().flatten();
            let bytes: u64 = files.flat_map(|file| file.metadata()).map(|m| m.blocks() * 512).sum();
            let used = entry.path().join(ID).metadata().and_then(|id| id.modified());
            entries.push((used.ok().filter(|_| is_good), bytes, entry.path()));
        }
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (used, bytes, dir) in entries {
            if used.is_some() && total <= self.max_bytes {
                break;
            }
            let lock = File::open(dir.join(ID)).ok();
            if lock.as_ref().is_none_or(|lock| lock.try_lock().is_ok()) {
                self.discard(&dir);
                total -= bytes;
            }
        }
        Ok(())
    }
}

fn short(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

impl Draft {
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// If another worker was quicker, the entry is that worker's.
    pub async fn commit(self) -> anyhow::Result<Entry> {
        blocking(move || {
            let Self { cache, name, dir, _turn } = self;
            // A monitor has written some of them, and a later one may be given the same user.
            for file in fs::read_dir(&dir)? {
                chown(file?.path(), Some(nix::unistd::geteuid().as_raw()), None)?;
            }
            let id = hex::encode(rand::random::<[u8; 16]>());
            fs::write(dir.path().join(ID), &id)?;
            let lock = File::open(dir.path().join(ID))?;
            lock.lock_shared()?;
            let place = cache.dir.join(&name);
            let entry = match fs::rename(&dir, &place) {
                Ok(()) => Entry { dir: place, id, _lock: Arc::new(lock) },
                Err(error) => cache.get(&name).ok_or(error)?,
            };
            cache.evict()?;
            Ok(entry)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    async fn add(cache: &Cache, name: &str) -> Entry {
        let Claim::Missing(draft) = cache.claim(name.into()).await.unwrap() else { panic!() };
        let content: Vec<u8> = rand::random_iter().take(MIB).collect();
        fs::write(draft.path("content"), content).unwrap();
        draft.commit().await.unwrap()
    }

    #[tokio::test]
    async fn what_is_evicted_is_unused_and_the_oldest_or_from_another_boot() {
        let state = tempfile::tempdir().unwrap();
        let most = (3 * MIB + MIB / 2) as u64;
        let cache = Cache::open(state.path().join("cache"), state.path(), most).unwrap();
        let _held = add(&cache, "held").await;
        for name in ["used-again", "old"] {
            add(&cache, name).await;
        }
        cache.get("used-again").unwrap();
        add(&cache, "new").await;
        let has = |name| cache.dir.join(name).exists();
        assert_eq!(["held", "used-again", "old", "new"].map(has), [true, true, false, true]);

        let roomy = Cache { max_bytes: u64::MAX, ..cache.clone() };
        add(&roomy, "template.earlier-boot").await;
        let name = roomy.passing("template", "key");
        add(&roomy, &name).await;
        roomy.evict().unwrap();
        assert_eq!(["template.earlier-boot", &name].map(has), [false, true]);
    }
}
