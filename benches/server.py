"""`rollfarm serve` on loopback, for benchmarks that look at its processes or restart it."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow.dataset

import rollfarm
from benches.contest import expect
from benches.gauges import Slot, children
from benches.rig import Rig
from rollfarm import _binary

_STOP_SECONDS = 300


class Server:
    """A setting is named like `worker_max_episodes`."""

    def __init__(self, rig: Rig, *args: str, **settings: object) -> None:
        self._rig = rig
        self._folder = tempfile.TemporaryDirectory(dir=rig.folder)
        self.state, self.out = (Path(self._folder.name, name) for name in ("state", "out"))
        self.token = secrets.token_hex(16)
        listen, http = free_address(), free_address()
        self.url = f"http://{listen}"
        self._command = [_binary.find(), "serve", f"--listen={listen}", f"--http={http}"]
        self._command += [f"--out={self.out}", *args]
        settings |= {"worker_state_dir": self.state, "images_pull": False, "token": self.token}
        self._env = {k: v for k, v in os.environ.items() if k != "ROLLFARM_URL"}
        self._env.setdefault("ROLLFARM_LOG", "error")
        for key, value in settings.items():
            text = json.dumps(value) if isinstance(value, bool | list) else str(value)
            self._env[f"ROLLFARM_{key.upper()}"] = text

    def start(self) -> None:
        """Returns once it has printed its addresses, which it does when it is ready."""
        self._process = subprocess.Popen(self._command, env=self._env, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        with self._process.stdout as greeting:
            expect(greeting.readline().startswith(b"gRPC"), True, "the farm started")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._folder:
            self._process.terminate()
            try:
                self._process.wait(_STOP_SECONDS)
            finally:
                self.kill()

    def connect(self) -> rollfarm.Farm:
        return rollfarm.connect(self.url, token=self.token, runtime=self._rig.runtime)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def worker_pid(self) -> int:
        (pid,) = children(self.pid)
        return pid

    @property
    def worker_id(self) -> str:
        (lock,) = self.state.glob("workers/*/lock")
        return lock.parent.name

    def slots(self) -> list[Slot]:
        docker = self._rig.docker
        found = docker.containers(filters={"label": f"rollfarm.worker={self.worker_id}"})
        return [Slot(docker.inspect_container(each)["State"]["Pid"]) for each in found]

    def table(self, name: str, *columns: str) -> pyarrow.Table:
        return pyarrow.dataset.dataset(self.out / name).to_table(columns=list(columns))

    def statuses(self) -> Counter[str]:
        return Counter(self.table("episodes", "status")["status"].to_pylist())


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"
