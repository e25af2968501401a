//! Locks on names, between all the processes that share a store.
//!
//! A name is one byte of one file, so a thousand locks take one descriptor, leave no file to clean
//! up, and end with the process that holds them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use sha2::{Digest, Sha256};

use super::locked;

/// Waiting is by polling, which can be cancelled and holds no thread in the kernel.
const SHORT_POLL: Duration = Duration::from_millis(2);
const LONG_POLL: Duration = Duration::from_millis(50);

pub struct Claims {
    path: PathBuf,
    /// Holds the shared locks of all pins.
    file: File,
    pins: Mutex<HashMap<i64, usize>>,
}

/// Keeps every [`Lock`] off a name.
pub struct Pin {
    claims: Arc<Claims>,
    byte: i64,
}

/// Holds names alone, also against the rest of this process, until it is dropped.
pub struct Lock(File);

impl Claims {
    pub fn open(path: PathBuf) -> io::Result<Arc<Self>> {
        let file = File::options().read(true).append(true).create(true).open(&path)?;
        Ok(Arc::new(Self { path, file, pins: Mutex::default() }))
    }

    /// Blocks while the name is locked.
    pub fn pin(self: &Arc<Self>, name: &str) -> io::Result<Pin> {
        let byte = byte_of(name);
        loop {
            let mut pins = locked(&self.pins);
            if pins.contains_key(&byte) || set(&self.file, byte, libc::F_RDLCK)? {
                *pins.entry(byte).or_default() += 1;
                return Ok(Pin { claims: self.clone(), byte });
            }
            drop(pins);
            std::thread::sleep(SHORT_POLL);
        }
    }

    /// A lock on no name yet.
    pub fn empty_lock(&self) -> io::Result<Lock> {
        File::options().read(true).write(true).open(&self.path).map(Lock)
    }

    pub async fn lock(&self, name: &str) -> io::Result<Lock> {
        let lock = self.empty_lock()?;
        while !lock.try_add(name)? {
            tokio::time::sleep(LONG_POLL).await;
        }
        Ok(lock)
    }

    /// For names that are held only for a moment.
    pub fn lock_blocking(&self, name: &str) -> io::Result<Lock> {
        let lock = self.empty_lock()?;
        while !lock.try_add(name)? {
            std::thread::sleep(SHORT_POLL);
        }
        Ok(lock)
    }
}

impl Lock {
    /// False if the name is pinned, or held by another lock.
    pub fn try_add(&self, name: &str) -> io::Result<bool> {
        set(&self.0, byte_of(name), libc::F_WRLCK)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = locked(&self.claims.pins);
        match pins.get_mut(&self.byte) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                pins.remove(&self.byte);
                // At worst the name stays pinned until this process ends.
                let _ = set(&self.claims.file, self.byte, libc::F_UNLCK);
            }
        }
    }
}

fn byte_of(name: &str) -> i64 {
    Sha256::digest(name)[..7].iter().fold(0, |byte, &part| byte << 8 | i64::from(part))
}

fn set(file: &File, byte: i64, kind: libc::c_int) -> io::Result<bool> {
    let range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&range)) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
