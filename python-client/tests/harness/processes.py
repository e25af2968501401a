"""Runs the `rollfarm` program as a user would, and ends only what it started."""

import json
import os
import secrets
import select
import signal
import subprocess
from contextlib import closing, suppress

import rollfarm
from harness import eventually, reserved_port
from harness.host import children_by_parent
from rollfarm._transport.address import Address
from rollfarm._transport.blocking import BlockingChannel, run
from rollfarm.v1 import farm_pb2

STOP_SECONDS = 60


def toml(config):
    """A dict of sections, as the text of a config file."""

    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {value(v)}" for k, v in item.items()) + "}"
        return json.dumps(item, default=str)

    return "".join(f"{section} = {value(keys)}\n" for section, keys in config.items())


def environment(changes):
    """A value of None unsets the variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def end(process):
    """Asks the process to stop, then kills what is left of its group."""
    if process.poll() is None:
        process.terminate()
        if "worker" in process.args:
            # Or it would wait for its episodes.
            process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Cli:
    def __init__(self, binary, cwd):
        self.binary, self.cwd, self.started = binary, cwd, []

    def start(self, *args, env=None, **options):
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": self.cwd, "text": True, "stdin": subprocess.DEVNULL, **pipes, **options}
        if options["text"]:
            options.setdefault("errors", "replace")
        command = [self.binary, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)]
        process = subprocess.Popen(command, env=environment(env), start_new_session=True, **options)
        self.started.append(process)
        return process

    def __call__(self, *args, input=None, timeout=300, **options):
        if input is not None:
            options = {"stdin": subprocess.PIPE, "text": isinstance(input, str), **options}
        process = self.start(*args, **options)
        stdout, stderr = process.communicate(input, timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def close(self):
        for process in self.started:
            end(process)


class Process:
    """A daemon, with its config and its log in `folder`."""

    def __init__(self, command, folder, config, env, cap=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        text = config if isinstance(config, str) else toml(config or {})
        (folder / "farm.toml").write_text(text)
        command = [*map(str, command), "--config", folder / "farm.toml"]
        if cap:
            command, env = cap.confine(command), {**cap.env, **env}
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.process.pid

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def stop(self):
        self.process.terminate()
        return self.process.wait(STOP_SECONDS)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        end(self.process)


class Server(Process):
    """`rollfarm serve`. With `like`, it takes over that server's ports, token and records."""

    def __init__(
        self, binary, folder, config=None, *, args=(), env=None, out=None, like=None, cap=None
    ):
        self.binary, self.cap = binary, cap
        self.url = like.url if like else f"http://127.0.0.1:{reserved_port()}"
        self.http = like.http if like else f"http://127.0.0.1:{reserved_port()}"
        self.token = like.token if like else secrets.token_hex(16)
        self.out = out or (like.out if like else folder / "rollouts")
        self.env = {"ROLLFARM_TOKEN": self.token, **(env or {})}
        self.clients, self.workers, self._children = [], [], set()
        listen, http = (url.removeprefix("http://") for url in (self.url, self.http))
        command = [binary, "serve", "--listen", listen, "--http", http, "--out", self.out, *args]
        super().__init__(command, folder, config, self.env, cap)

    def wait_until_ready(self):
        """Until its greeting, which it prints once its own worker, if it has one, has joined.

        That it offers a runtime is not enough: so does the worker that an earlier farm has left.
        """

        def ready():
            assert self.process.poll() is None, f"the farm exited:\n{self.log()}"
            return "export ROLLFARM_URL=" in self.log()

        eventually(ready, timeout=120)
        return self

    def describe(self):
        channel = BlockingChannel(Address(self.url, self.token))
        with closing(channel):
            return farm_pb2.DescribeResponse.FromString(run(channel.once("Describe", b"")))

    def connect(self, **options):
        self.clients.append(rollfarm.connect(self.url, **{"token": self.token, **options}))
        return self.clients[-1]

    def start_worker(self, config=None, *, env=None):
        command = [self.binary, "worker", "--url", self.url]
        folder = self.folder / f"worker-{len(self.workers)}"
        self.workers.append(Process(command, folder, config, {**self.env, **(env or {})}, self.cap))
        return self.workers[-1]

    def worker_pids(self):
        """Of the worker that `serve` started itself."""
        return children_by_parent().get(self.pid, [])

    def remember_worker(self):
        """Has it ended with the test, even if it outlives the farm."""
        self._children.update(os.pidfd_open(pid) for pid in self.worker_pids())

    def kill(self):
        """The farm alone. Its worker lives on until the test ends."""
        self.remember_worker()
        super().kill()

    def close(self):
        for client in self.clients:
            client.close()
        for worker in self.workers:
            worker.close()
        while self._children:
            child = self._children.pop()
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(child, signal.SIGINT)
            select.select([child], [], [], STOP_SECONDS)
            os.close(child)
        super().close()
