//! The messages of vm.proto on a stream: each behind its length, a little-endian `u32`.

use std::io::{self, Read, Write};

use bytes::Bytes;
use prost::Message;

/// The most of a file or a listing that one answer holds.
pub const MAX_READ: usize = 128 << 10;
pub const MAX_MESSAGE: usize = 2 * MAX_READ;

pub fn encode(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_le_bytes()[..], &message.encode_to_vec()].concat()
}

pub fn send(mut stream: impl Write, message: &impl Message) -> io::Result<()> {
    stream.write_all(&encode(message))
}

pub fn receive<M: Message + Default>(mut stream: impl Read) -> io::Result<M> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!("a message of {length} bytes")));
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message)?;
    Ok(M::decode(Bytes::from(message))?)
}
