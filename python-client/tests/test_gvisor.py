"""What is particular to the `gvisor` runtime. The conformance suite has the rest."""

import socket

import pytest

from harness import eventually
from harness.host import Footprint, frozen_slot
from rollfarm import EpisodeEnded, Limits, Task, Verifier

ONLY_GVISOR = {"worker": {"runtimes": ["gvisor"]}, "pool": {"max_ready": 0}}


def test_an_old_runsc_is_refused_with_the_way_to_a_newer_one(cli, tmp_path):
    runsc = tmp_path / "runsc"
    runsc.write_text("#!/bin/sh\necho 'runsc version 0.0~20221219.0'\n")
    runsc.chmod(0o755)
    done = cli("exec", "--runtime", "gvisor", "--", "true", env={"ROLLFARM_GVISOR_RUNSC": runsc})
    assert done.returncode != 0
    assert "20221219" in done.stderr and "bookworm-backports" in done.stderr


def test_an_idle_slot_is_frozen_and_wakes_for_the_next_step(serve):
    server = serve(ONLY_GVISOR)
    worker = Footprint(*server.worker_pids())
    with server.connect().episode(Task("idle")) as episode:
        assert "gvisor" in episode.shell("kept=yes; cat /proc/cmdline").text
        eventually(lambda: (pids := worker.processes()) and all(map(frozen_slot, pids)))
        assert episode.shell("echo $kept").text == "yes\n"


def test_a_background_job_keeps_its_slot_awake(farm):
    with farm.episode(Task("awake"), runtime="gvisor") as episode:
        with episode.forward(8000) as port:
            # No call is made to the slot while the job sleeps, yet its bytes arrive.
            serve_late = (
                "import socket, time; listener = socket.create_server(('127.0.0.1', 8000));"
                "open('/tmp/up', 'w'); peer, _ = listener.accept(); time.sleep(1); peer.send(b'x')"
            )
            episode.shell(f'python3 -c "{serve_late}" & until [ -e /tmp/up ]; do sleep 0.1; done')
            with socket.create_connection(("127.0.0.1", port.port), timeout=60) as connection:
                assert connection.recv(1) == b"x"


def test_a_slot_is_reused_and_its_kernel_settings_stay_as_they_were(serve):
    server = serve(ONLY_GVISOR)
    worker, farm = Footprint(*server.worker_pids()), server.connect()
    for _ in range(8):
        with farm.episode(Task("reused")) as episode:
            assert episode.shell("echo 0 > /proc/sys/net/ipv4/tcp_sack").exit_code != 0
    assert max(int(name.removeprefix("slot-")) for name in worker.slots()) <= 4


AS_MANY_USERS = """
import os, time
for user in range(1000, 9000):
    os.setresuid(user, 0, 0)
    if not os.fork():
        time.sleep(1000)
"""


def test_a_policy_that_brings_the_sentry_down_is_scored(capped_farm):
    task = Task("crash", limits=Limits(pids=16), verifier=Verifier(command="true"))
    with capped_farm.episode(task, runtime="gvisor") as episode:
        # RLIMIT_NPROC counts for each user, so only the host's cap stops this.
        episode.exec(["python3", "-c", AS_MANY_USERS], timeout=200)
        outcome = episode.verify()
    assert (outcome.status, outcome.reward, outcome.end_reason) == ("scored", 0, "sandbox_died")


def test_a_verifier_whose_variables_the_policy_could_read_is_refused(farm):
    task = Task("secret", verifier=Verifier("true", env={"KEY": "secret"}, policy_user="nobody"))
    with farm.episode(task, runtime="local") as elsewhere:
        snapshot = elsewhere.snapshot()
    for source in {"task": task}, {"snapshot": snapshot}:
        with pytest.raises(EpisodeEnded, match="can read the verifier's `env`") as ended:
            farm.episode(**source, runtime="gvisor")
        assert ended.value.outcome.status == "task_error"


def test_a_small_share_of_a_processor_is_not_taken_for_sleep(farm):
    verifier = Verifier(python="pass", timeout=2)
    busy = "import time\nend = time.monotonic() + 3.5\nwhile time.monotonic() < end: pass"
    task = Task("slow", limits=Limits(cpus=0.25), verifier=verifier)
    assert [outcome.reward for outcome in farm.grade([(task, busy)], runtime="gvisor")] == [1]


def test_a_slot_is_reused_unless_an_episode_leaves_it_many_host_threads(serve):
    server = serve(ONLY_GVISOR, capped=True)
    worker, farm = Footprint(*server.worker_pids()), server.connect()
    others = set(worker.processes())

    def use(command):
        with farm.episode(Task("used", limits=Limits(pids=300))) as episode:
            assert episode.shell(command).exit_code == 0

    def slot():
        return set(worker.processes()) - others

    use("true")
    eventually(lambda: slot() and all(map(frozen_slot, slot())))
    use("for n in $(seq 200); do (echo; exec sleep 1000) & done | head -200")
    eventually(lambda: not slot())


def test_earlier_episodes_of_a_slot_use_up_none_of_its_processes(serve):
    farm = serve(ONLY_GVISOR).connect()
    for _ in range(30):
        with farm.episode(Task("few", limits=Limits(pids=8))) as episode:
            assert episode.exec(["sh", "-c", "sleep 1000 & /bin/true"]).exit_code == 0
