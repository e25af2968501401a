"""The farm's own behaviour is the same on every runtime, so these tests use the cheapest."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from harness.processes import Server
from harness.rpc import Rpc


def on_local(config):
    return {**config, "worker": {"runtimes": ["local"], **config.get("worker", {})}}


@pytest.fixture(scope="session")
def local_server(binary, state_dir, tmp_path_factory):
    with closing(Server(binary, tmp_path_factory.mktemp("local"), on_local({}))) as shared:
        yield shared.wait_until_ready()


@pytest.fixture
def rpc(local_server):
    """A bare client of a farm that tests share."""
    client = Rpc(local_server)
    with client.channel:
        yield client


@pytest.fixture
def pool():
    """Threads for calls that wait. Those still waiting end when their client is closed."""
    threads = ThreadPoolExecutor(32)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture
def own_rpc(serve):
    """`own_rpc(farm={"lease": "1s"})` is a bare client of a new farm with those settings."""

    def start(*, args=(), like=None, **config):
        client = Rpc(serve(on_local(config), args=args, like=like))
        channels.enter_context(client.channel)
        return client

    with ExitStack() as channels:
        yield start
