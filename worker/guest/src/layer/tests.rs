//! These tests run as root, which alone can keep owners. Some give that up on a thread of their own.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, Uid, lgetxattr, mkdirat};
use tar::EntryType::{self, Block, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink};
use tempfile::TempDir;

use super::attributes::is_opaque;
use super::cursor::open_folder;
use super::*;

/// `cap_net_raw=ep`.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Writes names as they are given, which the tar crate would refuse to.
#[derive(Default)]
struct Tar(Vec<u8>);

impl Tar {
    fn owned(mut self, kind: EntryType, path: &str, data: &str, owner: u64, mode: u32) -> Self {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let content = if matches!(kind, Link | Symlink) {
            header.set_link_name_literal(data).unwrap();
            ""
        } else {
            data
        };
        header.set_entry_type(kind);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mode(mode);
        header.set_mtime(1000);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.extend(header.as_bytes().iter().chain(content.as_bytes()));
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    fn add(self, kind: EntryType, path: &str, data: &str) -> Self {
        self.owned(kind, path, data, 0, 0o755)
    }

    fn file(self, path: &str) -> Self {
        self.add(Regular, path, path)
    }

    fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_pax_extensions(records.iter().copied()).unwrap();
        self.0.extend(archive.get_ref());
        self
    }

    fn unpacked(&self) -> TempDir {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        unpack(&*self.0, folder.path()).unwrap();
        folder
    }
}

fn owner_and_mode(path: impl AsRef<Path>) -> (u32, u32) {
    let file = path.as_ref().symlink_metadata().unwrap();
    (file.uid(), file.mode() & 0o7777)
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 64];
    lgetxattr(path, name, &mut value[..]).ok().map(|length| value[..length].to_vec())
}

fn paths(layers: &[TempDir]) -> Vec<PathBuf> {
    layers.iter().map(|layer| layer.path().into()).collect()
}

fn packed(layers: &[TempDir]) -> Tar {
    let mut archive = Tar::default();
    pack(&paths(layers), &mut archive.0).unwrap();
    archive
}

fn listing(archive: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(archive);
    archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string()).collect()
}

fn as_user<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let user = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(54321)).unwrap();
            work()
        });
        user.join().unwrap()
    })
}

fn with_every_attribute() -> Tar {
    Tar::default()
        .owned(Directory, "home/", "", 7, 0o500)
        .pax(&[
            ("mtime", b"1000.25"),
            ("SCHILY.xattr.security.capability", CAPABILITY),
            ("SCHILY.xattr.user.note", b"kept"),
            ("SCHILY.xattr.user.long", &[b'x'; 1000]),
        ])
        .owned(Regular, "home/ping", "program", 8, 0o4555)
        .owned(Regular, "home/shadow", "secret", 0, 0)
        .add(Symlink, "link", "home//./ping")
        .add(Link, "home/again", "home/ping")
        .add(Fifo, "pipe", "")
}

#[test]
fn owners_modes_times_links_and_capabilities_are_kept() {
    let layer = with_every_attribute().unpacked();
    let path = |name| layer.path().join(name);
    let (home, ping) = (path("home").metadata().unwrap(), path("home/ping").metadata().unwrap());
    assert_eq!((owner_and_mode(path("home")), home.mtime()), ((7, 0o500), 1000));
    assert_eq!(owner_and_mode(path("home/ping")), (8, 0o4555));
    assert_eq!((ping.mtime(), ping.mtime_nsec()), (1000, 250_000_000));
    assert_eq!(ping.ino(), path("home/again").metadata().unwrap().ino());
    assert_eq!(xattr(&path("home/ping"), "security.capability").unwrap(), CAPABILITY);
    assert_eq!(xattr(&path("home/ping"), "user.note").unwrap(), b"kept");
    assert_eq!(fs::read_link(path("link")).unwrap().as_os_str(), "home//./ping");
    assert!(path("pipe").metadata().unwrap().file_type().is_fifo());
}

