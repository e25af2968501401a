//! A machine's streams to the worker. Each stays open when the machine is saved and cloned, and
//! then leads to whoever started the clone.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, VsockAddr, connect, socket};

use super::vital;

const RETRY: Duration = Duration::from_millis(2);
const RELAY_BYTES: usize = 64 << 10;

/// Its number is that of the serial port, or of the vsock port on the host.
#[derive(Debug, Clone, Copy)]
pub enum Port {
    Control = 1,
    Slot = 2,
    Share = 3,
}

#[derive(Clone, Copy)]
pub enum Transport {
    /// QEMU's virtio-serial.
    Serial,
    /// Firecracker's vsock.
    Vsock,
}

impl Transport {
    pub fn open(self, port: Port) -> Result<File> {
        match self {
            Self::Serial => Ok(retry(|| open_serial(port))),
            Self::Vsock => relay_vsock(port),
        }
    }
}

/// The worker ends a machine that takes too long.
fn retry<T>(attempt: impl Fn() -> io::Result<T>) -> T {
    loop {
        match attempt() {
            Ok(done) => return done,
            Err(_) => thread::sleep(RETRY),
        }
    }
}

/// Ports appear, and then learn that the host has them open, some time after their driver loads.
fn open_serial(port: Port) -> io::Result<File> {
    let ending = format!("p{}", port as u32);
    let mut names = fs::read_dir("/sys/class/virtio-ports")?.flatten().map(|e| e.file_name());
    let name = names.find(|name| name.to_string_lossy().ends_with(&ending));
    let path = Path::new("/dev").join(name.ok_or(io::ErrorKind::NotFound)?);
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    let mut hang_up = [PollFd::new(file.as_fd(), PollFlags::POLLHUP)];
    match poll(&mut hang_up, PollTimeout::ZERO)? {
        0 => Ok(file),
        _ => Err(io::ErrorKind::NotConnected.into()),
    }
}

/// A clone wakes with its vsock connections reset. So the port is a local socket, and two threads
/// relay between it and whichever connection is the present one.
fn relay_vsock(port: Port) -> Result<File> {
    let (outer, inner) = UnixStream::pair()?;
    let present = Arc::new((Mutex::new(None::<Arc<File>>), Condvar::new()));
    let (mut from_inside, mut to_inside, shared) = (inner.try_clone()?, inner, present.clone());
    vital(move || {
        let set = |connection| {
            *shared.0.lock().unwrap_or_else(PoisonError::into_inner) = connection;
            shared.1.notify_one();
        };
        let mut buffer = vec![0; RELAY_BYTES];
        loop {
            let connection = Arc::new(retry(|| dial(port)));
            set(Some(connection.clone()));
            while let Ok(count @ 1..) = (&*connection).read(&mut buffer) {
                to_inside.write_all(&buffer[..count])?;
            }
            set(None);
        }
    });
    vital(move || {
        let mut buffer = vec![0; RELAY_BYTES];
        while let count @ 1.. = from_inside.read(&mut buffer)? {
            let held = present.0.lock().unwrap_or_else(PoisonError::into_inner);
            let connected = present.1.wait_while(held, |connection| connection.is_none());
            let connection = connected.unwrap_or_else(PoisonError::into_inner).clone();
            if let Some(connection) = connection {
                (&*connection).write_all(&buffer[..count])?;
            }
        }
        Ok(())
    });
    Ok(OwnedFd::from(outer).into())
}

fn dial(port: Port) -> io::Result<File> {
    let socket = socket(AddressFamily::Vsock, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    connect(socket.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_HOST, port as u32))?;
    Ok(socket.into())
}
