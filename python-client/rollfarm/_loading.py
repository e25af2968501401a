"""Reads task files through the `rollfarm` program, so that there is one parser."""

import os
import subprocess
from collections.abc import Iterator

from rollfarm import _binary, _decoding
from rollfarm._errors import InvalidInput, file_error
from rollfarm._task import Task
from rollfarm._text import Path, local_path


def load_tasks(path: Path) -> list[Task]:
    """Reads a JSON Lines file (also .gz), a Harbor task folder or a tree of them.

    `"samples"` gives the bundled tasks, unless that path exists.
    """
    path = local_path("path", path)
    command = [_binary.find(), "tasks", "--", path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 0:
        try:
            os.stat(path)
        except OSError as error:
            raise file_error(error.errno, error.strerror or "", path) from None
        said = done.stderr.decode(errors="replace").strip().removeprefix("rollfarm: ")
        raise InvalidInput(said or f"`rollfarm tasks {path}` exited with {done.returncode}")
    return [_decoding.task(message) for message in _delimited(done.stdout)]


def _delimited(data: bytes) -> Iterator[bytes]:
    at = length = shift = 0
    while at < len(data):
        length |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
        if data[at - 1] < 0x80:
            yield data[at : at + length]
            at, length, shift = at + length, 0, 0
