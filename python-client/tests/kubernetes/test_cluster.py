"""The Helm chart on a real kubelet, with an image made from its recipe."""

import os
import secrets
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import rollfarm
from harness import chart, eventually, records
from harness.adapter import Adapter, scrape
from harness.chart import WAIT, Release
from harness.cluster import Cluster, cgroups
from harness.host import alive, descendants, processes
from rollfarm import Limits, Task, Verifier

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NOTE = Task("note", verifier=Verifier("grep -qx kept /tmp/note"))
FORCE = "--force", "--grace-period=0"
PATIENCE = 300


@pytest.fixture(scope="module")
def image(binary):
    return chart.image(binary)


@pytest.fixture(scope="module")
def cluster(image):
    with closing(Cluster()) as made:
        yield made.start(image[1])


@pytest.fixture
def install(cluster, image, monkeypatch):
    """Installs the chart. The test's own connections are then made from the node."""
    connect, releases = socket.create_connection, {}

    def connect_from_node(address, *args):
        return cluster.inside(connect, (releases[address[0]].address, address[1]), *args)

    def start(values=None, *, name="rollfarm", **options):
        release = undo.enter_context(closing(Release(cluster, image[0], name)))
        undo.callback(lambda: print(release.report()))
        releases[release.host] = release
        return release.install(values, **options)

    monkeypatch.setattr(socket, "create_connection", connect_from_node)
    with ExitStack() as undo:
        yield start


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def name_of(pod):
    return pod["metadata"]["name"]


def worker_pid(release, pod):
    (pid,) = set(processes("worker")) & set(release.cluster.processes(pod))
    return pid


def noted(farm, **options):
    episode = farm.episode(NOTE, **options)
    assert episode.shell("word=kept").exit_code == 0
    return episode


def finish(episode):
    """Only the shell that `noted` used can pass."""
    episode.shell("echo $word > /tmp/note")
    return episode.verify().reward


def grade_humaneval(release, humaneval, background, interrupt):
    """Calls `interrupt` with a worker's pod, stopped in mid-grading. Returns the run's records."""
    farm, tasks = release.connect(), rollfarm.load_tasks(humaneval)
    pod, read = release.worker_pods()[0], scrape(release, release.service_monitor())
    pid = worker_pid(release, pod)
    grading = background(farm.grade, [(task, task.solution.answer) for task in tasks], run="eval")
    eventually(lambda: int(read()['rollfarm_episodes_total{status="scored"}']) >= 10, PATIENCE)
    os.kill(pid, signal.SIGSTOP)
    assert release.workers()[name_of(pod)]["grades"] > 0
    interrupt(name_of(pod), pid)
    assert [outcome.reward for outcome in grading.result(PATIENCE)] == [1] * 164
    farm.flush()
    rows = [row for row in records(release.out, "episodes") if row["run"] == "eval"]
    scored = Counter(row["task_id"] for row in rows if row["status"] == "scored")
    assert scored == Counter(task.id for task in tasks)
    eventually(lambda: not release.cluster.processes(pod), PATIENCE)
    release.kubectl("rollout", "status", "deployment/rollfarm-worker", WAIT)
    return rows


def test_humaneval_is_all_right_and_nothing_fails_while_a_worker_pod_is_deleted(
    install, humaneval, background
):
    release = install({"worker": {"replicas": 2}})

    def delete(pod, pid):
        release.kubectl("delete", "pod", pod, "--wait=false")
        eventually(lambda: is_pending(signal.SIGTERM, pid))
        os.kill(pid, signal.SIGCONT)

    assert len(grade_humaneval(release, humaneval, background, delete)) == 164


def is_pending(number, pid):
    mask = Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def test_humaneval_is_all_right_while_a_worker_pod_is_deleted_by_force(
    install, humaneval, background
):
    release = install({"worker": {"replicas": 2}})

    def delete(pod, _):
        release.kubectl("delete", "pod", pod, *FORCE)

    rows = grade_humaneval(release, humaneval, background, delete)
    lost = {row["episode_id"]: row["reward"] for row in rows if row["status"] == "farm_error"}
    assert set(lost.values()) == {None}
    assert set(lost) == {row["retry_of"] for row in rows if row["retry_of"]}


