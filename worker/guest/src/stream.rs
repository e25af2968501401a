//! Asynchronous reads and writes on any descriptor: pipe, socket, terminal or serial port.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// A two-way stream that no runtime drives yet.
pub enum Duplex {
    Socket(OwnedFd),
    Pipes { reader: OwnedFd, writer: OwnedFd },
}

impl Duplex {
    /// The one that is read comes first.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Socket(socket) => vec![socket.as_fd()],
            Self::Pipes { reader, writer } => vec![reader.as_fd(), writer.as_fd()],
        }
    }

    /// The reading and the writing half.
    pub fn split(self) -> io::Result<(Stream, Stream)> {
        match self {
            Self::Socket(socket) => {
                let stream = Stream::new(socket, Interest::READABLE | Interest::WRITABLE)?;
                Ok((stream.clone(), stream))
            }
            Self::Pipes { reader, writer } => Ok((
                Stream::new(reader, Interest::READABLE)?,
                Stream::new(writer, Interest::WRITABLE)?,
            )),
        }
    }
}

#[derive(Clone)]
pub struct Stream(Rc<AsyncFd<OwnedFd>>);

impl Stream {
    pub fn new(fd: OwnedFd, interest: Interest) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        // SAFETY: an `OwnedFd` keeps the same descriptor open until it is dropped.
        Ok(Self(Rc::new(unsafe { AsyncFd::register_with_interest(fd, interest) }?)))
    }

    /// Repeats an operation, as the descriptor becomes ready, until it would not block.
    pub async fn when<T>(
        &self,
        interest: Interest,
        mut operation: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.0.async_io(interest, |fd| operation(fd.as_fd())).await
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.0.poll_read_ready(context))?;
            let space = buffer.initialize_unfilled();
            if let Ok(read) = guard.try_io(|fd| Ok(rustix::io::read(fd, space)?)) {
                buffer.advance(read?);
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            // Writes nearly always fit, so ask the kernel first and the runtime only if it says no.
            match rustix::io::write(&*self, data) {
                Err(rustix::io::Errno::AGAIN) => {
                    ready!(self.0.poll_write_ready(context))?.clear_ready();
                }
                written => return Poll::Ready(Ok(written?)),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&*self, rustix::net::Shutdown::Write)?))
    }
}

/// Runs a future, and the local tasks that it spawns, on this thread.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .max_io_events_per_tick(64)
        .build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, future);
    runtime.shutdown_background();
    result
}
