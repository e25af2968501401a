"""Folders to tar archives and back.

An archive comes from a sandbox, and so is hostile. `tarfile`'s filters are missing from some
supported Pythons and have had holes in others, so each entry is made here, through the descriptor
of a folder that was reached without following any link.
"""

import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from rollfarm._errors import Error, file_error
from rollfarm._text import Path

_COPY_BYTES = 1 << 20
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
# A set-id program from a sandbox must not become one of the caller's.
_PERMISSIONS = 0o777


def pack(folder: Path, archive: IO[bytes]) -> None:
    """Leaves out devices, pipes and sockets."""

    def ownerless(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.isdev():
            return None
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        return entry

    try:
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for name in sorted(os.listdir(folder)):
                tar.add(os.path.join(folder, name), name, filter=ownerless)
    except OSError as error:
        reason = f"cannot upload a folder: {error.strerror or error}"
        raise file_error(error.errno, reason, error.filename or os.fspath(folder)) from None


def unpack(archive: IO[bytes], folder: Path) -> None:
    """Keeps links as they are, wherever they point. Leaves out devices and pipes."""
    name = ""
    try:
        os.makedirs(folder, exist_ok=True)
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            folders = {}
            for entry in tar:
                name = entry.name
                if parts := _parts(name):
                    with _walk(folder, parts[:-1]) as parent:
                        _make(tar, entry, folder, parent, parts[-1])
                    if entry.isdir():
                        folders[parts] = entry
            # Last and deepest first, since a mode may shut us out.
            for parts, entry in sorted(folders.items(), reverse=True):
                with _walk(folder, parts) as made:
                    _stamp(made, entry)
    except OSError as error:
        reason = f"cannot download: {error.strerror or error}"
        raise file_error(error.errno, reason, os.path.join(folder, name)) from None
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise Error(f"cannot download into {folder}: the archive is bad: {error}") from None


def _parts(name: str) -> tuple[str, ...]:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts:
        raise ValueError(f"{name!r} is outside the folder")
    return parts


@contextmanager
def _walk(folder: Path, parts: Sequence[str]) -> Iterator[int]:
    here = os.open(folder, _FOLDER)
    try:
        for part in parts:
            with suppress(FileExistsError):
                os.mkdir(part, dir_fd=here)
            above, here = here, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=here)
            os.close(above)
        yield here
    finally:
        os.close(here)


def _make(
    tar: tarfile.TarFile, entry: tarfile.TarInfo, folder: Path, parent: int, name: str
) -> None:
    with suppress(FileNotFoundError):
        if entry.isdir() and stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            os.chmod(name, 0o700, dir_fd=parent)
            return
        # Writing into what is there could go through a link, symbolic or hard.
        os.unlink(name, dir_fd=parent)
    if entry.isdir():
        os.mkdir(name, 0o700, dir_fd=parent)
    elif entry.issym():
        os.symlink(entry.linkname, name, dir_fd=parent)
    elif entry.islnk():
        *above, original = _parts(entry.linkname)
        with _walk(folder, above) as source:
            os.link(original, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
    elif entry.isreg():
        made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(made, "wb") as file:
            _copy(tar, entry, file)
            file.flush()
            _stamp(made, entry)


def _copy(tar: tarfile.TarFile, entry: tarfile.TarInfo, file: IO[bytes]) -> None:
    """Holes stay holes, or a few bytes of archive could fill the disk."""
    content = tar.extractfile(entry)
    assert content is not None
    extents: list[tuple[int, int]] | None = entry.sparse  # type: ignore[assignment]
    for offset, length in [(0, entry.size)] if extents is None else extents:
        content.seek(offset)
        file.seek(offset)
        while length > 0 and (data := content.read(min(length, _COPY_BYTES))):
            length -= file.write(data)
    file.truncate(entry.size)


def _stamp(descriptor: int, entry: tarfile.TarInfo) -> None:
    os.fchmod(descriptor, entry.mode & _PERMISSIONS)
    os.utime(descriptor, (entry.mtime, entry.mtime))
