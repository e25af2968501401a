"""What a worker has put on this machine, as seen from outside it."""

import os
import secrets
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from harness import eventually


def docker(*args, **options):
    done = subprocess.run(["docker", *args], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def processes(word):
    """The live processes that have `word` as an argument."""
    pids = []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if word.encode() in cmdline.read_bytes().split(b"\0"):
                pids.append(int(cmdline.parent.name))
    return pids


def start_sleeper(episode):
    """Leaves a process in the episode, and returns the word by which `processes` finds it."""
    word = f"9999.{secrets.randbelow(10**12)}"
    assert episode.exec(["sh", "-c", f"sleep {word} >/dev/null 2>&1 &"]).exit_code == 0
    eventually(lambda: processes(word))
    return word


def descendants(pid):
    parents = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = status.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents.setdefault(int(parent), []).append(int(status.parent.name))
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


def alive(pids):
    def lives(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

    return list(filter(lives, pids))
