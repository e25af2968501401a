"""This machine's systemd, as the first process of namespaces of its own.

It has a throwaway copy of the root, no network but loopback, one cgroup v2 subtree, no way to set
a sysctl, and no units but those that it is given.
"""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from harness import eventually
from harness.host import descendants, kill

UNITS = "/etc/units"
PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BOOT = f"""
mount -t tmpfs scratch "$1"
cd "$1"
mkdir root upper work
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
cd root
mkdir -p old .proc .sys .{UNITS}
install "$2" usr/local/bin/rollfarm
shift 2
cp "$@" .{UNITS}
for target in default sysinit basic shutdown network-online; do
    printf '[Unit]\\nDefaultDependencies=no\\n' >.{UNITS}/$target.target
done
mkdir .{UNITS}/service.d
printf '[Service]\\nStandardOutput=append:/run/services.log\\n' >.{UNITS}/service.d/log.conf

mount -t tmpfs -o mode=755 run run
mount -t tmpfs -o mode=755 dev dev
for device in null zero full random urandom tty; do cp -a /dev/$device dev; done
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
# A sandbox may mount these only if they are somewhere in full view.
mount -t proc proc .proc
mount -t sysfs -o ro sys .sys
ip link set lo up
pivot_root . old
umount --lazy /old
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio \\
    env -i container=other SYSTEMD_UNIT_PATH={UNITS} SYSTEMD_GENERATOR_PATH=/none \\
    /lib/systemd/systemd --log-target=null
"""


class Systemd:
    """Boots at once, with `binary` installed. Use it with `contextlib.closing`."""

    def __init__(self, binary, units, scratch):
        mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
        tree = next(Path(mount[1]) for mount in mounts if mount[2] == "cgroup2")
        self._cgroup = tree / f"rollfarmtest{os.urandom(6).hex()}"
        self._cgroup.mkdir()
        command = [
            *("sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', self._cgroup),
            *("setpriv", "--pdeathsig", "KILL", "unshare", "--kill-child"),
            *("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"),
            *("sh", "-ec", BOOT, "boot", scratch, binary, *units),
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        try:
            self.pid = eventually(self._booted)
        except BaseException:
            self.close()
            raise

    def _booted(self):
        assert self._process.poll() is None, "systemd did not boot"
        for pid in descendants(self._process.pid)[:1]:
            # Until it is systemd, its root is still this machine's.
            with suppress(OSError):
                is_systemd = Path(f"/proc/{pid}/comm").read_text() == "systemd\n"
                if is_systemd and Path(f"/proc/{pid}/root/run/systemd/private").exists():
                    return pid
        return None

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", "--all", "env", "-i", "PATH=" + PATH, *command]

    def sh(self, script):
        """What a script prints. It must succeed."""
        done = subprocess.run(self.inside("sh", "-ec", script), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def path(self, path):
        return Path(f"/proc/{self.pid}/root{path}")

    def close(self):
        kill(descendants(self._process.pid)[:1])
        self._process.wait()
        eventually(self._removed)

    def _removed(self):
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
        return not self._cgroup.exists()
