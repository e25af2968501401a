"""A farm that a test, or the tool that it runs, can make fail."""

import secrets
from contextlib import closing

import pytest

from harness.cable import Cable


@pytest.fixture
def frail(serve, state_dir):
    """It gives a lost worker's episodes up soon. `frail.reach` holds the variables that lead to
    it, and WORKER, the id of its worker's process."""
    farm = {"worker_grace": "1s", "redial": "1s"}
    server = serve({"farm": farm, "worker": {"runtimes": ["local"]}})
    [worker] = server.worker_pids()
    with closing(Cable(server.url, f"{state_dir}/{secrets.token_hex(4)}")) as cable:
        server.reach = {"ROLLFARM_URL": cable.url, "ROLLFARM_TOKEN": server.token, "WORKER": worker}
        yield server
