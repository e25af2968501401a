from contextlib import closing

import pytest

from harness.registry import Hub


@pytest.fixture
def hub():
    with closing(Hub()) as started:
        yield started


@pytest.fixture
def puller(store, tmp_path):
    """A `store` that may pull, and has neither Docker nor this user's credentials."""
    store.env |= {
        "ROLLFARM_IMAGES_PULL": "true",
        "DOCKER_CONFIG": tmp_path / "docker",
        "DOCKER_HOST": f"unix://{tmp_path}/absent.sock",
    }
    return store
