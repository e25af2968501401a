//! Writes unpacked layers to a disk image, as an uncompressed EROFS file system.
//!
//! `mkfs.erofs` takes one folder, and would not know the owners that a user who is not root has
//! only noted. The image has the superblock, then all inodes, then their content in whole blocks.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bytes::BufMut;
use rustix::fs::FileType;

use super::attributes::{self, Attributes};
use super::invalid;

const MAGIC: u32 = 0xE0F5_E1E2;
const BLOCK_BITS: u8 = 12;
const BLOCK: u64 = 1 << BLOCK_BITS;
const SUPERBLOCK_AT: u64 = 1024;
/// An inode is known by its place on the disk, in units of this.
const NID_UNIT: u64 = 32;
const INODE_BYTES: u64 = 64;
/// The long form of an inode, with its content in consecutive blocks.
const EXTENDED_AND_FLAT: u16 = 1;
const DIRENT_BYTES: usize = 12;
const XATTR_HEADER: usize = 12;
const XATTR_PREFIXES: [(&str, u8); 3] = [("user.", 1), ("trusted.", 4), ("security.", 6)];

struct Node {
    path: PathBuf,
    kind: FileType,
    attributes: Attributes,
    size: u64,
    links: u32,
    /// A folder's names, `.` and `..` among them, and their nodes.
    entries: Vec<(Vec<u8>, usize)>,
}

/// The image has one folder for each of `layers`, with the same name, in overlayfs's format for root.
pub fn write_disk(layers: &[PathBuf], mut disk: &File) -> io::Result<()> {
    let nodes = scan(layers)?;
    let xattrs = nodes.iter().map(xattrs).collect::<io::Result<Vec<_>>>()?;
    let mut end = BLOCK;
    let mut place = |xattrs: &Vec<u8>| {
        let size = (INODE_BYTES + xattrs.len() as u64).next_multiple_of(INODE_BYTES);
        end += size;
        (end - size) / NID_UNIT
    };
    let nids: Vec<_> = xattrs.iter().map(&mut place).collect();

    for (index, node) in nodes.iter().enumerate() {
        end = end.next_multiple_of(BLOCK);
        let put =
            |content: Vec<u8>| disk.write_all_at(&content, end).map(|()| content.len() as u64);
        let size = match node.kind {
            FileType::Directory => put(listing(node, &nodes, &nids))?,
            FileType::Symlink => put(fs::read_link(&node.path)?.into_os_string().into_vec())?,
            FileType::RegularFile => {
                disk.seek(SeekFrom::Start(end))?;
                io::copy(&mut File::open(&node.path)?.take(node.size), &mut disk)?
            }
            _ => 0,
        };
        // The one device that a layer can hold is a whiteout, whose number is 0.
        let block = if size == 0 { 0 } else { blocks(end)? };
        let inode = inode(node, index, size, block, &xattrs[index])?;
        disk.write_all_at(&inode, nids[index] * NID_UNIT)?;
        end += size;
    }

    let mut superblock = Vec::new();
    superblock.put_u32_le(MAGIC);
    superblock.put_bytes(0, 8);
    superblock.extend([BLOCK_BITS, 0]);
    superblock.put_u16_le(nids[0] as u16);
    superblock.put_u64_le(nodes.len() as u64);
    superblock.put_bytes(0, 12);
    superblock.put_u32_le(blocks(end)?);
    disk.write_all_at(&superblock, SUPERBLOCK_AT)?;
    disk.set_len(end.next_multiple_of(BLOCK))
}

fn blocks(bytes: u64) -> io::Result<u32> {
    bytes.div_ceil(BLOCK).try_into().map_err(|_| invalid("the layers hold over 16 TiB"))
}