#[test]
fn a_user_packs_the_same_layer_as_root_does() {
    let archive = with_every_attribute().file("home/.wh..wh..opq").file(".wh.gone");
    let by_root = packed(&[archive.unpacked()]);
    let by_user = as_user(|| {
        let layer = archive.unpacked();
        assert_eq!(owner_and_mode(layer.path().join("home/ping")), (54321, 0o4555));
        assert_eq!(xattr(&layer.path().join("home"), "user.overlay.opaque").unwrap(), b"y");
        let layers = [layer];
        let packed = packed(&layers);
        remove(layers[0].path()).unwrap();
        packed
    });
    let text = |tar: &Tar| tar.0.escape_ascii().to_string().replace("\\x00", "");
    assert!(text(&by_root).contains(&"x".repeat(1000)));
    assert_eq!(text(&by_user), text(&by_root));
    assert_eq!(text(&packed(&[by_root.unpacked()])), text(&by_root));
}

#[test]
fn nothing_outside_the_layer_is_touched() {
    let top = tempfile::tempdir().unwrap();
    let (outside, victim) = (top.path().join("outside"), top.path().join("outside/victim"));
    fs::create_dir(&outside).unwrap();
    fs::write(&victim, "safe").unwrap();
    let state = || {
        [&outside, &victim].map(|it| it.metadata().map(|m| (m.ctime_nsec(), m.nlink())).unwrap())
    };
    let before = state();
    let victim_path = victim.to_str().unwrap();
    let out = || Tar::default().add(Symlink, "out", "../outside");
    let to_victim = || Tar::default().add(Symlink, "v", victim_path);
    let refused = [
        Tar::default().file("../outside/victim"),
        Tar::default().file("a/../../outside/new"),
        Tar::default().file(".wh..."),
        Tar::default().add(Link, "v", "../outside/victim"),
        Tar::default().add(Link, "v", victim_path),
        out().file("out/victim"),
        out().file("out/.wh.victim"),
        out().file("out/.wh..wh..opq"),
        out().add(Link, "v", "out/victim"),
        Tar::default().file("out/x").add(Symlink, "out", "../outside").file("out/victim"),
    ];
    let contained = [
        Tar::default().file(victim_path),
        to_victim().file("v"),
        to_victim().add(Link, "w", "v").file("w"),
        to_victim().owned(Fifo, "v", "", 7, 0o777),
        out().owned(Directory, "out/", "", 7, 0o777).file("out/victim"),
    ];
    for (index, archive) in refused.iter().chain(&contained).enumerate() {
        let layer = top.path().join("layer");
        let error = unpack(&*archive.0, &layer).err().map(|error| error.kind());
        assert_eq!(error, (index < refused.len()).then_some(ErrorKind::InvalidData), "{index}");
        remove(&layer).unwrap();
        assert_eq!(state(), before, "{index}");
    }
    assert_eq!(fs::read_to_string(&victim).unwrap(), "safe");
}

#[test]
fn devices_and_overlay_attributes_are_left_out() {
    let names =
        ["trusted.overlay.redirect", "user.overlay.redirect", "user.overlay.rollfarm.owner"];
    let keys = names.map(|name| format!("SCHILY.xattr.{name}"));
    let layer = Tar::default()
        .pax(&keys.each_ref().map(|key| (&**key, &b"/etc"[..])))
        .add(Directory, "dev/", "")
        .add(Block, "dev/disk", "")
        .add(Char, "dev/mem", "")
        .unpacked();
    let dev = layer.path().join("dev");
    assert_eq!(fs::read_dir(&dev).unwrap().count(), 0);
    assert_eq!(names.map(|name| xattr(&dev, name)), [None, None, None]);
}

#[test]
fn whiteouts_hide_only_what_is_below() {
    let layer = Tar::default()
        .file(".wh.gone")
        .file("emptied/.wh..wh..opq")
        .file(".wh.before")
        .file("before/new")
        .file("after/new")
        .file(".wh.after")
        .file("plain/new")
        .unpacked();
    let gone = layer.path().join("gone").metadata().unwrap();
    assert!(gone.file_type().is_char_device() && gone.rdev() == 0);
    let opaque =
        ["emptied", "before", "after", "plain"].map(|it| is_opaque(&layer.path().join(it)));
    assert_eq!(opaque, [true, true, true, false]);
    assert!(layer.path().join("after/new").exists());
}

