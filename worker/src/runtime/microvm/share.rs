//! Answers a machine's questions about the host folders that it may read: an image's grafts and the
//! operator's mounts. It trusts nothing in a question, keeps no state, and writes nothing.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use rollfarm_guest::vm::{MAX_READ, encode};
use rollfarm_proto::vm::question::Kind;
use rollfarm_proto::vm::{Answer, Attributes, Entry, Question, Range};
use rustix::fs::{self, FileType, Mode, OFlags, RawDir, ResolveFlags};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const MAX_QUESTION: u32 = 8 << 10;
const LISTING_BYTES: usize = 4096;
const PLACE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// As on other runtimes, what is mounted inside a folder is not shared with it.
const INSIDE: ResolveFlags =
    ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);

/// Serves one question at a time, until the stream ends or holds something that is no question.
pub async fn serve(stream: UnixStream, folders: Vec<PathBuf>) {
    let (mut stream, folders) = (BufReader::new(stream), Arc::<[_]>::from(folders));
    let mut serve_one = async || {
        let length = stream.read_u32_le().await.ok().filter(|length| *length <= MAX_QUESTION)?;
        let mut question = vec![0; length as usize];
        stream.read_exact(&mut question).await.ok()?;
        let (question, folders) = (Question::decode(Bytes::from(question)).ok()?, folders.clone());
        let answering = tokio::task::spawn_blocking(move || {
            encode(&answer(&folders, &question).unwrap_or_else(|error| Answer {
                errno: error.raw_os_error().unwrap_or(libc::EIO),
                ..Answer::default()
            }))
        });
        stream.write_all(&answering.await.ok()?).await.ok()
    };
    while serve_one().await.is_some() {}
}

fn answer(folders: &[PathBuf], question: &Question) -> io::Result<Answer> {
    let place = find(folders, &question.path)?;
    let stat = fs::fstat(&place)?;
    let mut answer = Answer::default();
    match (question.kind, FileType::from_raw_mode(stat.st_mode)) {
        (Some(Kind::Stat(_)), _) => {
            answer.attributes = Some(Attributes {
                inode: stat.st_ino,
                size: stat.st_size as u64,
                mode: stat.st_mode,
                links: stat.st_nlink as u32,
                uid: owner(stat.st_uid, rustix::process::geteuid().as_raw()),
                gid: owner(stat.st_gid, rustix::process::getegid().as_raw()),
                modified_seconds: stat.st_mtime,
                modified_nanoseconds: stat.st_mtime_nsec as u32,
            });
        }
        (Some(Kind::ReadLink(_)), FileType::Symlink) => {
            answer.data = fs::readlinkat(&place, "", Vec::new())?.into_bytes().into();
        }
        (Some(Kind::Read(Range { start, bytes })), FileType::RegularFile) => {
            let mut data = Vec::with_capacity(MAX_READ.min(bytes as usize));
            open(&place, start)?.take(data.capacity() as u64).read_to_end(&mut data)?;
            answer.data = data.into();
        }
        (Some(Kind::List(Range { start, .. })), FileType::Directory) => {
            answer.entries = list(open(&place, start)?)?;
        }
        _ => return Err(Errno::INVAL.into()),
    }
    Ok(answer)
}

/// What the worker's user owns is root's in a sandbox.
fn owner(id: u32, own: u32) -> u32 {
    if id == own { 0 } else { id }
}

/// Finds a file without opening it, since opening a device or a pipe does something.
fn find(folders: &[PathBuf], path: &[u8]) -> io::Result<OwnedFd> {
    let mut parts = path.splitn(2, |byte| *byte == b'/');
    let number = parts.next().and_then(|number| str::from_utf8(number).ok()?.parse().ok());
    let folder = number.and_then(|number: usize| folders.get(number)).ok_or(Errno::NOENT)?;
    let folder = fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    match fs::openat2(folder, parts.next().unwrap_or(b"."), PLACE, Mode::empty(), INSIDE) {
        Err(Errno::XDEV) => Err(Errno::NOENT.into()),
        found => Ok(found?),
    }
}

fn open(place: &OwnedFd, start: u64) -> io::Result<File> {
    let mut file = File::open(format!("/proc/self/fd/{}", place.as_raw_fd()))?;
    file.seek(SeekFrom::Start(start))?;
    Ok(file)
}

fn list(folder: File) -> io::Result<Vec<Entry>> {
    let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
    let (mut listing, mut entries) = (RawDir::new(folder, &mut buffer), Vec::new());
    while let Some(entry) = listing.next().transpose()? {
        let kind = Some(entry.file_type()).filter(|kind| *kind != FileType::Unknown);
        entries.push(Entry {
            name: Bytes::copy_from_slice(entry.file_name().to_bytes()),
            inode: entry.ino(),
            mode: kind.map_or(0, FileType::as_raw_mode),
            next: entry.next_entry_cookie(),
        });
        if listing.is_buffer_empty() {
            break;
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const ALL: Range = Range { start: 0, bytes: u32::MAX };

    fn ask(folder: PathBuf, path: &str, kind: Kind) -> io::Result<Answer> {
        answer(&[folder], &Question { path: path.to_owned().into(), kind: Some(kind) })
    }

    #[test]
    fn no_path_leads_out_of_a_shared_folder() {
        let host = tempfile::tempdir().unwrap();
        let (shared, secret) = (host.path().join("shared"), host.path().join("secret"));
        std::fs::create_dir_all(shared.join("sub")).unwrap();
        std::fs::write(shared.join("sub/open"), "open").unwrap();
        std::fs::write(&secret, "secret").unwrap();
        symlink(&secret, shared.join("file")).unwrap();
        symlink(host.path(), shared.join("folder")).unwrap();

        let read = |path: &str| ask(shared.clone(), path, Kind::Read(ALL)).map(|a| a.data);
        assert_eq!(read("0/sub/open").unwrap(), "open");
        let absolute = format!("0/{}", secret.display());
        let ways = ["0/../secret", "0/sub/../../secret", "0/file", "0/folder/secret", &absolute];
        for path in ways.into_iter().chain(["1/sub/open", "-1", "", "/", "0/sub/open\0"]) {
            assert!(read(path).is_err(), "{path}");
        }
        assert!(ask(shared, "0/folder/", Kind::List(ALL)).is_err());
    }

    #[test]
    fn a_pipe_is_never_opened_and_a_read_is_bounded() {
        let shared = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&shared.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::create(shared.path().join("large")).unwrap().set_len(1 << 30).unwrap();
        assert!(ask(shared.path().into(), "0/pipe", Kind::Read(ALL)).is_err());
        let read = ask(shared.path().into(), "0/large", Kind::Read(ALL)).unwrap();
        assert_eq!(read.data.len(), MAX_READ);
    }
}