def test_a_deleted_worker_pod_stays_until_its_episodes_have_finished(install):
    release = install()
    farm, (pod,) = release.connect(), release.worker_pods()
    episode = noted(farm)
    release.kubectl("delete", "pod", name_of(pod), "--wait=false")
    eventually(lambda: release.workers()[name_of(pod)]["state"] == "draining")
    later = noted(farm)
    assert release.workers()[name_of(pod)]["episodes"] == 1
    assert finish(episode) == 1
    release.kubectl("wait", "--for=delete", "pod", name_of(pod), WAIT)
    assert finish(later) == 1


@pytest.mark.parametrize("how", [(), FORCE], ids=["gently", "by_force"])
def test_live_episodes_survive_deleting_the_farms_pod(install, how):
    release = install()
    farm = release.connect()
    episodes = [noted(farm) for _ in range(4)]
    before = release.get("pod", "rollfarm-0")
    release.kubectl("delete", "pod", "rollfarm-0", *how)
    eventually(lambda: not release.cluster.processes(before))
    assert [finish(episode) for episode in episodes] == [1] * 4
    farm.flush()
    ids = Counter(episode.id for episode in episodes)
    assert Counter(row["episode_id"] for row in records(release.out, "episodes")) == ids
    shells = [row for row in records(release.out, "steps") if row["kind"] == "shell"]
    assert Counter(row["episode_id"] for row in shells) == ids + ids


@pytest.mark.parametrize("kind", ["local", "gvisor"])
def test_sandboxes_are_inside_the_pods_limits_and_see_none_of_its_secrets(install, kind):
    release = install({"worker": {"runtimes": [kind]}, "tls": {"enabled": True}})
    (pod,), word = release.worker_pods(), secrets.token_hex(8)
    pid, tokens = worker_pid(release, pod), release.secret("tokens")
    assert tokens["worker-token"] in Path(f"/proc/{pid}/environ").read_text()
    assert [file.name for file in Path(f"/proc/{pid}/root/etc/rollfarm/tls").glob("[!.]*")] == [
        "ca.crt"
    ]
    with release.connect().episode(Task("look", limits=Limits(memory="128MiB"))) as episode:
        seen = episode.shell(
            "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; "
            "find / -path /usr -prune -o -path /proc -prune -o -path /sys -prune -o -print; "
            "find /etc /run /var /tmp /root -type f -exec cat {} +"
        )
        assert "PATH=" in seen.text and "/etc/passwd" in seen.text and not seen.output_truncated
        hidden = [*tokens.values(), "ROLLFARM_", "KUBERNETES_", "/etc/rollfarm", "/lib/rollfarm"]
        assert [text for text in [*hidden, "serviceaccount"] if text in seen.text] == []

        # The host sees no process inside gVisor, only the slot's.
        episode.shell(f"sh -c 'sleep 1000; :' {word} &")
        job = [] if kind == "gvisor" else eventually(lambda: processes(word))
        # Processes come and go, so the pod is asked only about those that were there throughout.
        family = descendants(pid)
        inside = release.cluster.processes(pod)
        slots = [pid for pid, path in inside.items() if "-slot-" in path]
        running = set(alive(job))
        assert running or kind == "gvisor"
        assert slots and running <= set(slots)
        assert set(alive(family)) <= set(inside)
        # On version 2 the worker has moved to a leaf of the container's cgroup.
        container = cgroups(pid)["pids"].removesuffix("/rollfarm-worker")
        paths = {path for slot in alive(slots) for path in cgroups(slot).values()}
        assert [path for path in paths if not path.startswith(f"{container}/")] == []

        assert episode.shell("python3 -c 'b\"x\" * (256 << 20)'").out_of_memory
    (status,) = release.get("pod", name_of(pod))["status"]["containerStatuses"]
    assert status["restartCount"] == 0
    assert release.workers()[name_of(pod)]["memory_bytes"] == 1 << 30


