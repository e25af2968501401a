"""`rollfarm.ray` on a real cluster of three nodes. test_ray.py runs this with no route out."""

import asyncio
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import rollfarm
import rollfarm.ray
from harness import eventually, records
from harness.host import Footprint, alive, kill
from harness.ray_cluster import HEAD, Cluster, unroutable
from rollfarm import Task, Verifier

PATIENCE = 240
NOTE = Task("note", verifier=Verifier(command="grep -q kept /tmp/note"))


@pytest.fixture(scope="module")
def whole_cluster(state_dir):
    with ExitStack() as stack:
        cluster = Cluster(state_dir, Path(ray.__file__).parents[1])
        stack.callback(cluster.close)
        cluster.add_nodes(1)
        ray.init(cluster.address, _node_ip_address=HEAD)
        stack.callback(ray.shutdown)
        yield cluster


@pytest.fixture
def cluster(whole_cluster):
    """After each test, nothing of rollfarm's runs, and nothing has tried to leave the network."""
    whole_cluster.add_nodes(3 - len(whole_cluster.nodes))
    names = {node.name for node in whole_cluster.nodes}
    eventually(lambda: set(node_ids()) == names, PATIENCE)
    assert not looked_outside(whole_cluster)
    yield whole_cluster
    eventually(lambda: not ours(whole_cluster), PATIENCE)
    assert not looked_outside(whole_cluster)


def looked_outside(cluster):
    return {node.name: count for node in cluster.nodes if (count := unroutable(node.process.pid))}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rollouts"


@pytest.fixture
def start(cluster, out):
    with ExitStack() as handles:
        yield lambda **options: handles.enter_context(rollfarm.ray.start(out=out, **options))


