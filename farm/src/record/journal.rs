//! One farm's folder under `OUT/.journal`, and the lock that says who may touch it.
//!
//! `N.segment` holds rows that may not be in Parquet yet. `N.open` holds the episodes that were
//! open at the end of segment N, and says that every segment up to N is in Parquet. While
//! `resumable` is there, the next farm may carry on with the journal and with those episodes.
//! For that farm, the last segments are kept as `N.recent`: clients may ask for their results again.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use uuid::Uuid;

use super::error::{At, Error};
use super::frame::{self, Contents, Marker};

const FOLDER: &str = ".journal";
const LOCK: &str = "lock";
const RESUMABLE: &str = "resumable";
pub const SEGMENT: &str = "segment";
pub const OPEN: &str = "open";
pub const RECENT: &str = "recent";

pub struct Journal {
    out: PathBuf,
    farm: Uuid,
    folder: PathBuf,
    _lock: File,
    /// How many more changes happen before the process is taken to be dead.
    #[cfg(test)]
    pub changes_left: std::sync::atomic::AtomicIsize,
}

impl Journal {
    pub fn create(out: &Path) -> Result<Self, Error> {
        loop {
            let farm = Uuid::now_v7();
            make_folder(&out.join(FOLDER).join(farm.simple().to_string()))?;
            // Until it is locked, another farm that is starting may take it for a dead one's.
            if let Some(journal) = Self::claim(out, farm)? {
                return Ok(journal);
            }
        }
    }

    /// The farms, live or dead, that have a journal here.
    pub fn farms(out: &Path) -> Result<Vec<Uuid>, Error> {
        let names = names(&out.join(FOLDER))?;
        Ok(names.iter().filter_map(|name| Uuid::try_parse(name).ok()).collect())
    }

    /// Takes a farm's journal, unless a live process has it or it is gone.
    pub fn claim(out: &Path, farm: Uuid) -> Result<Option<Self>, Error> {
        let folder = out.join(FOLDER).join(farm.simple().to_string());
        let path = folder.join(LOCK);
        let lock = match File::create(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.at(&path)?,
        };
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error).at(&path),
        }
        let removed = lock.metadata().at(&path)?.nlink() == 0;
        Ok((!removed).then(|| Self {
            out: out.to_owned(),
            farm,
            folder,
            _lock: lock,
            #[cfg(test)]
            changes_left: isize::MAX.into(),
        }))
    }

    pub fn is_resumable(&self) -> bool {
        self.folder.join(RESUMABLE).exists()
    }

    pub fn set_resumable(&self, resumable: bool) -> Result<(), Error> {
        let path = self.folder.join(RESUMABLE);
        match resumable {
            true => File::create(&path).at(&path).and_then(|_| sync(&self.folder)),
            false => self.remove(&path),
        }
    }

    pub fn out(&self) -> &Path {
        &self.out
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The random half of the farm's id.
    pub fn marker(&self) -> Marker {
        self.farm.as_u64_pair().1.to_be_bytes()
    }

    /// Names what is made from a segment, the same each time. Names sort by age.
    pub fn stem(&self, number: u64) -> String {
        format!("{}-{number:08}", self.farm.simple())
    }

    pub fn path(&self, number: u64, kind: &str) -> PathBuf {
        self.folder.join(format!("{number:08}.{kind}"))
    }

    /// The numbers of the files of one kind, in order.
    pub fn list(&self, kind: &str) -> Result<Vec<u64>, Error> {
        let number = |name: &String| name.strip_suffix(kind)?.strip_suffix('.')?.parse().ok();
        let mut numbers: Vec<u64> = names(&self.folder)?.iter().filter_map(number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn read(&self, number: u64, kind: &str) -> Result<Contents, Error> {
        let path = self.path(number, kind);
        let file = Bytes::from(fs::read(&path).at(&path)?);
        frame::decode(self.marker(), &file).map_err(|version| Error::Version { path, version })
    }

    /// Makes a file appear whole and durable, or not at all. It is written here, under the name
    /// `draft`, where no reader of the tables looks.
    pub fn publish(
        &self,
        draft: usize,
        path: &Path,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<(), Error> {
        let draft = self.folder.join(format!("{draft}.draft"));
        let folder = path.parent().unwrap_or(&self.out);
        let published = (|| {
            self.about_to_change()?;
            let file = File::create(&draft).at(&draft)?;
            write(&file).and_then(|()| file.sync_all()).at(&draft)?;
            self.about_to_change()?;
            make_folder(folder)?;
            fs::rename(&draft, path).at(path)?;
            sync(folder)
        })();
        if published.is_err() {
            // A full disk needs the room. If this fails too, `dissolve` clears up.
            let _ = self.remove(&draft);
        }
        published
    }

    pub fn remove(&self, path: &Path) -> Result<(), Error> {
        self.about_to_change()?;
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.at(path).and_then(|()| sync(&self.folder)),
        }
    }

    /// Keeps a segment that is in Parquet for a little longer.
    pub fn retire(&self, number: u64) -> Result<(), Error> {
        self.about_to_change()?;
        let segment = self.path(number, SEGMENT);
        match fs::rename(&segment, self.path(number, RECENT)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.at(&segment).and_then(|()| sync(&self.folder)),
        }
    }

    /// Removes the retired segments that are older than `age`, or past the newest `bytes`.
    pub fn prune(&self, age: Duration, bytes: u64) -> Result<(), Error> {
        let mut kept = 0;
        for path in self.list(RECENT)?.into_iter().rev().map(|number| self.path(number, RECENT)) {
            let file = path.metadata().at(&path)?;
            kept += file.len();
            if kept > bytes || file.modified().at(&path)?.elapsed().is_ok_and(|since| since > age) {
                self.remove(&path)?;
            }
        }
        Ok(())
    }

    /// Keeps a copy of a damaged file where it outlasts this journal.
    pub fn set_aside(&self, number: u64, kind: &str) -> Result<PathBuf, Error> {
        let kept = self.out.join(FOLDER).join(format!("{}.{kind}.damaged", self.stem(number)));
        self.publish(0, &kept, |mut copy| {
            io::copy(&mut File::open(self.path(number, kind))?, &mut copy).map(drop)
        })?;
        Ok(kept)
    }

    /// Removes the folder, once all that it holds is in Parquet.
    pub fn dissolve(&self) -> Result<(), Error> {
        for name in names(&self.folder)?.iter().filter(|name| *name != LOCK) {
            self.remove(&self.folder.join(name))?;
        }
        self.about_to_change()?;
        let lock = self.folder.join(LOCK);
        fs::remove_file(&lock).at(&lock)?;
        self.about_to_change()?;
        // Without its lock the folder is anyone's, and whoever has taken it will remove it.
        let _ = fs::remove_dir(&self.folder);
        Ok(())
    }

    /// The points between which tests kill the process.
    fn about_to_change(&self) -> Result<(), Error> {
        #[cfg(test)]
        if self.changes_left.fetch_sub(1, std::sync::atomic::Ordering::Relaxed) <= 0 {
            return Err(Error::Closed);
        }
        Ok(())
    }
}

fn names(folder: &Path) -> Result<Vec<String>, Error> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    fs::read_dir(folder).and_then(|list| list.map(|entry| entry.map(name)).collect()).at(folder)
}

pub fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}

/// Like `create_dir_all`, but the folders outlast a power cut.
fn make_folder(folder: &Path) -> Result<(), Error> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    make_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error).at(folder),
        Err(_) if !folder.is_dir() => Err(ErrorKind::NotADirectory.into()).at(folder),
        _ => sync(parent),
    }
}
