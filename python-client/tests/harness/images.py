"""Images to test with. They need no registry, and their archives are kept between runs."""

import fcntl
import hashlib
import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollfarm-tests")
DEBIAN = [
    "--quiet",
    "--include=gcc,git,libc6-dev,make,procps,python3,python3-pip,python3-venv",
    '--customize-hook=chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash tester',
    '--customize-hook=rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED',
]


def tar(entries):
    """An archive of `{path: content}`. A content is bytes, text, or a dict of `TarInfo` fields with
    an optional `data`. A path that ends with `/` is a folder."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for path, content in entries.items():
            fields = dict(content) if isinstance(content, dict) else {"data": content}
            data = fields.pop("data", b"")
            data = data.encode() if isinstance(data, str) else data
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime = len(data), 1_600_000_000
            if path.endswith("/"):
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            elif "linkname" in fields:
                entry.type = tarfile.SYMTYPE
            for name, value in fields.items():
                setattr(entry, name, value)
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def busybox_root():
    """No bash, no Python and no libc."""
    busybox = shutil.which("busybox")
    assert busybox, "busybox is missing; install busybox-static"
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    return tar(
        {
            "bin/": {},
            "bin/busybox": {"data": Path(busybox).read_bytes(), "mode": 0o755},
            **{f"bin/{applet}": {"linkname": "busybox"} for applet in sorted(applets)},
            "etc/": {},
            "etc/passwd": "root:x:0:0::/root:/bin/sh\ntester:x:1000:1000::/home/tester:/bin/sh\n",
            "etc/group": "root:x:0:\ntester:x:1000:\n",
            "home/": {},
            "home/tester/": {"uid": 1000, "gid": 1000},
            "root/": {"mode": 0o700},
            "tmp/": {"mode": 0o1777},
        }
    )


@pytest.fixture(scope="session")
def busybox_tar(tmp_path_factory):
    path = tmp_path_factory.mktemp("busybox") / "busybox.tar"
    path.write_bytes(busybox_root())
    return path


@pytest.fixture(scope="session")
def debian_tar():
    """Has apt, bash, gcc, git, make, procps, python3 with pip, and the user `tester` (1000)."""
    script = ROOT / "env-images/debian-root"
    recipe = hashlib.sha256(script.read_bytes() + repr(DEBIAN).encode()).hexdigest()[:12]
    path = CACHE / f"debian-{recipe}.tar"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft = CACHE / "draft.tar"
            subprocess.run([script, draft, *DEBIAN], check=True)
            draft.rename(path)
    return path


def imported(binary, name, archive):
    subprocess.run([binary, "image", "import", name, archive], check=True)
    return name


@pytest.fixture(scope="session")
def busybox_image(binary, state_dir, busybox_tar):
    return imported(binary, "test-busybox", busybox_tar)


@pytest.fixture(scope="session")
def debian_image(binary, state_dir, debian_tar):
    return imported(binary, "test-debian", debian_tar)
