"""A grading that the farm has failed is done again, elsewhere if it can be."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from harness.gate import Gate
from harness.host import Footprint, kill
from rollfarm import Task, Verifier


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def history(fleet):
    rows = sorted(fleet.rows("episodes"), key=lambda row: row["queued_at"])
    assert [row["retry_of"] for row in rows] == [None, *(row["episode_id"] for row in rows[:-1])]
    return [(row["worker"], row["end_reason"], row["reward"]) for row in rows]


def kill_slots(worker, gate):
    pids = gate.await_arrivals()
    kill(Footprint(worker.pid).processes())
    eventually(lambda: gate.waiting() != pids)


@pytest.mark.parametrize("end_reason", ["worker_lost", "slot_lost"])
def test_a_failed_grading_is_retried_on_another_worker(fleet, threads, end_reason):
    fleet = fleet({"farm": {"worker_grace": "200ms"}})
    first, gate = fleet.add("first"), Gate()
    task = Task("test", verifier=Verifier(f"{gate.script}; grep -q right solution.py"))
    graded = threads.submit(fleet.server.connect().grade, [(task, "right")])
    pids = gate.await_arrivals()
    fleet.add("second")
    if end_reason == "worker_lost":
        first.kill()
    else:
        kill_slots(first, gate)
    eventually(lambda: gate.waiting() != pids)
    gate.open()

    (outcome,) = graded.result()
    assert (outcome.reward, fleet.worker_of(outcome.episode_id)) == (1, "second")
    assert history(fleet) == [("first", end_reason, None), ("second", "completed", 1)]


def test_a_grading_that_keeps_failing_is_given_up_with_no_reward(fleet, threads):
    fleet = fleet({"farm": {"grade_retries": 1}})
    only, gate = fleet.add("only"), Gate()
    task = Task("test", verifier=Verifier(gate.script))
    graded = threads.submit(fleet.server.connect().grade, [(task, "")])
    for _ in range(2):
        kill_slots(only, gate)

    assert [(outcome.status, outcome.reward) for outcome in graded.result()] == [
        ("farm_error", None)
    ]
    assert history(fleet) == [("only", "slot_lost", None)] * 2
