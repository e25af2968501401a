//! The file that describes a snapshot: a fixed header with the version and the expiry, which is all
//! that a sweep has to read, then a protobuf message.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use rollfarm_proto::v1::Task;
use rollfarm_proto::worker::Origin;

const MAGIC: &[u8; 8] = b"RFSNAPSH";
const VERSION: u32 = 1;
pub const HEADER: usize = 20;

/// All of a snapshot but its files, which are an image in the store.
#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(string, tag = "1")]
    pub owner: String,
    #[prost(message, required, tag = "2")]
    pub task: Task,
    #[prost(message, required, tag = "3")]
    pub origin: Origin,
    /// The name of the image that the first ancestor started from.
    #[prost(string, tag = "4")]
    pub image: String,
    #[prost(string, tag = "5")]
    pub image_digest: String,
    /// What the guest's `SaveShell` sent.
    #[prost(bytes = "bytes", tag = "6")]
    pub shell: Bytes,
    /// It was taken of an untrusted episode.
    #[prost(bool, tag = "7")]
    pub untrusted: bool,
}

/// `expires` is in milliseconds of Unix time.
pub fn encode(record: &Record, expires: u64) -> Vec<u8> {
    let mut file = MAGIC.to_vec();
    file.put_u32_le(VERSION);
    file.put_u64_le(expires);
    file.extend(record.encode_to_vec());
    file
}

pub fn expiry(file: &[u8]) -> io::Result<u64> {
    let mut header = file
        .get(..HEADER)
        .and_then(|header| header.strip_prefix(MAGIC))
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "its file is damaged"))?;
    match header.get_u32_le() {
        VERSION => Ok(header.get_u64_le()),
        other => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("it has format {other}, and this rollfarm reads format {VERSION}; upgrade it"),
        )),
    }
}

pub fn decode(file: Bytes) -> io::Result<(Record, u64)> {
    let expires = expiry(&file)?;
    Ok((Record::decode(file.slice(HEADER..))?, expires))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record() -> Record {
        Record { owner: "me".into(), shell: "cd /tmp".into(), ..Record::default() }
    }

    #[test]
    fn a_record_reads_back_as_it_was_written() {
        assert_eq!(decode(encode(&record(), 7).into()).unwrap(), (record(), 7));
    }

    #[test]
    fn a_later_format_is_told_apart_from_damage() {
        let mut file = encode(&record(), 7);
        assert_eq!(expiry(&file[..HEADER - 1]).unwrap_err().kind(), io::ErrorKind::InvalidData);
        file[MAGIC.len()] = 2;
        assert_eq!(expiry(&file).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
