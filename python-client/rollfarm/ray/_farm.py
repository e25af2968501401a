"""The actor that runs the farm, and owns the actors of its workers."""

import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from rollfarm.ray._service import Service, say
from rollfarm.ray._settings import Settings
from rollfarm.ray._workers import Where, Workers

_FOLLOW_SECONDS = 1


@dataclass(frozen=True)
class Site:
    """All that a farm needs to be the same farm after a restart."""

    host: str
    port: int
    http_port: int
    out: str
    runtime: str | None
    token: str = field(repr=False)

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


@dataclass(frozen=True)
class Progress:
    url: str | None
    """Known once the farm has listened."""
    failure: str | None
    worker_failures: dict[str, str]


def _reserve(host: str, port: int) -> socket.socket:
    """The farm can still listen there, but the kernel hands the port to nobody else."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((host, port))
    except OSError:
        sock.close()
        raise
    return sock


def free_ports(host: str) -> tuple[int, int]:
    with _reserve(host, 0) as first, _reserve(host, 0) as second:
        return first.getsockname()[1], second.getsockname()[1]


class RollfarmFarm:
    def __init__(self, site: Site, settings: Settings, where: Where | None) -> None:
        self._url: str | None = None
        self._reserved = []
        # If a port is in use, the farm will say so.
        with suppress(OSError):
            self._reserved = [_reserve(site.host, port) for port in (site.port, site.http_port)]
        self._workers = Workers(settings, where)
        self._lock, self._stopping = threading.Lock(), threading.Event()
        listen, http = site.address(site.port), site.address(site.http_port)
        env = {"ROLLFARM_TOKEN": site.token, "ROLLFARM_FARM_KEEP_EPISODES": "true"}
        if site.runtime:
            env["ROLLFARM_FARM_RUNTIME"] = site.runtime
        self._service = Service(
            "the farm",
            ["serve", "--no-worker", f"--listen={listen}", f"--http={http}", f"--out={site.out}"],
            env,
            {**settings.files(), "ROLLFARM_FARM_WORKER_TOKEN_FILE": settings.worker_token},
            on_line=self._hear,
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def progress(self) -> Progress:
        with self._lock:
            return Progress(self._url, self._service.failure, self._workers.failures())

    def stop(self) -> str | None:
        """Says what went wrong, if the farm could not finish its records."""
        self._stopping.set()
        # First, so that it records why its episodes end.
        self._service.stop()
        with self._lock:
            self._workers.stop()
        return self._service.failure

    def _hear(self, line: str) -> None:
        if greeting := re.fullmatch(r" *export ROLLFARM_URL=(\S+)", line):
            self._url = greeting[1]
        say(line)

    def _follow(self) -> None:
        while not self._stopping.wait(_FOLLOW_SECONDS):
            with self._lock:
                try:
                    if self._url and not self._stopping.is_set():
                        self._workers.follow_nodes(self._url)
                except Exception as error:
                    say(f"cannot follow the cluster's nodes, and will try again: {error!r}")
