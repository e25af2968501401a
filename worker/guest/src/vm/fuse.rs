//! Shows host folders as a read-only FUSE file system, by asking the worker about paths.
//!
//! All state is on this side. So it is saved and cloned with the machine, and the worker, which
//! cannot trust a machine, has no more to understand than four questions.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read, Write};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use bytes::{Buf, BufMut, Bytes};
use nix::errno::Errno;
use nix::mount::MsFlags;
use rollfarm_proto::vm::question::Kind;
use rollfarm_proto::vm::{Answer, Attributes, Question, Range, ReadLink, Stat};

use super::message::{self, MAX_MESSAGE, MAX_READ};
use crate::jail::mounts::{self, INERT};

/// The kernel's numbers, from `linux/fuse.h`.
mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const READLINK: u32 = 5;
    pub const READ: u32 = 15;
    pub const STATFS: u32 = 17;
    pub const INIT: u32 = 26;
    pub const READDIR: u32 = 28;
    pub const INTERRUPT: u32 = 36;
    pub const IOCTL: u32 = 39;
    pub const BATCH_FORGET: u32 = 42;
}
const VERSION: (u32, u32) = (7, 31);
const AUTO_INVAL_DATA: u32 = 1 << 12;
const CACHE_SYMLINKS: u32 = 1 << 23;
const ROOT: u64 = 1;
const REQUEST_HEADER: usize = 40;
const REPLY_HEADER: usize = 16;
const DIRENT_HEADER: usize = 24;
const BLOCK: u32 = 4096;
/// The kernel refuses to read a request into less than 8 KiB.
const MAX_REQUEST: usize = 16 << 10;
/// How long the kernel may go on what it was told, and so how late a change on the host can show.
const VALID_SECONDS: u64 = 60;

pub fn mount(target: &str) -> Result<File> {
    let device = OpenOptions::new().read(true).write(true).open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    );
    mounts::fresh("fuse", target, INERT | MsFlags::MS_RDONLY, &options)?;
    Ok(device)
}

pub fn serve(mut device: File, port: File) -> Result<()> {
    let mut share = Share {
        port: BufReader::with_capacity(MAX_MESSAGE, port),
        nodes: HashMap::new(),
        ids: HashMap::new(),
        last_id: ROOT,
    };
    let mut buffer = vec![0; MAX_REQUEST];
    loop {
        let length = match device.read(&mut buffer) {
            // The request was withdrawn.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => continue,
            length => length.context("reading /dev/fuse")?,
        };
        let (mut header, body) = buffer[..length].split_at(REQUEST_HEADER);
        header.advance(4);
        let (op, unique, node) = (header.get_u32_ne(), header.get_u64_ne(), header.get_u64_ne());
        let (errno, reply) = match share.answer(op, node, body) {
            Ok(None) => continue,
            Ok(Some(reply)) => (0, reply),
            Err(error) => (error.downcast::<Errno>()? as i32, Vec::new()),
        };
        let mut whole = Vec::with_capacity(REPLY_HEADER + reply.len());
        whole.put_u32_ne((REPLY_HEADER + reply.len()) as u32);
        whole.put_i32_ne(-errno);
        whole.put_u64_ne(unique);
        whole.extend(reply);
        // This fails if whoever asked has been killed.
        let _ = device.write(&whole);
    }
}

struct Share {
    port: BufReader<File>,
    /// The paths that the kernel knows, and how often it has been told of each.
    nodes: HashMap<u64, (Bytes, u64)>,
    ids: HashMap<Bytes, u64>,
    last_id: u64,
}

