"""A port inside a sandbox can be reached from the client."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from rollfarm import Task

# Answers only once its client has closed its half.
REVERSER = """
import socketserver
class Reverse(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read()[::-1])
class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 64
server = Server(("127.0.0.1", 7000), Reverse)
open("/tmp/listening", "w").close()
server.serve_forever()
"""


@pytest.fixture
def listening(episode):
    episode.write("/tmp/reverser.py", REVERSER)
    episode.shell("python3 /tmp/reverser.py &")
    eventually(lambda: episode.exec(["test", "-e", "/tmp/listening"]).exit_code == 0)
    return episode


def connect(forward):
    return socket.create_connection(("127.0.0.1", forward.port), timeout=120)


def until_closed(connection):
    try:
        return connection.makefile("rb").read()
    except ConnectionResetError:
        return b""


def exchange(forward, data):
    with connect(forward) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return until_closed(connection)


def test_connections_at_once_each_carry_their_own_bytes(listening):
    messages = [random.Random(n).randbytes(n * 300_000 + 1) for n in range(6)]
    with listening.forward(7000) as forward, ThreadPoolExecutor(6) as threads:
        same = threads.map(lambda data: exchange(forward, data) == data[::-1], messages)
        assert list(same) == [True] * 6


def test_a_port_where_nothing_listens_closes_the_connection(listening):
    with listening.forward(7001) as forward, connect(forward) as connection:
        assert until_closed(connection) == b""
    assert listening.shell("echo ok").stdout == b"ok\n"


def test_a_forward_reaches_only_its_own_sandbox(listening, farm):
    with (
        farm.episode(Task(id="other")) as other,
        other.forward(7000) as forward,
        connect(forward) as connection,
    ):
        assert until_closed(connection) == b""


def test_the_end_of_the_episode_closes_its_connections(listening):
    with listening.forward(7000) as forward, connect(forward) as held:
        assert exchange(forward, b"ab") == b"ba"
        listening.close()
        assert until_closed(held) == b""
