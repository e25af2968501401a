//! The format of a journal file: a line with the version, then checksummed frames.
//!
//! A frame is `marker[8] length[4] crc32[4] payload`, little-endian. The marker lets a reader find
//! the next frame after damage. It is random for each farm, so that a sandbox cannot print
//! something that would pass for a frame.

use bytes::Bytes;
use prost::Message;

pub const VERSION: u32 = 1;
const TITLE: &str = "rollfarm journal ";
const HEAD: usize = 16;

pub type Marker = [u8; 8];

pub fn first_line() -> String {
    format!("{TITLE}{VERSION}\n")
}

pub fn encode(marker: Marker, message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(HEAD + length);
    frame.extend(marker);
    frame.extend((length as u32).to_le_bytes());
    frame.extend([0; 4]);
    message.encode_raw(&mut frame);
    let checksum = crc32fast::hash(&frame[HEAD..]);
    frame[HEAD - 4..HEAD].copy_from_slice(&checksum.to_le_bytes());
    frame
}

/// What a file holds.
#[derive(Debug, Default)]
pub struct Contents {
    pub payloads: Vec<Bytes>,
    /// Bytes were skipped that a write cut short would not explain.
    pub damaged: bool,
}

/// Finds every whole frame. The error is the version of a file in another format.
pub fn decode(marker: Marker, file: &Bytes) -> Result<Contents, u32> {
    let mut contents = Contents::default();
    let line = first_line();
    let mut at = 0;
    if line.as_bytes().starts_with(file) || file.starts_with(line.as_bytes()) {
        at = line.len();
    } else if let Some(version) = stated_version(file) {
        return Err(version);
    }
    while at < file.len() {
        let rest = &file[at..];
        let parsed = parse(marker, rest);
        if let Parsed::Whole(length) = parsed {
            contents.payloads.push(file.slice(at + HEAD..at + HEAD + length));
            at += HEAD + length;
            continue;
        }
        let next = rest.windows(marker.len()).skip(1).position(|window| window == marker);
        contents.damaged |= next.is_some() || parsed == Parsed::Wrong;
        at = next.map_or(file.len(), |skipped| at + 1 + skipped);
    }
    Ok(contents)
}

fn stated_version(file: &[u8]) -> Option<u32> {
    let digits = file.strip_prefix(TITLE.as_bytes())?.split(|&byte| byte == b'\n').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

#[derive(PartialEq)]
enum Parsed {
    Whole(usize),
    Short,
    Wrong,
}

fn parse(marker: Marker, bytes: &[u8]) -> Parsed {
    if bytes.iter().zip(marker).any(|(found, expected)| *found != expected) {
        return Parsed::Wrong;
    }
    let Some((&[.., l0, l1, l2, l3, c0, c1, c2, c3], rest)) = bytes.split_first_chunk::<HEAD>()
    else {
        return Parsed::Short;
    };
    let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
    let checksum = u32::from_le_bytes([c0, c1, c2, c3]);
    match rest.get(..length) {
        None => Parsed::Short,
        // No row is empty, and zeros, which a crash can leave, would pass the checksum.
        Some(payload) if length > 0 && crc32fast::hash(payload) == checksum => {
            Parsed::Whole(length)
        }
        Some(_) => Parsed::Wrong,
    }
}