impl Share {
    /// `None` for a request that takes no reply. An `Errno` is for the caller; other errors are fatal.
    fn answer(&mut self, op: u32, node: u64, mut body: &[u8]) -> Result<Option<Vec<u8>>> {
        let path = self.nodes.get(&node).map(|(path, _)| path.clone()).unwrap_or_default();
        let range = |mut body: &[u8]| {
            body.advance(8);
            Range { start: body.get_u64_ne(), bytes: body.get_u32_ne() }
        };
        let mut out = Vec::new();
        match op {
            op::INIT => {
                put_u32s(&mut out, [VERSION.0, VERSION.1, MAX_READ as u32]);
                put_u32s(&mut out, [AUTO_INVAL_DATA | CACHE_SYMLINKS, 0, BLOCK]);
            }
            op::LOOKUP => {
                let name = body.strip_suffix(b"\0").unwrap_or(body);
                let parts: &[&[u8]] = if node == ROOT { &[name] } else { &[&path, name] };
                let path = Bytes::from(parts.join(&b'/'));
                let (id, attributes) = match self.stat(path.clone()) {
                    Ok(attributes) => (self.remember(path), attributes),
                    // Node 0 says so too, and the kernel keeps that in mind.
                    Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => {
                        Default::default()
                    }
                    Err(error) => return Err(error),
                };
                put_u64s(&mut out, [id, 0, VALID_SECONDS, VALID_SECONDS, 0]);
                put_attributes(&mut out, attributes);
            }
            op::GETATTR => {
                put_u64s(&mut out, [VALID_SECONDS, 0]);
                let root = Attributes { mode: libc::S_IFDIR | 0o755, ..Attributes::default() };
                put_attributes(&mut out, if node == ROOT { root } else { self.stat(path)? });
            }
            op::READLINK => out = self.ask(path, Kind::ReadLink(ReadLink {}))?.data.into(),
            op::READ => out = self.ask(path, Kind::Read(range(body)))?.data.into(),
            op::READDIR => {
                let range = range(body);
                for entry in self.ask(path, Kind::List(range))?.entries {
                    let end = (out.len() + DIRENT_HEADER + entry.name.len()).next_multiple_of(8);
                    if end > range.bytes as usize {
                        break;
                    }
                    put_u64s(&mut out, [entry.inode, entry.next]);
                    put_u32s(&mut out, [entry.name.len() as u32, entry.mode >> 12]);
                    out.extend(entry.name);
                    out.resize(end, 0);
                }
            }
            op::STATFS => {
                put_u64s(&mut out, [0; 5]);
                put_u32s(&mut out, [BLOCK, libc::NAME_MAX as u32, BLOCK, 0, 0, 0, 0, 0, 0, 0]);
            }
            op::FORGET => {
                self.forget(node, body.get_u64_ne());
                return Ok(None);
            }
            op::BATCH_FORGET => {
                for mut pair in body[8..].chunks_exact(16) {
                    self.forget(pair.get_u64_ne(), pair.get_u64_ne());
                }
                return Ok(None);
            }
            op::INTERRUPT => return Ok(None),
            op::IOCTL => return Err(Errno::ENOTTY.into()),
            // Upon this the kernel stops asking to open and close files, and for extended attributes.
            _ => return Err(Errno::ENOSYS.into()),
        }
        Ok(Some(out))
    }

    fn ask(&mut self, path: Bytes, kind: Kind) -> Result<Answer> {
        message::send(self.port.get_mut(), &Question { path, kind: Some(kind) })?;
        match message::receive(&mut self.port)? {
            answer @ Answer { errno: 0, .. } => Ok(answer),
            Answer { errno, .. } => Err(Errno::from_raw(errno).into()),
        }
    }

    fn stat(&mut self, path: Bytes) -> Result<Attributes> {
        Ok(self.ask(path, Kind::Stat(Stat {}))?.attributes.unwrap_or_default())
    }

    fn remember(&mut self, path: Bytes) -> u64 {
        let id = *self.ids.entry(path.clone()).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        self.nodes.entry(id).or_insert((path, 0)).1 += 1;
        id
    }

    fn forget(&mut self, id: u64, times: u64) {
        let Some((path, told)) = self.nodes.get_mut(&id) else { return };
        *told = told.saturating_sub(times);
        if *told == 0 {
            self.ids.remove(path);
            self.nodes.remove(&id);
        }
    }
}

fn put_u32s<const N: usize>(out: &mut Vec<u8>, numbers: [u32; N]) {
    numbers.into_iter().for_each(|number| out.put_u32_ne(number));
}

fn put_u64s<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    numbers.into_iter().for_each(|number| out.put_u64_ne(number));
}

fn put_attributes(out: &mut Vec<u8>, file: Attributes) {
    let (seconds, nanoseconds) = (file.modified_seconds as u64, file.modified_nanoseconds);
    put_u64s(out, [file.inode, file.size, file.size.div_ceil(512), seconds, seconds, seconds]);
    put_u32s(out, [nanoseconds; 3]);
    put_u32s(out, [file.mode, file.links, file.uid, file.gid, 0, BLOCK, 0]);
}
