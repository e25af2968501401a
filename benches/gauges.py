"""What processes and slots hold, read from /proc and /sys. Most of it takes root."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

KIB = 1 << 10
MIB = 1 << 20
_CGROUPS = Path("/sys/fs/cgroup")


def need_root(benchmark: str) -> None:
    if os.geteuid() != 0:
        raise SystemExit(f"`{benchmark}` looks inside Docker's containers, which takes root")


def fields(path: Path | str) -> dict[str, int]:
    """Of a file with a name and a number on each line. Sizes are in bytes."""
    rows = map(str.split, Path(path).read_text().splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (KIB if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }


def heap(pid: int) -> int:
    """Resident memory that no file backs."""
    return fields(f"/proc/{pid}/status")["RssAnon"]


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def mounts(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/mountinfo").read_text().splitlines()


def cpu_seconds(pid: int) -> float:
    user, system = _stat(Path(f"/proc/{pid}"))[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def children(pid: int) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int(_stat(process)[1]) == pid:
                found.append(int(process.name))
    return found


def _stat(process: Path) -> list[str]:
    return (process / "stat").read_text().rpartition(")")[2].split()


def disk(*folders: Path) -> int:
    # It fails when a file goes away under it, and still prints the total.
    done = subprocess.run(["du", "-skxc", *folders], capture_output=True, text=True)
    return int(done.stdout.splitlines()[-1].split()[0]) * KIB


class Slot:
    """A container, by the process id of its guest."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._cgroups = {}
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            self._cgroups[controllers] = _CGROUPS / controllers / path.lstrip("/")
        self._guest = self._cgroups.get("memory") or self._cgroups[""]

    def guests(self) -> list[int]:
        """Its processes that are in no sandbox."""
        return [int(pid) for pid in (self._guest / "cgroup.procs").read_text().split()]

    def cgroups(self) -> int:
        return sum(1 for top in self._cgroups.values() for _ in os.walk(self._whole(top)))

    def memory(self) -> dict[str, int]:
        """What it and its sandboxes are charged for."""
        top = self._whole(self._guest)
        stat = fields(top / "memory.stat")
        if "memory" not in self._cgroups:
            return {"programs": stat["anon"], "kernel": stat["kernel"], "files": stat["file"]}
        kernel = int((top / "memory.kmem.usage_in_bytes").read_text())
        return {"programs": stat["total_rss"], "kernel": kernel, "files": stat["total_cache"]}

    @staticmethod
    def _whole(cgroup: Path) -> Path:
        """On cgroup v2, the guest moves to a child of the container's."""
        return cgroup.parent if cgroup.name == "guest" else cgroup