def test_a_worker_that_is_killed_with_a_paused_episode_comes_back_and_leaves_nothing(install):
    release = install()
    farm, (pod,) = release.connect(), release.worker_pods()
    noted(farm).pause()
    old = [pid for pid, path in release.cluster.processes(pod).items() if "-slot-" in path]
    os.kill(worker_pid(release, pod), signal.SIGKILL)
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in old), PATIENCE)
    assert finish(noted(farm)) == 1


def test_an_upgrade_keeps_tokens_certificates_and_episodes_and_can_add_a_client(install):
    # For a Service of this name, Kubernetes has variables that read as settings of the farm.
    release = install({"tls": {"enabled": True}, "clients": {"a": {}}}, name="rollfarm-farm")
    tokens, tls, (pod,) = release.secret("tokens"), release.secret("tls"), release.worker_pods()
    assert len(set(tokens.values())) == len(tokens) == 4
    episode = noted(release.connect("client-a"))

    release.install({"clients": {"b": {"max_episodes": 1000000}}})
    assert release.secret("tokens").items() > tokens.items() and release.secret("tls") == tls
    release.install({"tls": {"extraNames": ["farm.example"]}})
    assert release.secret("tls")["ca.crt"] == tls["ca.crt"] and release.secret("tls") != tls

    assert [name_of(each) for each in release.worker_pods()] == [name_of(pod)]
    assert finish(noted(release.connect("client-b"))) == finish(episode) == 1
    with pytest.raises(rollfarm.Error, match="token"):
        release.connect("worker-token")
    assert scrape(release, release.service_monitor())()['rollfarm_workers{state="ready"}'] == "1"
    release.helm("test", release.name, WAIT)

    release.helm("uninstall", release.name)
    assert release.get("pvc", f"{release.name}-records")["status"]["phase"] == "Bound"


def test_an_upgrade_mends_a_setting_that_kept_the_farm_from_starting(install):
    release = install({"farm": {"settings": {"queue": {"size": "many"}}}}, wait=False)
    eventually(lambda: "many" in release.kubectl("get", "pods", "--output=yaml"), PATIENCE)
    release.install({"farm": {"settings": {"queue": {"size": 10}}}})
    assert finish(noted(release.connect())) == 1


def test_workers_are_added_for_a_queue_kept_while_busy_and_removed_when_idle(install, background):
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 0}}
    scaling = {"enabled": True, "maxReplicas": 3, "queuedPerWorker": 1, "runningPerWorker": 2}
    settings = {"worker": {"max_episodes": 2}}
    release = install(
        {"autoscaling": {**scaling, "behavior": behavior}, "worker": {"settings": settings}}
    )
    farm, read = release.connect(), scrape(release, release.service_monitor())

    def replicas():
        return release.get("deployment", "rollfarm-worker")["spec"]["replicas"]

    def has_seen_an_empty_queue():
        metrics = release.get("hpa", "rollfarm-worker")["status"]["currentMetrics"]
        return [it["external"]["current"]["averageValue"] for it in metrics] == ["0", "2"]

    # The running ones alone call for one worker, and no more fit on it.
    episodes = [noted(farm), noted(farm)]
    waiting = [background(noted, farm) for _ in range(4)]
    eventually(lambda: read()["rollfarm_queued_episodes"] == "4")
    assert replicas() == 1
    with closing(Adapter(release, read)):
        episodes += [each.result(PATIENCE) for each in waiting]
        eventually(has_seen_an_empty_queue, PATIENCE)
        assert replicas() == 3
        assert [finish(episode) for episode in episodes] == [1] * 6
        eventually(lambda: len(release.worker_pods()) == 1, PATIENCE)
