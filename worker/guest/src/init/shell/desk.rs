//! The folder through which init and the shell pass files: the command, its output and the state.
//!
//! It is in /dev/shm, so that it works on a full or read-only root and is in no snapshot. Init owns
//! it, so a policy that is not root cannot use it to have init write anywhere else.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, mkdir, mknodat, openat, unlinkat};
use tokio::io::Interest;

use crate::init::Identity;
use crate::stream::Stream;
use crate::wire::MAX_SHELL_STATE;
use crate::{folder, layer};

pub const COMMAND: &str = "command";
pub const STATE: &str = "state";
pub const OUTPUTS: [&str; 2] = ["stdout", "stderr"];
const MAX_TRIES: u32 = 1000;

pub struct Desk {
    pub path: String,
    folder: OwnedFd,
    user: Identity,
    command: File,
    state: File,
}

impl Desk {
    pub fn new(user: &Identity) -> io::Result<Self> {
        let mut made = (0..MAX_TRIES)
            .map(|n| format!("/dev/shm/.shell-{n}"))
            .map(|path| mkdir(&path, Mode::from_raw_mode(0o711)).map(|()| path));
        let path = made.find(|made| *made != Err(rustix::io::Errno::EXIST));
        let path = path.unwrap_or(Err(rustix::io::Errno::EXIST)).map_err(|errno| {
            io::Error::other(format!("the shell needs a folder in /dev/shm: {errno}"))
        })?;
        let folder = folder::enter(rustix::fs::CWD, &path)?;
        let create = |name| {
            folder::open_file(&folder, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, 0o600)
                .inspect(|file| user.give(file))
        };
        Ok(Self {
            command: create(COMMAND)?,
            state: create(STATE)?,
            path,
            folder,
            user: user.clone(),
        })
    }

    pub fn write_command(&self, command: &[u8]) -> io::Result<()> {
        if rustix::fs::fstat(&self.command)?.st_nlink == 0 {
            return Err(io::Error::other("the shell's files have been removed"));
        }
        // Written over, not made anew, so that a short command needs no free memory.
        self.command.write_all_at(command, 0)?;
        self.command.set_len(command.len() as u64)
    }

    /// Writes a command, and makes its pipes. They are new each time, so that what an earlier
    /// command's background job prints does not turn up in this one's output.
    pub fn lay_out(&self, command: &[u8]) -> io::Result<[Stream; 2]> {
        self.write_command(command)?;
        let pipe = |name| {
            let _ = unlinkat(&self.folder, name, AtFlags::empty());
            mknodat(&self.folder, name, FileType::Fifo, Mode::from_raw_mode(0o600), 0)?;
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let pipe = openat(&self.folder, name, flags, Mode::empty())?;
            self.user.give(&pipe);
            Stream::new(pipe, Interest::READABLE)
        };
        Ok([pipe(OUTPUTS[0])?, pipe(OUTPUTS[1])?])
    }

    /// One that is too large to keep is cut off just beyond [`MAX_SHELL_STATE`].
    pub fn read_state(&self) -> Vec<u8> {
        let length = self.state.metadata().map_or(0, |file| file.len());
        let mut state = vec![0; length.min(MAX_SHELL_STATE as u64 + 1) as usize];
        self.state.read_exact_at(&mut state, 0).map_or(Vec::new(), |()| state)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let _ = layer::remove(self.path.as_ref());
    }
}
