"""The disk of the emulated machine: Debian 12 as a server has it. It is kept between runs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.images import CACHE

PACKAGES = [
    *("linux-image-amd64", "initramfs-tools", "zstd", "e2fsprogs", "systemd-sysv", "udev"),
    *("apparmor", "docker.io", "dbus", "dbus-user-session", "libpam-systemd"),
    # What the tests run, on the machine or in the image `host`.
    *("busybox-static", "curl", "gcc", "git", "iproute2", "libc6-dev", "make", "nodejs", "procps"),
    *("python3", "python3-pip", "python3-venv"),
]
UNUSED_DRIVERS = "gpu", "infiniband", "media", "net/ethernet", "net/wireless", "scsi", "staging"
LEFT_OUT = [
    *(f"/usr/share/{folder}/*" for folder in ("doc", "locale", "man/*")),
    *(f"/lib/modules/*/kernel/drivers/{folder}/*" for folder in UNUSED_DRIVERS),
]
BEFORE_PACKAGES = """
mkdir -p etc/initramfs-tools/conf.d usr/share/initramfs-tools/modules.d
printf '%s\\n' MODULES=list BUSYBOX=n RESUME=none COMPRESSLEVEL=1 >etc/initramfs-tools/conf.d/small
printf '%s\\n' virtio_pci virtio_blk virtio_console ext4 crc32c_generic \\
    >usr/share/initramfs-tools/modules.d/root
"""
AFTER_PACKAGES = """
echo machine >etc/hostname
echo '127.0.0.1 localhost machine' >etc/hosts
: >etc/resolv.conf
chroot . useradd --create-home --uid 1000 --shell /bin/bash --groups docker tester
chroot . python3 -m venv --without-pip /opt/venv

# Emulation on a busy host can outlast any of systemd's time limits.
mkdir -p etc/systemd/system.conf.d
printf '[Manager]\\nDefaultTimeoutStartSec=1h\\n' >etc/systemd/system.conf.d/patience.conf
cat >etc/systemd/system/commands.service <<'END'
[Unit]
Description=A shell for the host
After=docker.service systemd-logind.service
[Service]
User=root
ExecStart=/bin/sh -c 'exec <>/dev/virtio-ports/commands >&0 2>&0; echo ready; exec sh'
TasksMax=infinity
OOMPolicy=continue
IgnoreSIGPIPE=no
[Install]
WantedBy=multi-user.target
END
chroot . systemctl --quiet enable commands.service
chroot . systemctl --quiet mask timers.target getty.target e2scrub_reap.service
"""
SIZE = "24G"


def debian_disk():
    """A folder that holds `vmlinuz`, `initrd.img` and `root.ext4`."""
    recipe = repr([PACKAGES, LEFT_OUT, BEFORE_PACKAGES, AFTER_PACKAGES, SIZE])
    folder = CACHE / f"machine-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "machine-lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            make(folder)
    return folder


def make(folder):
    scratch = Path(tempfile.mkdtemp(dir=CACHE))
    root, draft = scratch / "root", scratch / "disk"
    try:
        install(root)
        draft.mkdir()
        for name in "vmlinuz", "initrd.img":
            shutil.copy(root / name, draft)
        format_disk = ["mke2fs", "-q", "-t", "ext4", "-d", root, draft / "root.ext4", SIZE]
        subprocess.run(format_disk, check=True)
        draft.rename(folder)
    finally:
        # An installation that was cut short may have left /dev mounted inside.
        subprocess.run(["rm", "-rf", "--one-file-system", scratch], check=True)


def install(root):
    assert os.geteuid() == 0, "making the machine's disk needs root; use scripts/test"
    # Mirrors that are snapshots need these.
    keys = "Acquire::Check-Valid-Until", "Acquire::Check-Date"
    apt_options = subprocess.check_output(["apt-config", "dump", *keys], text=True).splitlines()
    hooks = [("setup", BEFORE_PACKAGES), ("customize", AFTER_PACKAGES)]
    command = [
        *("mmdebstrap", "--quiet", "--variant=apt", "--architectures=amd64"),
        f"--include={','.join(PACKAGES)}",
        *(f"--aptopt={option}" for option in apt_options),
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in LEFT_OUT),
        *(f'--{when}-hook=set -e; cd "$1"\n{script.strip()}' for when, script in hooks),
        *("bookworm", root),
    ]
    subprocess.run(command, check=True)
