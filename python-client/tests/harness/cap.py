"""An outer cgroup, so that a fork bomb or a memory hog that escaped its limit harms no host."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from harness import eventually

MOUNT = Path("/sys/fs/cgroup")
HAS_SYSTEMD = Path("/run/systemd/system").exists()
MEMORY_BYTES = 2 << 30
PIDS = 2048


class Cap:
    def __init__(self, memory_bytes=MEMORY_BYTES, pids=PIDS):
        assert os.geteuid() == 0, "the hog tests need root, to make a cgroup; use scripts/test"
        # Docker's systemd driver takes only a slice as a parent, and its other driver takes any.
        self.name = f"rollfarmtest{os.urandom(6).hex()}.slice"
        # To the other driver, a relative name lies below the daemon's own cgroup, outside the cap.
        self.env = {"ROLLFARM_DOCKER_CGROUP_PARENT": self.name if HAS_SYSTEMD else f"/{self.name}"}
        self.unified = (MOUNT / "cgroup.controllers").exists()
        if not self.unified:
            limits = {"memory": ("limit_in_bytes", memory_bytes), "pids": ("max", pids)}
            self.leaves = [MOUNT / controller / self.name / "farm" for controller in limits]
            for leaf, (controller, (key, limit)) in zip(self.leaves, limits.items(), strict=True):
                leaf.mkdir(parents=True)
                (leaf.parent / f"{controller}.{key}").write_text(str(limit))
        elif HAS_SYSTEMD:
            # It owns the tree, and would undo what is written there behind its back.
            limits = f"MemoryMax={memory_bytes}", f"TasksMax={pids}"
            subprocess.run(
                ["systemctl", "set-property", "--runtime", self.name, *limits], check=True
            )
            subprocess.run(["systemctl", "start", self.name], check=True)
            assert int((MOUNT / self.name / "pids.max").read_text()) == pids
        else:
            self.leaves = [MOUNT / self.name / "farm"]
            self.leaves[0].mkdir(parents=True)
            for parent in MOUNT, MOUNT / self.name:
                (parent / "cgroup.subtree_control").write_text("+memory +pids +cpu")
            (MOUNT / self.name / "memory.max").write_text(str(memory_bytes))
            (MOUNT / self.name / "pids.max").write_text(str(pids))

    def confine(self, command):
        """The command, changed to start in a cgroup of its own inside the cap."""
        if self.unified and HAS_SYSTEMD:
            scope = "--scope", "--quiet", "--collect", "--property=Delegate=yes"
            return ["systemd-run", *scope, f"--slice={self.name}", "--", *command]
        joins = "".join(
            f"mkdir {leaf}$$ && echo $$ >{leaf}$$/cgroup.procs && " for leaf in self.leaves
        )
        return ["sh", "-c", f'{joins}exec "$@"', "sh", *command]

    def remove(self):
        self._systemctl("revert", self.name)
        self._systemctl("stop", self.name)
        eventually(self._removed)

    def _removed(self):
        """Docker has also made the cgroup in each other v1 hierarchy."""

        def made():
            return [*MOUNT.glob(self.name), *MOUNT.glob(f"*/{self.name}")]

        for root in made():
            for folder, _, _ in os.walk(root, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return not made()

    @staticmethod
    def _systemctl(*args):
        if HAS_SYSTEMD:
            subprocess.run(["systemctl", *args], capture_output=True)
