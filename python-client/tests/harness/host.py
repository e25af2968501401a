"""What a worker has put on this machine, as seen from outside it."""

import os
import re
import secrets
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path


def docker(*args, **options):
    done = subprocess.run(["docker", *args], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def of_each(name, folder="/proc"):
    """Each process's id and its file of this name, without the processes that end meanwhile."""
    # `Path.glob` would raise `ProcessLookupError` for one of those.
    for pid in filter(str.isdigit, os.listdir(folder)):
        with suppress(OSError):
            yield int(pid), Path(folder, pid, name).read_bytes()


def processes(word):
    """The live processes that have `word` as an argument."""
    return [pid for pid, cmdline in of_each("cmdline") if word.encode() in cmdline.split(b"\0")]


def start_spinner(episode):
    """Leaves a job that always wants a processor, and returns its name, or None if out of time."""
    word = secrets.token_hex(8)
    spin = f"sh -c ': >/tmp/$0; while :; do :; done' {word}"
    started = episode.shell(f"{spin} & until [ -e /tmp/{word} ]; do sleep 0.01; done")
    return word if started.exit_code == 0 else None


class Spinner:
    """The job that `start_spinner` left, as the host sees it.

    The host sees no process inside gVisor or a virtual machine. But on every runtime it sees that
    some thread of the worker's slots is ready to run, however busy the machine is.
    """

    def __init__(self, word, server):
        self.word = word
        self.pids = processes(word) or Footprint(*server.worker_pids()).processes()

    def is_seen(self):
        return any(map(is_running, self.pids))

    def is_still(self):
        return not any(self.is_seen() or time.sleep(0.01) for _ in range(10))

    def is_gone(self):
        return self.is_still() and not processes(self.word)


def is_running(pid):
    with suppress(OSError):
        threads = of_each("stat", f"/proc/{pid}/task")
        return any(stat.rpartition(b")")[2].split()[0] == b"R" for _, stat in threads)
    return False


def children_by_parent():
    """The live children of each process."""
    parents = {}
    for pid, stat in of_each("stat"):
        state, parent = stat.rpartition(b")")[2].split()[:2]
        if state != b"Z":
            parents.setdefault(int(parent), []).append(pid)
    return parents


def descendants(pid):
    parents = children_by_parent()
    found = list(parents.get(pid, []))
    for child in found:
        found += parents.get(child, [])
    return found


class Footprint:
    """Of the worker with process id `pid`."""

    def __init__(self, pid):
        self.pid = pid
        opened = []
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                opened.append(descriptor.readlink())
        (self.folder,) = (path.parent for path in opened if path.match("workers/*/lock"))
        self.id = self.folder.name

    def containers(self):
        return docker("ps", "--all", "--quiet", f"--filter=label=rollfarm.worker={self.id}").split()

    def slots(self):
        return {path.name for path in self.folder.glob("slot-*")}

    def processes(self):
        """Of all its slots and sandboxes."""
        pids = descendants(self.pid)
        for container in self.containers():
            with suppress(AssertionError):
                if first := int(docker("inspect", "--format={{.State.Pid}}", container)):
                    pids += [first, *descendants(first)]
        return pids

    def everything(self):
        cgroups = [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if self.id in folder]
        mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if self.id in line]
        return [*self.containers(), *cgroups, *mounts, *filter(Path.exists, [self.folder])]


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def frozen_slot(pid):
    """The file that thaws the process's whole slot, and what to write there, if it is frozen."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("freezer", "") and re.search(r"rollfarm-\w+-slot-\d+$", path):
                name, thawed = ("freezer.state", "THAWED") if controller else ("cgroup.freeze", "0")
                file = Path(f"/sys/fs/cgroup/{controller}{path}/{name}")
                return None if file.read_text().strip() == thawed else (file, thawed)
    return None


def thaw(pids):
    """On cgroup v1, a frozen process that has been killed dies only when it is thawed."""
    for file, thawed in set(filter(None, map(frozen_slot, pids))):
        with suppress(OSError):
            file.write_text(thawed)


def alive(pids):
    def lives(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

    return list(filter(lives, pids))


def monitors(pid):
    """The processes that run the virtual machines of a worker at or below `pid`."""
    wardens = set(processes("rollfarm-warden"))
    return [child for pid in descendants(pid) if pid in wardens for child in descendants(pid)]


def walls(pid):
    """How a process is confined."""
    proc = Path(f"/proc/{pid}")
    status = dict(line.split(":\t", 1) for line in (proc / "status").read_text().splitlines())
    devices = (proc / "net/dev").read_text().splitlines()[2:]
    paths = (Path(top, name) for top, _, names in os.walk(proc / "root") for name in names)
    return {
        "program": status["Name"],
        "uid": int(status["Uid"].split()[1]),
        "groups": status["Groups"].split(),
        "capabilities": int(status["CapPrm"], 16),
        "seccomp": status["Seccomp"] == "2",
        "interfaces": [line.split(":")[0].strip() for line in devices],
        "files": [f"/{path.relative_to(proc / 'root')}" for path in paths],
    }
