"""A worker keeps its episodes through a broken connection, but not for ever."""

import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness import eventually
from harness.host import processes
from rollfarm import EpisodeEnded, Task

TASK = Task(id="session")


class Wire:
    """A TCP relay to a farm, which a test can cut, or make lose what the worker sends."""

    def __init__(self, url):
        self.farm = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets, self.lost = [], b""
        self.up, self.lossy = True, False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                worker, _ = self.listener.accept()
                if not self.up:
                    worker.close()
                    continue
                farm = socket.create_connection(self.farm)
                self.sockets += [worker, farm]
                for ends in ((worker, farm, True), (farm, worker, False)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink, from_worker):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if from_worker and self.lossy:
                    self.lost += data
                else:
                    sink.sendall(data)

    def cut(self):
        self.up = False
        while self.sockets:
            with suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.up, self.lossy = True, False


@pytest.fixture
def wired(serve, cli):
    """Starts a farm, and a worker that reaches it through a `Wire`."""
    wires = []

    def start(config=None, **env):
        server = serve(config, args=["--no-worker"])
        wires.append(Wire(server.url))
        cli.start("worker", "--url", wires[-1].url, env={"ROLLFARM_TOKEN": server.token, **env})
        eventually(lambda: server.describe().runtimes, timeout=120)
        return server.connect(), wires[-1]

    yield start
    for wire in wires:
        wire.listener.shutdown(socket.SHUT_RDWR)
        wire.listener.close()


def start_marked_process(episode):
    marker = f"1000.{uuid.uuid4().int % 10**9}"
    episode.shell(f"sleep {marker} &")
    eventually(lambda: processes(marker))
    return marker


def test_a_step_whose_reply_is_lost_is_answered_and_not_repeated(wired):
    farm, wire = wired()
    with farm.episode(TASK) as episode, ThreadPoolExecutor(1) as threads:
        wire.lossy = True
        step = threads.submit(episode.shell, "runs=$((runs + 1)); echo run number $runs")
        eventually(lambda: b"run number 1" in wire.lost)
        wire.cut()
        wire.mend()
        assert step.result().stdout == b"run number 1\n"
        assert episode.shell("echo $runs").stdout == b"1\n"
        episode.write("/tmp/streamed", b"x")
        assert episode.read("/tmp/streamed") == b"x"


def test_a_worker_ends_its_episodes_after_the_grace_period_and_can_join_again(wired):
    farm, wire = wired({"farm": {"worker_grace": "3s"}}, ROLLFARM_WORKER_GRACE="1s")
    episode = farm.episode(TASK)
    marker = start_marked_process(episode)
    wire.cut()
    eventually(lambda: not processes(marker))
    outcome = episode.verify()
    assert (outcome.status, outcome.reward) == ("farm_error", None)
    wire.mend()
    with farm.episode(TASK) as episode:
        assert episode.shell("echo ok").stdout == b"ok\n"


def test_a_worker_that_the_farm_has_given_up_ends_its_episodes_on_its_return(wired):
    farm, wire = wired({"farm": {"worker_grace": "1s"}}, ROLLFARM_WORKER_GRACE="1h")
    episode = farm.episode(TASK)
    marker = start_marked_process(episode)
    wire.cut()
    with pytest.raises(EpisodeEnded, match="worker_lost"):
        episode.shell("true")
    assert processes(marker)
    wire.mend()
    eventually(lambda: not processes(marker))
    with farm.episode(TASK) as episode:
        assert episode.shell("echo ok").stdout == b"ok\n"


def test_a_wrong_token_ends_the_worker_with_advice(server, cli):
    result = cli("worker", "--url", server.url, env={"ROLLFARM_TOKEN": "wrong"})
    assert result.returncode == 1
    assert "refused this worker" in result.stderr and "ROLLFARM_TOKEN" in result.stderr
