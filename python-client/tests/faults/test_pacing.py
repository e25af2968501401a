"""Load does not turn a correct answer into a timeout, and does not spare a wrong one."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfarm import Task, Verifier

CROWD = 12
CPU_SECONDS, TIMEOUT = 0.4, 1.5
# It prints how long it took by the clock.
WORK = f"""python3 -S -c "
import time
began = time.monotonic()
while time.process_time() < {CPU_SECONDS}: pass
print(time.monotonic() - began)"
"""


def checked_by(command):
    return Task("test", verifier=Verifier(command, timeout=TIMEOUT))


@pytest.fixture
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("way", ["verify", "grade"])
def test_a_crowd_on_one_core_times_out_only_those_that_spin_or_sleep(fleet, one_core, way):
    fleet = fleet()
    fleet.add("a", max_grades=CROWD + 2)
    farm = fleet.server.connect()
    tasks = [*map(checked_by, ["while :; do :; done", "sleep 1000", *[WORK] * CROWD])]
    if way == "grade":
        outcomes = farm.grade([(task, "") for task in tasks])
    else:
        episodes = [farm.episode(task) for task in tasks]
        with ThreadPoolExecutor(len(tasks)) as threads:
            outcomes = list(threads.map(lambda episode: episode.verify(), episodes))

    endings = [(outcome.end_reason, outcome.reward) for outcome in outcomes]
    assert endings == [("verifier_timeout", 0)] * 2 + [("completed", 1)] * CROWD
    assert max(float(outcome.output) for outcome in outcomes[2:]) > TIMEOUT, "there was no load"


def test_verifiers_take_turns_and_the_wait_is_not_counted(fleet):
    fleet = fleet()
    fleet.add("a", max_grades=1)
    farm = fleet.server.connect()
    episodes = [farm.episode(checked_by(WORK)) for _ in range(6)]
    with ThreadPoolExecutor(len(episodes)) as threads:
        assert list(threads.map(lambda episode: episode.verify().reward, episodes)) == [1] * 6
    # Even with cores to spare, a turn is kept for a second.
    starts = sorted(row["started_at"].timestamp() for row in fleet.rows("steps"))
    assert starts[-1] - starts[0] > TIMEOUT
