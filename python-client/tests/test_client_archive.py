"""Unpacking a download writes nothing outside its folder, whatever the archive holds."""

import io
import os
import stat
import subprocess
import tarfile
from contextlib import suppress
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

import rollfarm
from rollfarm._archive import unpack


def archive(*entries):
    """Each entry is a name, a type, and then a link's target or a mode."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, *rest in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = kind, 0o777
            if rest:
                setattr(entry, "linkname" if kind in (SYMTYPE, LNKTYPE) else "mode", rest[0])
            entry.size = 3 if kind == REGTYPE else 0
            tar.addfile(entry, io.BytesIO(b"new"))
    data.seek(0)
    return data


def fingerprint(folder):
    return {
        path: (seen.st_mode, seen.st_nlink, seen.st_size, seen.st_mtime_ns)
        for path in [folder, *folder.rglob("*")]
        for seen in [path.lstat()]
    }


ESCAPES = {
    "dots": [("../outside/file", REGTYPE)],
    "absolute": [("{outside}/file", REGTYPE)],
    "through a link": [("a", SYMTYPE, "../outside"), ("a/file", REGTYPE)],
    "through two links": [("a", SYMTYPE, "."), ("b", SYMTYPE, "a/../outside"), ("b/x", DIRTYPE)],
    "onto a link": [("a", SYMTYPE, "{outside}/file"), ("a", REGTYPE)],
    "a folder onto a link": [("a", SYMTYPE, "{outside}"), ("a", DIRTYPE), ("a/file", REGTYPE)],
    "a link onto a folder": [("a", DIRTYPE), ("a", SYMTYPE, "{outside}")],
    "hard link": [("a", LNKTYPE, "../outside/file"), ("a", REGTYPE)],
    "hard link through a link": [("a", SYMTYPE, "{outside}"), ("b", LNKTYPE, "a/file")],
    "hard link to a link": [("a", SYMTYPE, "{outside}/file"), ("b", LNKTYPE, "a"), ("b", REGTYPE)],
    "through an earlier link": [("earlier/file", REGTYPE)],
    "the folder itself": [(".", SYMTYPE, "{outside}"), ("file", REGTYPE)],
}


@pytest.mark.parametrize("entries", ESCAPES.values(), ids=ESCAPES)
def test_nothing_outside_the_folder_changes(tmp_path, entries):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir(0o700)
    (outside / "file").write_text("original")
    target.mkdir()
    (target / "earlier").symlink_to(outside)
    before = fingerprint(outside)
    entries = [
        [part.format(outside=outside) if isinstance(part, str) else part for part in entry]
        for entry in entries
    ]
    with suppress(rollfarm.Error):
        unpack(archive(*entries), target)
    assert fingerprint(outside) == before
    assert sorted(os.listdir(tmp_path)) == ["outside", "target"]


def test_modes_and_links_are_kept_but_not_set_id_bits_or_devices(tmp_path):
    entries = [
        ("./closed", DIRTYPE, 0o500),
        ("./closed/program", REGTYPE, 0o6755),
        ("same", LNKTYPE, "./closed/program"),
        ("python", SYMTYPE, "/usr/bin/python3"),
        ("device", CHRTYPE),
        ("pipe", FIFOTYPE),
    ]
    for _ in range(2):
        unpack(archive(*entries), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["closed", "python", "same"]
    assert stat.S_IMODE((tmp_path / "closed").stat().st_mode) == 0o500
    assert stat.S_IMODE((tmp_path / "same").stat().st_mode) == 0o755
    assert (tmp_path / "same").samefile(tmp_path / "closed/program")
    assert os.readlink(tmp_path / "python") == "/usr/bin/python3"


def test_a_sparse_file_takes_no_more_room_than_its_data(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(200 << 20)
        file.write(b"end")
    packed = subprocess.check_output(["tar", "-cS", "sparse"], cwd=tmp_path)
    unpack(io.BytesIO(packed), tmp_path / "copy")
    with open(tmp_path / "copy/sparse", "rb") as file:
        file.seek((200 << 20) - 1)
        assert file.read() == b"\0end"
        assert os.fstat(file.fileno()).st_blocks * 512 < 1 << 20


def test_an_archive_cut_short_is_an_error(tmp_path):
    whole = archive(("file", REGTYPE)).getvalue()
    with pytest.raises(rollfarm.Error, match="archive is bad"):
        unpack(io.BytesIO(whole[:513]), tmp_path)
