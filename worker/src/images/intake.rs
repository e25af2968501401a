//! Turns a stream of bytes into a layer: one thread unpacks while another hashes.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read};
use std::sync::mpsc;
use std::thread;

use bytes::{Buf, Bytes, BytesMut};
use rollfarm_guest::layer;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::layers::{Layer, Note};
use super::{Store, blocking};
use crate::fault::Fault;

pub const CHUNK: usize = 256 << 10;
/// Chunks that one stage may be ahead of the next.
const CHUNKS_AHEAD: usize = 16;

impl Store {
    /// Stores an OCI layer's uncompressed tar archive. `Fault::Image` blames its content.
    pub async fn add_layer(&self, mut tar: impl AsyncRead + Unpin) -> Result<Layer, Fault> {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(CHUNKS_AHEAD);
        let feed = async move {
            let mut buffer = BytesMut::new();
            loop {
                if buffer.capacity() < CHUNK / 4 {
                    buffer.reserve(CHUNK);
                }
                let length = tar.read_buf(&mut buffer).await?;
                if sender.send(buffer.split().freeze()).await.is_err() || length == 0 {
                    return io::Result::Ok(());
                }
            }
        };
        // An empty chunk is the end. A channel that only closes is a caller that has failed or left.
        let next = move || receiver.blocking_recv().ok_or(ErrorKind::BrokenPipe.into());
        let store = self.clone();
        let (fed, layer) = tokio::join!(feed, blocking(move || store.take_chunks(None, next)));
        fed.map_err(|error| Fault::Internal(format!("cannot read a layer: {error}")))?;
        self.tidy_soon();
        layer
    }

    /// Stores a layer that may be compressed. Blocks.
    pub(super) fn take_layer(&self, blob: impl Read) -> Result<Layer, Fault> {
        self.take_layer_as(blob, None)
    }

    /// With `digest`, the layer is known by that, and not by the digest of these bytes.
    pub(super) fn take_layer_as(
        &self,
        blob: impl Read,
        digest: Option<String>,
    ) -> Result<Layer, Fault> {
        let mut tar = decompress(blob)?;
        self.take_chunks(digest, move || {
            let mut chunk = Vec::with_capacity(CHUNK);
            tar.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)?;
            Ok(chunk.into())
        })
    }

    /// One layer with the effect of several. Blocks.
    pub(super) fn merge(&self, layers: &[Layer]) -> Result<Layer, Fault> {
        let paths = self.0.layers.paths(layers);
        let (reader, writer) = io::pipe().map_err(|error| self.disk_fault(error))?;
        thread::scope(|scope| {
            let packer = scope.spawn(|| layer::pack(&paths, BufWriter::new(writer)));
            let merged = self.take_layer(reader)?;
            let packed = packer.join().map_err(|_| Fault::internal("packing a layer panicked"))?;
            packed.map(|()| merged).map_err(|error| self.disk_fault(error))
        })
    }

    fn take_chunks(
        &self,
        known_as: Option<String>,
        mut next: impl FnMut() -> io::Result<Bytes>,
    ) -> Result<Layer, Fault> {
        let limit = self.0.config.max_layer_size;
        let scratch = self.0.layers.scratch().map_err(|error| self.disk_fault(error))?;
        let note = thread::scope(|scope| {
            let (sender, chunks) = mpsc::sync_channel::<Bytes>(CHUNKS_AHEAD);
            let hasher = thread::Builder::new().spawn_scoped(scope, move || {
                chunks.iter().fold(Sha256::new(), Sha256::chain_update).finalize()
            })?;
            let mut tar = Chunks::new(move || {
                let chunk = next()?;
                sender.send(chunk.clone()).map_err(io::Error::other)?;
                Ok(chunk)
            });
            let bytes = layer::unpack_within(&mut tar, &scratch.path, limit.as_u64())?;
            // The digest covers the padding after the archive's end too.
            if io::copy(&mut tar.take(limit.as_u64()), &mut io::sink())? == limit.as_u64() {
                return Err(ErrorKind::FileTooLarge.into());
            }
            let digest = hasher.join().map_err(|_| io::Error::other("hashing panicked"))?;
            Ok(Note { digest: known_as.unwrap_or_else(|| format!("sha256:{digest:x}")), bytes })
        });
        let note = note.map_err(|error: io::Error| match error.kind() {
            ErrorKind::FileTooLarge => Fault::Image(format!(
                "a layer unpacks to more than {limit}; raise images.max_layer_size to allow it"
            )),
            ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
                Fault::Image(format!("a layer cannot be unpacked: {error}"))
            }
            _ => self.disk_fault(error),
        })?;
        self.0.layers.commit(&scratch.path, note).map_err(|error| self.disk_fault(error))
    }
}

/// Reads chunks up to the first empty one.
struct Chunks<F> {
    next: F,
    chunk: Bytes,
    ended: bool,
}

impl<F> Chunks<F> {
    fn new(next: F) -> Self {
        Self { next, chunk: Bytes::new(), ended: false }
    }
}

impl<F: FnMut() -> io::Result<Bytes>> Read for Chunks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() && !self.ended {
            self.chunk = (self.next)()?;
            self.ended = self.chunk.is_empty();
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

#[derive(PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, since names and media types are often wrong.
    pub fn of(start: &[u8]) -> Result<Self, Fault> {
        match start {
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                Err(Fault::Image("xz and bzip2 are not supported; use gzip, zstd or none".into()))
            }
            _ => Ok(Self::None),
        }
    }
}

pub fn decompress<'a>(blob: impl Read + 'a) -> Result<Box<dyn Read + 'a>, Fault> {
    let unreadable = |error| Fault::Internal(format!("cannot read an archive: {error}"));
    let mut start = Vec::new();
    let mut blob = blob.take(8);
    blob.read_to_end(&mut start).map_err(unreadable)?;
    let compression = Compression::of(&start)?;
    let whole = Read::chain(io::Cursor::new(start), blob.into_inner());
    let buffered = |whole| Box::new(BufReader::with_capacity(CHUNK, whole)) as Box<dyn BufRead>;
    Ok(match compression {
        Compression::None => Box::new(whole),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(buffered(whole))),
        Compression::Zstd => {
            Box::new(zstd::Decoder::with_buffer(buffered(whole)).map_err(unreadable)?)
        }
    })
}
