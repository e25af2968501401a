"""Turns a folder into what a task starts from, through the one reader of task folders."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

from rollfarm._errors import InvalidInput
from rollfarm._loading import load_tasks
from rollfarm._task import Task


def starting_point(folder: Path, image: str | None) -> Task:
    """With `image`, a task whose `files` are the folder's. Without, one that builds its Dockerfile,
    by the rules of its .dockerignore."""
    entries = ((str(path), path.lstat()) for path in sorted(folder.rglob("*")))
    version = hash(tuple((path, status.st_ctime_ns, status.st_size) for path, status in entries))
    return _read(folder.absolute(), image, version)


@functools.lru_cache(32)
def _read(folder: Path, image: str | None, version: int) -> Task:
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = Path(scratch, "task")
        shutil.copytree(folder, stand_in / "environment", symlinks=True)
        (stand_in / "tests").mkdir()
        (stand_in / "tests/test.sh").write_text("#!/bin/sh\n")
        (stand_in / "instruction.md").write_text("None.\n")
        named = f"docker_image = {json.dumps(image)}\n" if image else ""
        (stand_in / "task.toml").write_text(f"[environment]\n{named}")
        try:
            [task] = load_tasks(stand_in)
        except InvalidInput as error:
            raise InvalidInput(str(error).replace(f"{stand_in}/environment", str(folder))) from None
    return task
