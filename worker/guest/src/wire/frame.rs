//! Frames: three little-endian `u32`s (payload length, sandbox, call), a kind byte, and a payload.

use std::io;
use std::os::fd::BorrowedFd;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

const HEADER: usize = 13;
/// The largest payload of any frame but a request.
pub const MAX_CHUNK: usize = 64 * 1024;
pub const MAX_REQUEST: usize = 16 * 1024 * 1024;
/// Small, because thousands of idle sandboxes each hold a reader.
const MIN_READ: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Request,
    Input,
    EndOfInput,
    Cancel,
    /// The receiver has room for this many more bytes, as a `u32`. Goes both ways.
    Credit,
    Started,
    Stdout,
    Stderr,
    Reply,
    /// Belongs to no call; see [`super::idle`].
    Idle,
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        [Request, Input, EndOfInput, Cancel, Credit, Started, Stdout, Stderr, Reply, Idle]
            .into_iter()
            .find(|kind| *kind as u8 == byte)
    }
}

#[derive(Debug)]
pub struct Frame {
    pub sandbox: u32,
    pub call: u32,
    pub kind: Kind,
    pub payload: Bytes,
}

impl Frame {
    fn encode(&self, buffer: &mut Vec<u8>) {
        buffer.put_u32_le(self.payload.len() as u32);
        buffer.put_u32_le(self.sandbox);
        buffer.put_u32_le(self.call);
        buffer.put_u8(self.kind as u8);
        buffer.put_slice(&self.payload);
    }
}

/// A frame with no payload yet, and the length of that payload.
fn decode_header(header: &[u8; HEADER], max_payload: usize) -> io::Result<(Frame, usize)> {
    let mut header = &header[..];
    let length = header.get_u32_le() as usize;
    let (sandbox, call) = (header.get_u32_le(), header.get_u32_le());
    let kind = Kind::from_byte(header.get_u8())
        .ok_or_else(|| io::Error::other("a frame of an unknown kind"))?;
    if length > max_payload {
        return Err(io::Error::other(format!("a frame of {length} bytes")));
    }
    Ok((Frame { sandbox, call, kind, payload: Bytes::new() }, length))
}

/// Reads one frame and nothing after it, for a process that cannot have a runtime yet.
pub fn read_blocking(stream: BorrowedFd<'_>) -> io::Result<Frame> {
    let mut stream = std::fs::File::from(stream.try_clone_to_owned()?);
    let mut header = [0; HEADER];
    io::Read::read_exact(&mut stream, &mut header)?;
    let (frame, length) = decode_header(&header, MAX_REQUEST)?;
    let mut payload = vec![0; length];
    io::Read::read_exact(&mut stream, &mut payload)?;
    Ok(Frame { payload: payload.into(), ..frame })
}

pub struct Reader<R> {
    stream: R,
    buffer: BytesMut,
    max_payload: usize,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R, max_payload: usize) -> Self {
        Self { stream, buffer: BytesMut::new(), max_payload }
    }

    /// The next frame, or `None` at the end of the stream. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<Frame>> {
        loop {
            let mut wanted = HEADER;
            if let Some(header) = self.buffer.first_chunk() {
                let (mut frame, length) = decode_header(header, self.max_payload)?;
                wanted += length;
                if self.buffer.len() >= wanted {
                    frame.payload = self.buffer.split_to(wanted).freeze().slice(HEADER..);
                    return Ok(Some(frame));
                }
            }
            self.buffer.reserve((wanted - self.buffer.len()).max(MIN_READ));
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }
}

/// Writes queued frames, as many at a time as are ready, until every sender is gone.
///
/// The queue has no bound of its own: each call's window bounds what it can hold there.
pub async fn write_all(
    mut stream: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Frame>,
) -> io::Result<()> {
    while let Some(first) = queue.recv().await {
        let mut buffer = Vec::with_capacity(HEADER + first.payload.len());
        first.encode(&mut buffer);
        while buffer.len() < MAX_CHUNK
            && let Ok(frame) = queue.try_recv()
        {
            frame.encode(&mut buffer);
        }
        stream.write_all(&buffer).await?;
        stream.flush().await?;
    }
    Ok(())
}