#[test]
fn bombs_stop_at_the_limit() {
    let error = |archive: &mut dyn Read| {
        let folder = tempfile::tempdir().unwrap();
        unpack_within(archive, folder.path(), 1 << 20).unwrap_err().kind()
    };
    let endless = |kind| {
        let start = Tar::default().add(kind, "big", "").0;
        let mut header = tar::Header::from_byte_slice(&start).clone();
        header.set_size(1 << 40);
        header.set_cksum();
        std::io::Cursor::new(*header.as_bytes()).chain(std::io::repeat(b'x'))
    };
    assert_eq!(error(&mut endless(Regular)), ErrorKind::FileTooLarge);
    assert_eq!(error(&mut endless(GNULongName)), ErrorKind::InvalidData);
    for kind in [Regular, Directory] {
        let many = (0..300).fold(Tar::default(), |tar, n| tar.add(kind, &n.to_string(), ""));
        assert_eq!(error(&mut &*many.0), ErrorKind::FileTooLarge);
    }
    let deep = Tar::default().pax(&[("path", "a/".repeat(300).as_bytes())]).file("x");
    assert_eq!(error(&mut &*deep.0), ErrorKind::InvalidData);
}

#[test]
fn an_archive_that_is_cut_short_is_refused() {
    let archive = Tar::default().add(Regular, "file", &"x".repeat(2000)).0;
    for length in [100, 600, 2511] {
        let folder = tempfile::tempdir().unwrap();
        let error = unpack(&archive[..length], folder.path()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData, "{length}");
    }
}

#[test]
fn a_merged_layer_has_the_effect_of_its_parts() {
    let layers = [
        Tar::default()
            .file("a/.wh.old")
            .file("b/.wh..wh..opq")
            .file("b/new")
            .file("c/new")
            .file("d"),
        Tar::default().file("a/old").file("a/kept").file("b/old").file(".wh.c").file("d/old"),
        Tar::default().add(Directory, "a/", "").file("c/old").file(".wh.e"),
    ];
    let merged = packed(&layers.each_ref().map(Tar::unpacked));
    let expected = "a a/kept a/.wh.old b/.wh..wh..opq b/new c/.wh..wh..opq c/new d .wh.e";
    assert_eq!(listing(&merged.0).join(" "), expected);
}

#[test]
fn a_folder_that_is_only_implied_keeps_the_mode_and_owner_from_below() {
    let bottom = Tar::default()
        .owned(Directory, "var/", "", 5, 0o755)
        .owned(Directory, "var/tmp/", "", 0, 0o1777)
        .owned(Directory, "listed/", "", 0, 0o700)
        .add(Directory, "plain/", "");
    let top = Tar::default().file("plain/x").add(Directory, "listed/", "");
    assert!(mend(&paths(&[top.unpacked(), bottom.unpacked()])).unwrap().is_none());

    let top = top.owned(Directory, "var/", "", 6, 0o750).file("var/tmp/x");
    let mended = Tar(mend(&paths(&[top.unpacked(), bottom.unpacked()])).unwrap().unwrap());
    assert_eq!(listing(&mended.0), ["var", "var/tmp"]);
    let mended = mended.unpacked();
    assert_eq!(owner_and_mode(mended.path().join("var")), (6, 0o750));
    assert_eq!(owner_and_mode(mended.path().join("var/tmp")), (0, 0o1777));
}

#[test]
fn a_tree_of_any_depth_and_mode_is_removed_without_following_links() {
    as_user(|| {
        let top = tempfile::tempdir().unwrap();
        let (tree, kept) = (top.path().join("tree"), top.path().join("kept/file"));
        fs::create_dir_all(tree.join("shut/inner")).unwrap();
        fs::create_dir_all(&kept).unwrap();
        symlink("../kept", tree.join("link")).unwrap();
        fs::set_permissions(tree.join("shut"), PermissionsExt::from_mode(0o0)).unwrap();
        let mut here = fs::File::open(&tree).unwrap().into();
        for _ in 0..5000 {
            mkdirat(&here, "deeper", Mode::RWXU).unwrap();
            here = open_folder(std::os::fd::OwnedFd::as_fd(&here), b"deeper").unwrap();
        }
        remove(&tree).unwrap();
        remove(&tree).unwrap();
        assert!(!tree.exists() && kept.exists());
    });
}
