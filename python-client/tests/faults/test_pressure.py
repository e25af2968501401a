"""A machine that runs short takes no more work, and what it spoils is not held against a policy.

The machine is a small cgroup around the worker, or a small disk under it.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import rollfarm
from harness import eventually
from harness.cap import Cap
from harness.gate import Gate
from harness.rpc import checked_by, ending
from rollfarm import Limits, Task, Verifier

MIB = 1 << 20
MEMORY, PIDS = 512 * MIB, 400
# Too much for memory, so that its files are on disk.
ON_DISK = Limits(memory="128MiB", disk="2GiB")
EXHAUSTED = ("farm_error", "machine_exhausted", None)
HOLD = {
    "memory": f"held = b'x' * {int(MEMORY * 0.55)}",
    "pids": "import threading as t; t.stack_size(1 << 16)\n"
    f"for _ in range({int(PIDS * 0.55)}): t.Thread(target=t.Event().wait, daemon=True).start()",
}


@pytest.fixture
def small_cap():
    """Name it before `fleet`, so that it outlasts what runs in it."""
    cap = Cap(MEMORY, PIDS)
    yield cap
    cap.remove()


@contextmanager
def neighbour(cap, code):
    """A program on the worker's machine that is none of the farm's."""
    command = cap.confine([sys.executable, "-c", f"{code}\nprint(flush=True); open(0).read()"])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield


def how(outcome):
    return outcome.status, outcome.end_reason, outcome.reward


def hog(mebibytes):
    return f"""python3 -c "b'x' * ({mebibytes} << 20)" """


@pytest.mark.parametrize("resource", ["memory", "pids", "disk"])
def test_admission_stops_under_pressure_and_resumes(small_cap, small_disk, fleet, resource):
    fleet = fleet()
    disk = small_disk() if resource == "disk" else None
    fleet.add("a", cap=small_cap, state=disk and disk.path / "state", reserve=0.5)
    rpc = fleet.rpc
    running = rpc.open(checked_by("true")).episode_id
    assert not fleet.workers()["a"].short_of

    with ExitStack() as pressure:
        if disk:
            disk.fill()
            pressure.callback(disk.make_room)
        else:
            pressure.enter_context(neighbour(small_cap, HOLD[resource]))
        eventually(lambda: fleet.workers()["a"].short_of == resource)
        waiting = [rpc.open(checked_by("true"), wait=False) for _ in range(3)]
        eventually(lambda: fleet.status().queued == 3)
        assert rpc.sh(running, "echo ok").observation.stdout == b"ok\n"
        assert (fleet.workers()["a"].episodes, fleet.status().queued) == (1, 3)

    episodes = [running, *(opening.result(60).episode_id for opening in waiting)]
    assert [ending(rpc.verify(episode))[2] for episode in episodes] == [1] * 4


@pytest.mark.parametrize("runtime", ["docker", "local"])
def test_running_out_of_memory_is_the_farms_error_only_below_the_episodes_own_limit(
    small_cap, fleet, runtime
):
    fleet = fleet({"worker": {"runtimes": [runtime]}})
    fleet.add("a", cap=small_cap)
    farm = fleet.server.connect()

    def in_step(limit):
        task = Task("test", limits=Limits(memory=limit), verifier=Verifier("test -e /done"))
        episode = farm.episode(task)
        assert episode.shell(f"{hog(600)} && touch /done").exit_code != 0
        return how(episode.verify())

    def in_verifier(limit):
        task = Task("test", limits=Limits(memory=limit), verifier=Verifier(hog(600)))
        return how(farm.episode(task).verify())

    for attempt in in_step, in_verifier:
        assert attempt("1GiB") == EXHAUSTED
        status, _, reward = attempt("64MiB")
        assert (status, reward) == ("scored", 0)


def test_a_grading_that_a_small_machine_cannot_bear_gets_its_reward_on_another(small_cap, fleet):
    fleet = fleet()
    fleet.add("small", cap=small_cap)
    gate = Gate()
    task = Task("test", verifier=Verifier(f"{gate.script}; {hog(600)}"))
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(fleet.server.connect().grade, [(task, "")])
        gate.await_arrivals()
        fleet.add("large")
        gate.open()
        gate.open()
        assert graded.result()[0].reward == 1
    rows = {row["worker"]: row["end_reason"] for row in fleet.rows("episodes")}
    assert rows == {"small": "machine_exhausted", "large": "completed"}


def test_running_out_of_processes_is_the_farms_error_only_below_the_episodes_own_limit(
    small_cap, fleet
):
    fleet = fleet()
    fleet.add("a", cap=small_cap)
    farm = fleet.server.connect()
    threads = f"""python3 -c "{HOLD["pids"]}" """
    check = Verifier(threads)
    greedy = farm.episode(Task("test", limits=Limits(pids=32), verifier=check))
    assert how(greedy.verify()) == ("scored", "completed", 0)

    correct = Task("test", limits=Limits(pids=PIDS), verifier=check)
    assert farm.episode(correct).verify().reward == 1
    with neighbour(small_cap, HOLD["pids"]):
        assert how(farm.episode(correct).verify()) == EXHAUSTED


def test_a_full_disk_is_the_farms_error_only_below_the_episodes_own_limit(small_disk, fleet):
    fleet, disk = fleet(), small_disk()
    fleet.add("a", state=disk.path / "state")
    farm, check = fleet.server.connect(), Verifier("test -e /done")
    write = "head -c 80000000 /dev/zero >/big && touch /done"

    greedy = farm.episode(Task("test", limits=Limits(memory="64MiB", disk="40MiB"), verifier=check))
    assert greedy.shell(write).exit_code != 0
    outcome = greedy.verify()
    assert (outcome.status, outcome.reward) == ("scored", 0)

    task = Task("test", limits=ON_DISK, verifier=check)
    correct = farm.episode(task)
    disk.fill()
    assert correct.shell(write).exit_code != 0
    assert how(correct.verify()) == EXHAUSTED

    disk.make_room()
    later = farm.episode(task)
    assert later.shell(write).exit_code == 0
    assert later.verify().reward == 1


def test_a_set_up_that_the_machine_cannot_bear_is_not_the_tasks_error(small_cap, fleet):
    fleet = fleet()
    fleet.add("a", cap=small_cap)
    with pytest.raises(rollfarm.EpisodeEnded) as ended:
        fleet.server.connect().episode(Task("test", setup=hog(600)))
    assert how(ended.value.outcome) == EXHAUSTED
