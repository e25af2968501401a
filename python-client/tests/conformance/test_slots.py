"""The pool: slots are started, replaced and stopped, and what it hands out is alive."""

import re
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import rollfarm
from harness import eventually
from harness.host import Footprint, alive, descendants, kill, thaw
from rollfarm import Task, Verifier

TASK = Task("test", verifier=Verifier(command="true"))


def metric(server, name):
    headers = {"Authorization": f"Bearer {server.token}"}
    request = urllib.request.Request(f"{server.http}/metrics", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def start(serve, runtime, **pool):
    server = serve({"worker": {"runtimes": [runtime]}, "pool": pool})
    return server, server.connect(), Footprint(*server.worker_pids())


def test_a_killed_slot_is_replaced_and_its_episodes_are_farm_errors(serve, runtime):
    _, farm, worker = start(serve, runtime)
    stepping, verifying = farm.episode(TASK), farm.episode(TASK)
    pids = worker.processes()
    kill(pids)
    eventually(lambda: thaw(pids) or not alive(pids))

    with pytest.raises(rollfarm.EpisodeEnded) as ended:
        stepping.exec(["true"])
    for outcome in ended.value.outcome, verifying.verify():
        assert (outcome.status, outcome.end_reason) == ("farm_error", "slot_lost")
        assert outcome.reward is None
    assert farm.episode(TASK).verify().reward == 1


def test_slots_grow_with_demand_and_go_when_idle(serve, runtime):
    _, farm, worker = start(serve, runtime, sandboxes_per_slot=2, idle_timeout="1s")
    with ExitStack() as episodes:
        opened = [episodes.enter_context(farm.episode(TASK)) for _ in range(5)]
        assert len(worker.slots()) >= 3
        assert [episode.exec(["true"]).exit_code for episode in opened] == [0] * 5
    eventually(lambda: not worker.slots())
    assert worker.everything() == [worker.folder]
    assert farm.episode(TASK).verify().reward == 1


def test_a_sandbox_made_ahead_is_used_unless_it_has_died(serve, runtime):
    server, farm, worker = start(serve, runtime)
    for _ in range(2):
        farm.episode(TASK).close()
    eventually(lambda: metric(server, "rollfarm_ready_sandboxes") == 1)
    farm.episode(TASK).close()
    eventually(lambda: metric(server, "rollfarm_pool_hits") == 1)

    eventually(lambda: metric(server, "rollfarm_ready_sandboxes") == 1)
    # Where the host cannot see into a slot, the slot has to die with it.
    pids = worker.processes()
    kill(list(filter(is_an_unused_sandbox, pids)) or pids)
    eventually(lambda: thaw(pids) or metric(server, "rollfarm_ready_sandboxes") == 0)
    assert farm.episode(TASK).verify().reward == 1


def is_an_unused_sandbox(pid):
    """The only process of its pid namespace."""
    with suppress(OSError):
        is_first = re.search(r"^NSpid:.*\t1$", Path(f"/proc/{pid}/status").read_text(), re.M)
        return is_first and not descendants(pid)
