"""The script that makes a root file system from this machine's apt sources."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import NOBODY, ROOT


def test_a_user_who_cannot_map_ids_is_told_what_is_missing():
    script = (ROOT / "env-images/debian-root").read_text()
    # Other users cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory() as programs:
        Path(programs).chmod(0o755)
        for name in "id", "mmdebstrap", "sh":
            Path(programs, name).symlink_to(shutil.which(name))
        command = ["sh", "-c", script, "debian-root", "root.tar"]
        done = subprocess.run(
            command, user=NOBODY, cwd=programs, env={"PATH": programs}, capture_output=True
        )
    assert done.returncode == 1 and b"uidmap" in done.stderr
