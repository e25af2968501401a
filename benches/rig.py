"""What the contenders share: a scratch folder, farms, and Docker containers.

All of them run this machine's own programs. rollfarm uses its `host` image, and the containers
and bubblewrap bind /usr read-only, so nothing is downloaded and nobody has a faster Python.
"""

import io
import os
import platform
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import docker

import rollfarm
from benches import repository
from benches.contest import CORES, expect

# The image `host` has another locale, which each program would take time to load.
ENV = {"PATH": "/usr/bin:/bin", "HOME": "/tmp", "LANG": "C"}
# The links and files outside /usr that its programs need.
SYSTEM = [
    path
    for path in map(Path, ["/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache"])
    if path.exists()
]
_REMOVAL_SECONDS = 120


class Rig(ExitStack):
    def __init__(self, runtime: str) -> None:
        super().__init__()
        self.runtime = runtime
        self.docker = docker.from_env(max_pool_size=16 * CORES).api
        scratch = tempfile.TemporaryDirectory(prefix="rollfarm-bench-", dir="/var/tmp")
        self.folder = Path(self.enter_context(scratch))
        self.label = f"rollfarm.bench={self.folder.name}"
        self.callback(self._remove_from_docker)

    def describe(self) -> str:
        python = subprocess.check_output(["/usr/bin/python3", "-V"], text=True).strip()
        return (
            f"{CORES} cores, Linux {platform.release()}, Docker {self.docker.version()['Version']},"
            f" {python}, load {os.getloadavg()[0]:.1f}; rollfarm on {self.runtime}, recording"
        )

    @contextmanager
    def farm(self, runtime: str | None = None, /, **settings: object) -> Iterator[rollfarm.Farm]:
        """A private farm. A setting is named like `worker_max_grades`."""
        settings |= {"worker_state_dir": self.folder / "state", "images_pull": False}
        env = {k: v for k, v in os.environ.items() if k != "ROLLFARM_URL"}
        for key, value in settings.items():
            text = str(value).lower() if isinstance(value, bool) else str(value)
            env[f"ROLLFARM_{key.upper()}"] = text
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            with mock.patch.dict(os.environ, env, clear=True):
                farm = rollfarm.connect(runtime=runtime or self.runtime, out=out)
            with farm:
                yield farm
            expect(any(Path(out).glob("steps/*/*.parquet")), True, "the farm recorded its steps")

    @cached_property
    def repository(self) -> Path:
        return repository.make(self.folder / "repo")

    @cached_property
    def image(self) -> str:
        """Has the repository at /repo, and expects /usr to be bound."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in SYSTEM:
                tar.add(path)
            tar.add("/tmp", recursive=False)
            tar.add(self.repository, "repo", filter=_owned_by_root)
        changes = [f"LABEL {self.label}", *(f"ENV {k}={v}" for k, v in ENV.items())]
        name = f"rollfarm-bench-{os.urandom(6).hex()}"
        self.docker.import_image_from_data(archive.getvalue(), repository=name, changes=changes)
        return name

    def start_container(self, command: Sequence[str]) -> str:
        """Hardened as people do for untrusted code, with rollfarm's default limits."""
        host = self.docker.create_host_config(
            binds=["/usr:/usr:ro"],
            network_mode="none",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            read_only=True,
            tmpfs={"/tmp": ""},
            mem_limit="1g",
            pids_limit=256,
            nano_cpus=10**9,
            log_config={"type": "none"},
        )
        container: str = self.docker.create_container(
            self.image, list(command), user="65534", host_config=host, network_disabled=True
        )["Id"]
        self.docker.start(container)
        return container

    def run_container(self, command: Sequence[str]) -> int:
        container = self.start_container(command)
        code: int = self.docker.wait(container)["StatusCode"]
        self.docker.remove_container(container)
        return code

    def _containers(self) -> list[dict[str, Any]]:
        return list(self.docker.containers(all=True, filters={"label": self.label}))

    def wait_for_removals(self) -> None:
        """For contenders that remove their containers in the background."""
        deadline = time.monotonic() + _REMOVAL_SECONDS
        while self._containers() and time.monotonic() < deadline:
            time.sleep(0.1)

    def _remove_from_docker(self) -> None:
        for container in self._containers():
            self.docker.remove_container(container, force=True)
        for label in self.label, f"rollfarm.store={self.folder}/state/images":
            for image in self.docker.images(quiet=True, filters={"label": label}):
                self.docker.remove_image(image, force=True)


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    return entry