/// The root comes first.
fn scan(layers: &[PathBuf]) -> io::Result<Vec<Node>> {
    let dots = |own, parent| vec![(b".".to_vec(), own), (b"..".to_vec(), parent)];
    let mut nodes = vec![Node {
        path: PathBuf::new(),
        kind: FileType::Directory,
        attributes: Attributes::implied(),
        size: 0,
        links: 2,
        entries: dots(0, 0),
    }];
    let mut linked = HashMap::new();
    let mut waiting: Vec<_> = layers.iter().map(|layer| (0, layer.clone())).collect();
    while let Some((parent, path)) = waiting.pop() {
        let metadata = path.symlink_metadata()?;
        let name = path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
        let new = nodes.len();
        let index = match metadata.nlink() > 1 && !metadata.is_dir() {
            true => *linked.entry(metadata.ino()).or_insert(new),
            false => new,
        };
        nodes[parent].entries.push((name, index));
        if index != new {
            nodes[index].links += 1;
            continue;
        }
        let mut node = Node {
            kind: FileType::from_raw_mode(metadata.mode()),
            attributes: Attributes::of_file(&path, &metadata)?,
            size: metadata.len(),
            links: 1,
            entries: Vec::new(),
            path,
        };
        if metadata.is_dir() {
            (node.links, node.entries) = (2, dots(index, parent));
            nodes[parent].links += 1;
            if attributes::is_opaque(&node.path) {
                node.attributes.xattrs.push(("trusted.overlay.opaque".into(), b"y".into()));
            }
            for entry in fs::read_dir(&node.path)? {
                waiting.push((index, entry?.path()));
            }
        }
        nodes.push(node);
    }
    nodes.iter_mut().for_each(|node| node.entries.sort());
    Ok(nodes)
}

fn xattrs(node: &Node) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    for (name, value) in &node.attributes.xattrs {
        let split = |(prefix, number)| Some((name.strip_prefix(prefix)?, number));
        let Some((name, prefix)) = XATTR_PREFIXES.into_iter().find_map(split) else { continue };
        out.resize(out.len().max(XATTR_HEADER), 0);
        out.extend([name.len() as u8, prefix]);
        out.put_u16_le(value.len().try_into().map_err(|_| too_many_xattrs(node))?);
        out.extend(name.bytes().chain(value.iter().copied()));
        out.resize(out.len().next_multiple_of(4), 0);
    }
    Ok(out)
}

fn too_many_xattrs(node: &Node) -> io::Error {
    invalid(format!("the extended attributes of {} are too large", node.path.display()))
}

fn inode(node: &Node, index: usize, size: u64, block: u32, xattrs: &[u8]) -> io::Result<Vec<u8>> {
    let Attributes { uid, gid, mode, mtime, .. } = node.attributes;
    let xattr_words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |rest| rest / 4 + 1);
    let mut out = Vec::new();
    out.put_u16_le(EXTENDED_AND_FLAT);
    out.put_u16_le(xattr_words.try_into().map_err(|_| too_many_xattrs(node))?);
    out.put_u32_le(node.kind.as_raw_mode() | mode);
    out.put_u64_le(size);
    [block, index as u32, uid, gid].into_iter().for_each(|number| out.put_u32_le(number));
    out.put_i64_le(mtime.tv_sec);
    out.put_u32_le(mtime.tv_nsec as u32);
    out.put_u32_le(node.links);
    out.resize(INODE_BYTES as usize, 0);
    out.extend(xattrs);
    Ok(out)
}

/// Each block has a table of entries, and then their names.
fn listing(folder: &Node, nodes: &[Node], nids: &[u64]) -> Vec<u8> {
    let (mut out, mut rest) = (Vec::new(), &folder.entries[..]);
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += DIRENT_BYTES + name.len();
            used <= BLOCK as usize
        });
        let entries;
        (entries, rest) = rest.split_at(fitting.count());
        out.resize(out.len().next_multiple_of(BLOCK as usize), 0);
        let mut name_at = entries.len() * DIRENT_BYTES;
        for (name, index) in entries {
            out.put_u64_le(nids[*index]);
            out.put_u16_le(name_at as u16);
            out.put_u16_le(match nodes[*index].kind {
                FileType::RegularFile => 1,
                FileType::Directory => 2,
                FileType::CharacterDevice => 3,
                FileType::Fifo => 5,
                FileType::Symlink => 7,
                _ => 0,
            });
            name_at += name.len();
        }
        entries.iter().for_each(|(name, _)| out.extend(name));
    }
    out
}
