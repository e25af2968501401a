"""Faults are met by the farm and the worker, so most of these tests use the cheapest runtime."""

import itertools
from contextlib import ExitStack, closing

import pytest

from harness.fleet import Fleet
from harness.small_disk import SmallDisk


@pytest.fixture
def small_disk(state_dir, tmp_path):
    """`small_disk()` mounts one. Name it before `fleet`, so that it outlasts what uses it."""
    numbers = itertools.count()
    with ExitStack() as disks:
        yield lambda: disks.enter_context(closing(SmallDisk(tmp_path / f"disk-{next(numbers)}")))


@pytest.fixture
def fleet(binary, state_dir, tmp_path):
    """`fleet(config)` starts a farm with no worker: see `harness.fleet.Fleet`."""
    with ExitStack() as fleets:

        def start(config=None, **options):
            started = Fleet(binary, tmp_path, state_dir, config, **options)
            return fleets.enter_context(closing(started))

        yield start
