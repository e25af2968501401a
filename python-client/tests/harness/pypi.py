"""Packages that single tests need, installed on first use and kept between runs."""

import fcntl
import shutil
import subprocess
import sys

from harness.images import CACHE


def installed(requirement, *options, python=sys.executable):
    """The folder into which pip has put the package."""
    folder = CACHE / "-".join([requirement, *options])
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "pypi.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = CACHE / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
            subprocess.run([*pip, "--target", draft, *options, requirement], check=True)
            draft.rename(folder)
    return folder
