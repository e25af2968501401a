"""Workers that die, or are cut off and come back."""

import os
import signal

import pytest

from harness import eventually, records
from harness.cable import Cable
from harness.rpc import checked_by, ending
from rollfarm.v1 import farm_pb2

CONNECTED = 'rollfarm_workers{state="ready"}'
DISCONNECTED = 'rollfarm_workers{state="disconnected"}'
LOST = ("farm_error", "worker_lost", None)


@pytest.fixture
def cabled(own_rpc, cli):
    """Starts a farm whose one worker is at the end of a cable."""
    cables = []

    def start(**config):
        rpc = own_rpc(args=["--no-worker"], **config)
        cables.append(Cable(rpc.server.url))
        env = {"ROLLFARM_TOKEN": rpc.server.token, "ROLLFARM_WORKER_RUNTIMES": "local"}
        cli.start("worker", "--url", cables[-1].url, env=env)
        rpc.await_metric(CONNECTED, 1)
        return rpc, cables[-1]

    yield start
    for cable in cables:
        cable.close()


def test_a_killed_worker_gives_farm_errors_and_is_replaced(own_rpc):
    rpc = own_rpc(farm={"worker_grace": "1h", "grade_retries": 0})
    idle, busy = (rpc.open(checked_by("true")).episode_id for _ in range(2))
    step = rpc.sh(busy, "touch begun; sleep 1000", wait=False)
    rpc.await_file(busy, "begun")
    grading = rpc.Grade(iter([farm_pb2.GradeRequest(task=checked_by("sleep 1000"))]))
    rpc.await_metric("rollfarm_running_episodes", 3)
    (worker,) = rpc.server.worker_pids()
    os.kill(worker, signal.SIGKILL)

    outcomes = [step.result().outcome, next(grading).outcome, rpc.verify(idle)]
    assert [ending(outcome) for outcome in outcomes] == [LOST] * 3
    assert ending(rpc.verify(rpc.open(checked_by("true")).episode_id))[2] == 1
    rpc.flush()
    rows = sorted((row["status"], row["reward"]) for row in records(rpc.server.out, "episodes"))
    assert rows == [*[("farm_error", None)] * 3, ("scored", 1)]


def test_a_worker_that_comes_back_loses_nothing_and_repeats_nothing(cabled):
    rpc, cable = cabled(farm={"worker_grace": "1h"})
    episode = rpc.open().episode_id
    running = rpc.sh(episode, "echo a >> log; until test -e go; do sleep 0.05; done", wait=False)
    rpc.await_file(episode, "log")
    cable.lose_replies = True
    unanswered = rpc.sh(episode, "echo b >> log; echo replied", wait=False)
    eventually(lambda: b"replied" in cable.lost)
    cable.unplug()
    rpc.await_metric(DISCONNECTED, 1)
    unsent = rpc.sh(episode, "echo c >> log; touch go", wait=False)
    cable.plug()

    assert unanswered.result().observation.stdout == b"replied\n"
    assert unsent.result().observation.exit_code == running.result().observation.exit_code == 0
    assert rpc.sh(episode, "cat log").observation.stdout == b"a\nb\nc\n"


def test_a_worker_that_stays_away_is_given_up_and_may_start_afresh(cabled):
    rpc, cable = cabled(farm={"worker_grace": "200ms"})
    episode = rpc.open(checked_by("true")).episode_id
    cable.unplug()
    assert ending(rpc.verify(episode)) == LOST
    cable.plug()
    assert ending(rpc.verify(rpc.open(checked_by("true")).episode_id))[2] == 1
    assert ending(rpc.verify(episode)) == LOST


def test_an_episode_from_a_snapshot_goes_to_the_worker_that_has_it(own_rpc):
    rpc = own_rpc(args=["--no-worker"])
    for name in "ab":
        worker = {"name": name, "runtimes": ["local"]}
        rpc.server.start_worker({"worker": worker})
    rpc.await_metric(CONNECTED, 2)
    parent = rpc.open(run="parent").episode_id
    snapshot = rpc.step(parent, {"snapshot": {}}).observation.snapshot_id
    request = farm_pb2.OpenEpisodeRequest(snapshot_id=snapshot, options={"run": "child"})
    children = [rpc.OpenEpisode(request).episode_id for _ in range(3)]
    stranger = rpc.open(run="stranger").episode_id
    for episode in [parent, *children, stranger]:
        rpc.close(episode)
    rpc.flush()
    rows = records(rpc.server.out, "episodes")
    runs = ["parent", "child", "stranger"]
    workers = {run: {row["worker"] for row in rows if row["run"] == run} for run in runs}
    assert workers["parent"] == workers["child"] != workers["stranger"]
