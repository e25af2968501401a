//! Unpacked layers, named by the digest of their archive.
//!
//! A layer exists once it has a note, which is written after its folder is in place. A new note lies
//! in a folder named for this boot, and moves out of it when the layer is on disk. So no writer
//! waits for the disk, and what a power cut may have torn is not seen after it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rollfarm_guest::layer;
use serde::{Deserialize, Serialize};

use super::claims::{Claims, Pin};
use super::files::{names_in, read_json, remove_file, write_json};

/// Hex digits in a layer's name. One more letter marks its copy with real owners.
const NAME_LENGTH: usize = 23;

/// A layer, which stays in the store for as long as this value lives.
#[derive(Clone)]
pub struct Layer(Arc<Pinned>);

struct Pinned {
    name: String,
    note: Note,
    _pin: Pin,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub digest: String,
    pub bytes: u64,
}

impl Layer {
    /// Its folder under `Store::layers_dir`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What it takes on disk.
    pub fn bytes(&self) -> u64 {
        self.0.note.bytes
    }

    pub(super) fn digest(&self) -> &str {
        &self.0.note.digest
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A folder for work in progress. It is removed when dropped, or swept if its process dies.
pub(super) struct Scratch {
    pub path: PathBuf,
    _pin: Pin,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = layer::remove(&self.path);
    }
}

pub(super) struct Layers {
    pub dir: PathBuf,
    pub tmp: PathBuf,
    synced: PathBuf,
    unsynced: PathBuf,
    claims: Arc<Claims>,
}

impl Layers {
    pub fn open(root: &Path, claims: Arc<Claims>) -> io::Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let this = Self {
            dir: root.join("layers"),
            tmp: root.join("tmp"),
            synced: root.join("notes"),
            unsynced: root.join("unsynced").join(boot.trim()),
            claims,
        };
        for folder in [&this.dir, &this.tmp, &this.synced, &this.unsynced] {
            fs::create_dir_all(folder)?;
        }
        for other in names_in(&root.join("unsynced"))?.iter().filter(|name| *name != boot.trim()) {
            // Another process may be removing it too.
            let _ = layer::remove(&root.join("unsynced").join(other));
        }
        Ok(this)
    }

    pub fn path(&self, layer: &Layer) -> PathBuf {
        self.dir.join(layer.name())
    }

    pub fn paths(&self, layers: &[Layer]) -> Vec<PathBuf> {
        layers.iter().map(|layer| self.path(layer)).collect()
    }

    pub fn get(&self, digest: &str) -> io::Result<Option<Layer>> {
        let Some(name) = name_of(digest) else {
            return Ok(None);
        };
        let pin = self.claims.pin(&claim(name))?;
        let note = self.note(name)?.filter(|note| note.digest == digest);
        Ok(note.map(|note| Layer(Arc::new(Pinned { name: name.into(), note, _pin: pin }))))
    }

    pub fn scratch(&self) -> io::Result<Scratch> {
        let name = uuid::Uuid::new_v4().simple().to_string();
        let scratch = Scratch { _pin: self.claims.pin(&name)?, path: self.tmp.join(name) };
        fs::create_dir(&scratch.path)?;
        Ok(scratch)
    }

    /// Makes a layer of a folder that is whole, unless the store has it by now.
    pub fn commit(&self, unpacked: &Path, note: Note) -> io::Result<Layer> {
        let name = name_of(&note.digest).ok_or(ErrorKind::InvalidInput)?.to_owned();
        let pin = self.claims.pin(&claim(&name))?;
        self.place(&name, unpacked, &note)?;
        Ok(Layer(Arc::new(Pinned { name, note, _pin: pin })))
    }

    /// The caller must have the name pinned.
    pub fn place(&self, name: &str, unpacked: &Path, note: &Note) -> io::Result<()> {
        let _placing = self.claims.lock_blocking(&format!("place {name}"))?;
        match self.note(name)? {
            Some(found) if found.digest == note.digest => Ok(()),
            Some(found) => Err(io::Error::other(format!(
                "layers {} and {} would have the same name",
                found.digest, note.digest
            ))),
            None => {
                self.discard(name)?;
                fs::rename(unpacked, self.dir.join(name))?;
                write_json(&self.unsynced.join(name), note, &self.tmp)
            }
        }
    }

    /// Notes move from `unsynced` to `synced`, so looking in that order misses none.
    pub fn note(&self, name: &str) -> io::Result<Option<Note>> {
        let note = match read_json(&self.unsynced.join(name))? {
            None => read_json(&self.synced.join(name))?,
            note => note,
        };
        Ok(note.filter(|_| self.dir.join(name).is_dir()))
    }

    /// The size of every folder, torn ones included, by name.
    pub fn sizes(&self) -> io::Result<BTreeMap<String, u64>> {
        let sized = |name: String| Ok((name.clone(), self.note(&name)?.map_or(0, |n| n.bytes)));
        names_in(&self.dir)?.into_iter().map(sized).collect()
    }

    /// Moves a layer that nothing uses to where the next sweep will remove it.
    pub fn discard(&self, name: &str) -> io::Result<()> {
        remove_file(&self.unsynced.join(name))?;
        if remove_file(&self.synced.join(name))? {
            File::open(&self.synced)?.sync_all()?;
        }
        let trash = self.tmp.join(uuid::Uuid::new_v4().simple().to_string());
        match fs::rename(self.dir.join(name), trash) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            moved => moved,
        }
    }

    /// Puts all layers on disk for good, with one flush of the file system. `force` flushes it
    /// even if no layer is new.
    pub fn sync(&self, force: bool) -> io::Result<()> {
        let mut pinned = Vec::new();
        for name in names_in(&self.unsynced)? {
            let pin = self.claims.pin(&claim(&name))?;
            if self.unsynced.join(&name).exists() {
                pinned.push((name, pin));
            }
        }
        if pinned.is_empty() && !force {
            return Ok(());
        }
        let synced = File::open(&self.synced)?;
        rustix::fs::syncfs(&synced)?;
        for (name, _) in &pinned {
            match fs::rename(self.unsynced.join(name), self.synced.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                moved => moved?,
            }
        }
        synced.sync_all()
    }
}

/// None unless the digest is well formed, so that it is safe in a path.
pub(super) fn name_of(digest: &str) -> Option<&str> {
    let hex = digest.strip_prefix("sha256:")?;
    (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| &hex[..NAME_LENGTH])
}

/// The layer that a folder is, or is a copy of. The two come and go together.
pub(super) fn original(folder: &str) -> &str {
    folder.get(..NAME_LENGTH).unwrap_or(folder)
}

pub(super) fn claim(folder: &str) -> String {
    format!("layer {}", original(folder))
}
