"""Finds the `rollfarm` program."""

import os
import shutil
from importlib import metadata

from rollfarm._errors import Error


def find() -> str:
    if named := os.environ.get("ROLLFARM_BINARY"):
        if found := shutil.which(named):
            return found
        raise Error(f"ROLLFARM_BINARY is {named!r}, which is not a program; correct or unset it")
    if found := _in_wheel() or shutil.which("rollfarm"):
        return found
    raise Error("cannot find the `rollfarm` program; install the wheel, or set ROLLFARM_BINARY")


def _in_wheel() -> str | None:
    """The wheel's own list of files is right for a venv that is not activated, and for --user."""
    try:
        files = metadata.files("rollfarm") or []
    except metadata.PackageNotFoundError:
        return None
    programs = (str(file.locate()) for file in files if file.name == "rollfarm")
    return next(filter(shutil.which, map(os.path.normpath, programs)), None)