def node_ids():
    return {node["NodeManagerHostname"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}


def on(node, function):
    strategy = NodeAffinitySchedulingStrategy(node_ids()[node.name], soft=False)
    return ray.remote(function).options(scheduling_strategy=strategy)


def only(node):
    return lambda row, name=node.name: row["NodeManagerHostname"] == name


def ours(cluster):
    words = os.environ["ROLLFARM_BINARY"], "ray::Rollfarm", str(Path(rollfarm.ray.__file__).parent)
    return [pid for node in cluster.nodes for word in words for pid in node.processes(word)]


def worker_pid(node):
    (pid,) = node.processes("--url=")
    return pid


def command(handle, *args, token=None):
    env = {**os.environ, "ROLLFARM_URL": handle.url, "ROLLFARM_TOKEN": token or handle.token}
    program = os.environ["ROLLFARM_BINARY"]
    return subprocess.run([program, *args], env=env, capture_output=True, text=True, timeout=120)


def status(handle):
    return json.loads(command(handle, "status", "--json").stdout or '{"workers": []}')


def ready(handle):
    """The workers that take episodes, by their hosts' names."""
    workers = status(handle)["workers"]
    return {row["name"].partition("-")[0]: row for row in workers if row["state"] == "ready"}


def scored(handle):
    headers = {"Authorization": f"Bearer {handle.token}"}
    request = urllib.request.Request(f"{handle.http_url}/metrics", headers=headers)
    with urllib.request.urlopen(request) as response:
        lines = response.read().decode().splitlines()
    name = 'rollfarm_episodes_total{status="scored"}'
    return sum(float(line.split()[1]) for line in lines if line.startswith(name))


def works(handle):
    with handle.connect() as farm, farm.episode(NOTE) as episode:
        episode.write("/tmp/note", "kept")
        return episode.verify().reward == 1


def test_humaneval_scores_164_while_a_node_is_killed(cluster, start, out, humaneval):
    handle = start(config={"worker": {"max_grades": 2}, "farm": {"worker_grace": "10s"}})
    head, caller, victim = cluster.nodes
    assert set(ready(handle)) == {head.name, caller.name, victim.name}
    victims_name, pid = ready(handle)[victim.name]["name"], worker_pid(victim)

    def grade(handle, run):
        with handle.connect() as farm:
            tasks = rollfarm.load_tasks(humaneval)
            return farm.grade([(task, task.solution.answer) for task in tasks], run=run)

    # On a busy machine a run can be over before the test has looked. Then it takes another.
    for number in itertools.count():
        assert number < 5, "no run was caught in the middle"
        run = f"run-{number}"
        grading = on(caller, grade).remote(handle, run)
        eventually(lambda goal=164 * number + 30: scored(handle) >= goal, PATIENCE)
        os.kill(pid, signal.SIGSTOP)
        if status(handle)["queued"] and ready(handle)[victim.name]["grades"]:
            break
        os.kill(pid, signal.SIGCONT)
        ray.get(grading)
    assert not looked_outside(cluster)
    victim.kill()

    outcomes = ray.get(grading)
    assert [(o.status, o.reward) for o in outcomes] == [("scored", 1)] * 164
    eventually(lambda: len(status(handle)["workers"]) == 2)
    handle.close()

    rows = [row for row in records(out, "episodes") if row["run"] == run]
    passed = [row for row in rows if row["status"] == "scored"]
    lost = {row["episode_id"]: row for row in rows if row["status"] != "scored"}
    assert sorted(row["episode_id"] for row in passed) == sorted(o.episode_id for o in outcomes)
    assert len({row["worker"] for row in passed}) == 3
    assert {(r["worker"], r["status"], r["end_reason"], r["reward"]) for r in lost.values()} == {
        (victims_name, "farm_error", "worker_lost", None)
    }
    retries = [row for row in passed if row["retry_of"]]
    assert sorted(row["retry_of"] for row in retries) == sorted(lost)
    for row in retries:
        assert row["task_id"] == lost[row["retry_of"]]["task_id"] and row["worker"] != victims_name
    print(f"{len(passed)} of 164 passed; {len(lost)} were lost and graded again")


def test_a_node_that_joins_later_gets_a_worker(cluster, start, out):
    known = {node.name for node in cluster.nodes}
    handle = start(where=lambda row: row["NodeManagerHostname"] not in known)
    assert ready(handle) == {}
    (late,) = cluster.add_nodes(1)
    assert list(eventually(lambda: ready(handle), PATIENCE)) == [late.name]
    assert works(handle)
    handle.close()
    assert records(out, "episodes")[0]["worker"].startswith(f"{late.name}-")
    late.kill()


def test_tasks_and_actors_on_other_nodes_get_clients_from_the_handle(cluster, start):
    handle = start(where=only(cluster.nodes[0]))

    def task(handle):
        with handle, handle.connect() as farm, farm.episode(Task("t")) as episode:
            return socket.gethostname(), episode.shell("echo task").text

    class Actor:
        async def play(self, handle):
            async with handle.connect_aio() as farm, farm.episode(Task("t")) as episode:
                return socket.gethostname(), (await episode.shell("echo actor")).text

    _, second, third = cluster.nodes
    assert ray.get(on(second, task).remote(handle)) == (second.name, "task\n")
    actor = on(third, Actor).remote()
    assert ray.get(actor.play.remote(handle)) == (third.name, "actor\n")
    copy = pickle.loads(pickle.dumps(handle))
    copy.close()
    assert works(copy)
    assert handle.token not in repr(handle)


def test_the_tokens_of_clients_and_workers_open_only_their_own_doors(cluster, start):
    node = cluster.nodes[1]
    handle = start(where=only(node))
    assert handle.url.startswith(f"http://{HEAD}:")
    variables = Path(f"/proc/{worker_pid(node)}/environ").read_text()
    token = dict(line.split("=", 1) for line in variables.split("\0") if line)["ROLLFARM_TOKEN"]
    assert handle.token not in variables
    with pytest.raises(rollfarm.Refused, match="UNAUTHENTICATED"):
        rollfarm.connect(handle.url, token=token)
    assert "refused this worker" in command(handle, "worker").stderr


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_episodes_outlive_a_farm_that_dies(cluster, start, out, how):
    handle = start(where=only(cluster.nodes[1]))
    with handle.connect() as farm, farm.episode(NOTE) as episode:
        episode.shell("word=kept")
        (pid,) = cluster.nodes[0].processes("--no-worker")
        os.kill(pid, how)
        eventually(lambda: not alive([pid]))
        handle.connect().close()
        episode.shell("echo $word >/tmp/note")
        assert episode.verify().reward == 1
    handle.close()
    assert [(row["episode_id"], row["reward"]) for row in records(out, "episodes")] == [
        (episode.id, 1)
    ]


@pytest.mark.parametrize("part", ["--url=", "keeper", "ray::RollfarmWorker"])
def test_a_worker_is_cleared_away_and_replaced_whatever_part_is_killed(cluster, start, part):
    node = cluster.nodes[1]
    handle = start(where=only(node), config={"farm": {"worker_grace": "10s"}})
    with handle.connect() as farm:
        episode = farm.episode(NOTE)
        old = Footprint(worker_pid(node))
        pids = [old.pid, *old.processes()]
        (pid,) = node.processes(rollfarm.ray._keeper.__file__ if part == "keeper" else part)
        kill([pid])
        eventually(lambda: not alive(pids) and not old.everything(), PATIENCE)
        assert episode.verify().status == "farm_error"
    assert works(handle)


def test_a_drained_worker_stays_away(cluster, start, capfd):
    handle = start()
    node = cluster.nodes[1]
    name = ready(handle)[node.name]["name"]
    assert command(handle, "drain", name, "--wait").returncode == 0
    eventually(lambda: "is not started again" in capfd.readouterr().err, PATIENCE)
    assert node.processes("--url=") == [] and len(ready(handle)) == 2


@pytest.mark.parametrize("how", ["close", "ray.kill"])
def test_nothing_is_left_and_the_records_are_whole(cluster, start, out, how):
    handle = start()
    with handle.connect() as farm:
        episodes = [farm.episode(NOTE) for _ in range(3)]
        footprints = [Footprint(worker_pid(node)) for node in cluster.nodes]
        pids = [pid for each in footprints for pid in [each.pid, *each.processes()]]
        pids += cluster.nodes[0].processes("--no-worker")
        if how == "close":
            handle.close()
        else:
            ray.kill(ray.get_actor(handle.name, "rollfarm"))
            eventually(lambda: not ours(cluster), PATIENCE)
        assert alive(pids) == []
        assert [each.everything() for each in footprints] == [[], [], []]
    assert {(row["episode_id"], row["status"]) for row in records(out, "episodes")} == {
        (episode.id, "farm_error") for episode in episodes
    }
    with pytest.raises(rollfarm.Unreachable, match="was closed"):
        handle.connect()
    with pytest.raises(rollfarm.Unreachable, match="was closed"):
        asyncio.run(handle.connect_aio())


def test_a_farm_whose_actor_crashes_comes_back_at_the_same_address(cluster, start):
    home = cluster.nodes[1]
    handle = start(node=node_ids()[home.name], where=only(cluster.nodes[2]))
    assert handle.url.startswith(f"http://{home.address}:")
    old = [*home.processes("--no-worker"), worker_pid(cluster.nodes[2])]
    kill(home.processes("ray::RollfarmFarm"))
    eventually(lambda: not alive(old), PATIENCE)
    assert works(handle)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_farm_ends_with_the_driver_that_started_it(cluster, out, ending):
    script = f"""
import os, ray, rollfarm.ray
ray.init({cluster.address!r}, _node_ip_address={HEAD!r})
farm = rollfarm.ray.start(out={str(out)!r}).connect()
print(farm.episode(rollfarm.Task("t")).shell("echo started").text, flush=True)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script], env=cluster.env, capture_output=True)
    assert b"started" in done.stdout, done.stderr
    eventually(lambda: not ours(cluster), PATIENCE)
    assert len(records(out, "episodes")) == 1


def test_a_config_file_reaches_every_node(start, tmp_path):
    (tmp_path / "farm.toml").write_text("[worker]\nmax_episodes = 7\n")
    handle = start(config=tmp_path / "farm.toml", port=7440, http_port=7441)
    assert (handle.url, handle.http_url) == (f"http://{HEAD}:7440", f"http://{HEAD}:7441")
    assert [row["max_episodes"] for row in ready(handle).values()] == [7, 7, 7]


def test_a_start_that_fails_says_why(cluster, start):
    with pytest.raises(rollfarm.Unreachable, match=r"(?s)the farm exited with .*leese"):
        start(config={"farm": {"leese": "1s"}})
    with socket.create_server((HEAD, 0)) as taken:
        with pytest.raises(rollfarm.Unreachable, match="cannot listen on"):
            start(port=taken.getsockname()[1])
    with pytest.raises(rollfarm.Unreachable, match=r"(?s)the worker node\d+-\w+ exited .*refused"):
        start(config={"farm": {"weakest_runtime": "gvisor"}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": 70000}, "port must be a number"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"where": "node1"}, "where must be a function"),
        ({"node": "node1"}, "NodeID of a live node"),
        ({"config": "/missing.toml"}, "cannot read the config file"),
        ({"config": {"farm": {"lease": None}}}, r"config\['farm'\]\['lease'\] must be"),
    ],
)
def test_bad_arguments_are_named(start, options, message):
    with pytest.raises(rollfarm.InvalidInput, match=message):
        start(**options)


def test_start_does_not_start_ray(cluster):
    script = "import rollfarm.ray; rollfarm.ray.start()"
    done = subprocess.run([sys.executable, "-c", script], env=cluster.env, capture_output=True)
    assert b"call ray.init() first" in done.stderr
