"""Whoever is killed, nothing of theirs stays on the machine, and nobody else's is touched."""

import subprocess
import sys

import pytest

from harness import ROOT, eventually, records
from harness.host import Footprint, Spinner, alive, frozen_slot, kill
from rollfarm import Limits, Task

# Too much for memory, so that its files are on disk.
ON_DISK = Task("on-disk", limits=Limits(memory="256MiB", disk="2GiB"))

CLIENT = """
import sys, rollfarm
sys.path.append(sys.argv.pop())
from harness.host import start_spinner
url, token, runtime = sys.argv[1:]
farm = rollfarm.connect(url, token=token, runtime=runtime)
episode = farm.episode(rollfarm.Task("test"))
print(episode.id, start_spinner(episode), flush=True)
sys.stdin.read()
"""


def busy_episode(server, runtime):
    episode = server.connect(runtime=runtime).episode(ON_DISK)
    assert episode.shell("mkdir -p /deep/er && echo x >/deep/er/file && chmod 0 /deep").text == ""
    episode.shell("sleep 1000 &")
    return episode


@pytest.mark.heavy
def test_the_episodes_of_a_killed_client_end_with_their_lease(serve, runtime):
    server = serve({"farm": {"lease": "3s"}, "worker": {"runtimes": [runtime]}})
    tests = ROOT / "python-client/tests"
    command = [sys.executable, "-c", CLIENT, server.url, server.token, runtime, tests]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        episode_id, word = client.stdout.readline().decode().split()
        spinner = Spinner(word, server)
        eventually(spinner.is_seen)
        client.kill()

    eventually(spinner.is_gone)
    farm = server.connect()
    (row,) = eventually(lambda: farm.flush() or records(server.out, "episodes"))
    assert (row["episode_id"], row["status"], row["reward"]) == (episode_id, "abandoned", None)


def test_a_worker_that_stops_leaves_nothing(serve, runtime):
    server = serve({"worker": {"runtimes": [runtime]}})
    worker = Footprint(*server.worker_pids())
    busy_episode(server, runtime)
    pids = worker.processes()
    assert pids and worker.everything()

    assert server.stop() == 0
    assert worker.everything() == []
    eventually(lambda: not alive(pids))


def test_a_killed_worker_is_swept_by_the_next_and_another_farm_is_untouched(
    serve, episode, runtime
):
    episode.shell("sleep 1000 &")
    server = serve(args=["--no-worker"])
    first = server.start_worker({"worker": {"runtimes": [runtime]}})
    eventually(lambda: server.describe().runtimes)
    worker = Footprint(first.pid)
    busy_episode(server, runtime)
    pids = worker.processes()

    first.kill()
    eventually(lambda: all(map(frozen_slot, alive(pids))))
    assert worker.everything()
    server.start_worker({"worker": {"runtimes": ["local"]}})
    eventually(lambda: not worker.everything() and not alive(pids))
    assert episode.shell("kill -0 $! && echo alive").stdout == b"alive\n"


def test_a_worker_killed_together_with_its_slots_is_swept_too(serve, cli, runtime):
    server = serve(args=["--no-worker"])
    first = server.start_worker({"worker": {"runtimes": [runtime]}})
    eventually(lambda: server.describe().runtimes)
    worker = Footprint(first.pid)
    busy_episode(server, runtime).pause()
    pids = worker.processes()

    kill([*pids, first.pid])
    first.process.wait()
    assert cli("doctor", env={"ROLLFARM_WORKER_RUNTIMES": "local"}).returncode == 0
    assert worker.everything() == []
    eventually(lambda: not alive(pids))


def test_a_killed_farm_leaves_nothing_once_the_grace_period_is_over(serve, runtime):
    server = serve({"worker": {"grace": "1s", "runtimes": [runtime]}})
    worker = Footprint(*server.worker_pids())
    busy_episode(server, runtime)
    pids = [worker.pid, *worker.processes()]

    server.kill()
    eventually(lambda: not alive(pids))
    assert worker.everything() == []
