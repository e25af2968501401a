"""The script that makes a root file system from this machine's apt sources."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import NOBODY, ROOT


def run_as_nobody(*present):
    """Runs it where these programs, and mmdebstrap, exist and do nothing."""
    script = (ROOT / "env-images/debian-root").read_text()
    # Other users cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory() as programs:
        Path(programs).chmod(0o755)
        for name in "apt-config", "grep", "id", "sh":
            Path(programs, name).symlink_to(shutil.which(name))
        for name in "mmdebstrap", *present:
            Path(programs, name).symlink_to(shutil.which("true"))
        command = ["sh", "-c", script, "debian-root", "root.tar"]
        return subprocess.run(
            command, user=NOBODY, cwd=programs, env={"PATH": programs}, capture_output=True
        )


@pytest.mark.parametrize("present", [[], ["newuidmap"]])
def test_a_user_who_cannot_map_ids_is_told_what_is_missing(present):
    done = run_as_nobody(*present)
    assert done.returncode == 1 and b"uidmap" in done.stderr


def test_with_fakechroot_a_user_need_not_map_ids():
    done = run_as_nobody("fakechroot")
    assert done.returncode == 0, done.stderr
