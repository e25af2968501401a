import sys
from contextlib import closing

import pytest

from harness import records
from harness.processes import Server


@pytest.fixture(scope="session")
def gym_config():
    return {"images": {"python": sys.executable}}


@pytest.fixture(scope="session")
def gym_server(binary, state_dir, tmp_path_factory, gym_config):
    with closing(Server(binary, tmp_path_factory.mktemp("gym"), gym_config)) as shared:
        yield shared.wait_until_ready()


@pytest.fixture
def farm(gym_server):
    with gym_server.connect(runtime="local") as client:
        yield client


@pytest.fixture
def recorded(gym_server, farm):
    """The episodes that a sandbox has had, each with its steps as `rows`."""

    def read(sandbox_id, server=gym_server):
        server.connect().flush()
        episodes = [it for it in records(server.out, "episodes") if it["parent_id"] == sandbox_id]
        steps = sorted(records(server.out, "steps"), key=lambda row: row["index"])
        for episode in episodes:
            episode["rows"] = [row for row in steps if row["episode_id"] == episode["episode_id"]]
        return sorted(episodes, key=lambda it: (it["metadata"], it["attempt"]))

    return read
