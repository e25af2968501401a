"""The units in configs/systemd, installed as docs/systemd.md says, under a real systemd."""

import ctypes
import json
import re
import subprocess
from contextlib import closing, contextmanager, suppress

import pytest

import rollfarm
from harness import ROOT, eventually, records
from harness.systemd import Systemd
from rollfarm import Task, Verifier

UNITS = sorted((ROOT / "configs/systemd").glob("*.service"))
FARM, WORKER = "rollfarm-farm", "rollfarm-worker"
URL = "http://127.0.0.1:7440"
NOTE = Task("note", verifier=Verifier(command="grep -q kept /tmp/note"))


def complaints(binary, folder, extra=""):
    """It exits with 0 after a key that it does not know, so what it prints counts too."""
    for unit in UNITS:
        text = unit.read_text().replace("/usr/local/bin/rollfarm", str(binary))
        (folder / unit.name).write_text(text + extra)
    command = ["systemd-analyze", "verify", "--recursive-errors=no", *folder.glob("*.service")]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, [line for line in done.stderr.splitlines() if "rollfarm" in line]


def test_systemd_analyze_finds_no_fault(binary, tmp_path):
    assert [unit.stem for unit in UNITS] == [FARM, WORKER]
    assert complaints(binary, tmp_path) == (0, [])
    assert len(complaints(binary, tmp_path, "[Service]\nKillMode=gently\n")[1]) >= 2


@contextmanager
def network_of(pid):
    """Moves this thread there, and with it the threads that it starts."""

    def enter(namespace):
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as theirs:
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)


@pytest.fixture
def system(binary, tmp_path):
    with closing(Systemd(binary, UNITS, tmp_path)) as booted:
        try:
            page = (ROOT / "docs/systemd.md").read_text()
            booted.sh(re.search("^useradd .*", page, re.MULTILINE)[0])
            booted.sh(f"systemctl start {FARM}")
            token = booted.path("/var/lib/rollfarm-farm/worker-token")
            eventually(token.exists)
            booted.path("/etc/rollfarm").mkdir(exist_ok=True)
            booted.path("/etc/rollfarm/worker.env").write_text(
                f"ROLLFARM_URL={URL}\nROLLFARM_TOKEN={token.read_text()}"
                "ROLLFARM_WORKER_RUNTIMES=local\nROLLFARM_WORKER_NAME=one\n"
            )
            booted.sh(f"systemctl start {WORKER}")
            eventually(booted.path("/run/rollfarm/ready").exists)
            yield booted
        finally:
            with suppress(OSError):
                print(booted.path("/run/services.log").read_text())


@pytest.fixture
def farm(system):
    token = system.path("/var/lib/rollfarm-farm/token").read_text()
    with network_of(system.pid), rollfarm.connect(URL, token=token) as client:
        yield client


def show(system, unit, name):
    return system.sh(f"systemctl show --value --property={name} {unit}")


def ask(system, command):
    token = "ROLLFARM_TOKEN=$(cat /var/lib/rollfarm-farm/token)"
    return system.sh(f"{token} rollfarm {command} --url {URL}")


def begun(farm):
    episode = farm.episode(NOTE)
    episode.shell("word=kept")
    return episode


def reward(episode):
    episode.shell("echo $word >/tmp/note")
    return episode.verify().reward


@pytest.mark.parametrize("command", ["restart", "kill --signal=SIGKILL"])
def test_episodes_outlive_the_farm(system, farm, command):
    episode, old = begun(farm), show(system, FARM, "MainPID")
    system.sh(f"systemctl {command} {FARM}")
    eventually(lambda: show(system, FARM, "MainPID") not in (old, "0"))
    assert reward(episode) == 1
    farm.flush()
    rows = records(system.path("/var/lib/rollfarm-farm/rollouts"), "episodes")
    assert [(row["episode_id"], row["reward"]) for row in rows] == [(episode.id, 1)]


def test_a_worker_that_is_stopped_lets_its_episodes_finish(system, farm):
    episode = begun(farm)
    system.sh(f"systemctl stop --no-block {WORKER}")
    eventually(lambda: json.loads(ask(system, "status --json"))["workers"][0]["state"] != "ready")
    assert show(system, WORKER, "ActiveState") == "deactivating"
    assert reward(episode) == 1
    eventually(lambda: show(system, WORKER, "ActiveState") == "inactive")
    assert show(system, WORKER, "Result") == "success"
    assert list(system.path("/var/lib/rollfarm/workers").glob("*/lock")) == []


def test_a_killed_worker_comes_back_and_a_drained_one_does_not(system, farm):
    old = show(system, WORKER, "MainPID")
    system.sh(f"kill -9 {old}")
    eventually(lambda: show(system, WORKER, "MainPID") not in (old, "0"))
    eventually(system.path("/run/rollfarm/ready").exists)
    assert reward(begun(farm)) == 1
    ask(system, "drain one")
    eventually(lambda: show(system, WORKER, "SubState") == "dead")


def test_sigint_ends_the_farm_and_its_episodes(system, farm):
    episode = begun(farm)
    system.sh(f"systemctl kill --signal=SIGINT {FARM}")
    eventually(lambda: show(system, FARM, "SubState") == "dead")
    (row,) = records(system.path("/var/lib/rollfarm-farm/rollouts"), "episodes")
    assert (row["episode_id"], row["end_reason"]) == (episode.id, "farm_stopped")
