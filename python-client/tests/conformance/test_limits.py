"""Limits hold, and running into one never spares the policy its reward."""

import time
from contextlib import suppress

import pytest

from harness import eventually
from harness.host import Spinner, start_spinner
from harness.patience import with_enough_time
from rollfarm import LimitReached, Limits, Task, Verifier

MIB = 2**20
SOLVED = Verifier(command="test -e /tmp/solved")


def task(verifier=SOLVED, **limits):
    return Task(id="limits", limits=Limits(**limits), verifier=verifier)


def verdict(outcome):
    return outcome.status, outcome.reward, outcome.end_reason


def refusal(episode):
    """The `end_reason` for which the episode takes no more steps, if there is one."""
    try:
        episode.exec(["sleep", "0.1"])
    except LimitReached as reached:
        return reached.end_reason
    return None


def test_a_memory_hog_is_killed_and_the_episode_goes_on(capped_farm, runtime):
    with capped_farm.episode(task(memory="128MiB")) as episode:
        hog = episode.shell("python3 -c 'x = [b\"x\" * 2**20 for _ in range(600)]'")
        assert (hog.exit_code, hog.out_of_memory) == (137, True)
        after = episode.shell("touch /tmp/solved")
        assert (after.exit_code, after.out_of_memory) == (0, False)
        outcome = episode.verify()
    assert outcome.reward == 1 and 64 * MIB < outcome.peak_memory_bytes < 256 * MIB


def test_processes_stop_at_the_pids_limit(capped_farm, runtime):
    count = """
import os, time
for made in range(200):
    try:
        if not os.fork(): time.sleep(1000)
    except OSError: break
print(made)
"""
    with capped_farm.episode(task(pids=40)) as episode:
        assert 25 <= int(episode.exec(["python3", "-c", count]).stdout) < 40


def test_cpu_is_held_to_its_share_and_is_counted(farm, runtime):
    spin = """
import time
began, used = time.monotonic(), time.process_time()
while time.process_time() - used < 0.5: pass
print(time.monotonic() - began)
"""
    began = time.monotonic()
    with farm.episode(task(cpus=0.25)) as episode:
        assert float(episode.exec(["python3", "-S", "-c", spin]).stdout) > 1.5
        assert 0.45 <= episode.close().cpu_seconds < time.monotonic() - began


def test_a_full_disk_is_a_flag_and_the_episode_is_scored(capped_farm, runtime):
    with capped_farm.episode(task(disk="32MiB")) as episode:
        result = episode.shell("head -c 100M /dev/zero > /big && sleep 60")
        assert result.exit_code != 0 and result.out_of_disk
        assert verdict(episode.verify())[:2] == ("scored", 0)


@pytest.mark.parametrize("disk", [160, pytest.param(3072, marks=pytest.mark.slow)])
def test_a_disk_larger_than_memory_can_be_filled_and_is_still_a_limit(capped_farm, runtime, disk):
    write = "dd if=/dev/zero bs=1M status=none count={} of={}".format
    with capped_farm.episode(task(disk=disk * MIB, memory="64MiB")) as episode:
        fits = episode.shell(write(disk - 32, "/big"))
        assert (fits.exit_code, fits.out_of_memory, fits.out_of_disk) == (0, False, False)
        over = episode.shell(write(64, "/more") + " && sleep 120")
        assert over.exit_code != 0 and over.out_of_disk
        outcome = episode.verify()
    assert outcome.status == "scored" and outcome.peak_memory_bytes < 96 * MIB


def test_the_step_after_the_last_is_refused_and_the_episode_is_verified(farm, runtime):
    with farm.episode(task(steps=2)) as episode:
        episode.shell("true")
        episode.shell("touch /tmp/solved")
        assert refusal(episode) == "step_limit"
        assert verdict(episode.close()) == ("scored", 1, "step_limit")


def test_using_every_step_is_not_running_out_of_them(farm, runtime):
    with farm.episode(task(steps=1)) as episode:
        episode.shell("touch /tmp/solved")
        assert verdict(episode.verify()) == ("scored", 1, "completed")


def test_the_time_limit_cuts_a_command_short_and_the_episode_is_verified(farm, runtime):
    def attempt(seconds):
        with farm.episode(task(time=seconds)) as episode, suppress(LimitReached):
            result = episode.shell("touch /tmp/solved; echo began; sleep 1000", timeout=1000)
            assert result.timed_out and refusal(episode) == "time_limit"
            return result.stdout == b"began\n" and verdict(episode.close())

    assert with_enough_time(attempt) == ("scored", 1, "time_limit")


def test_the_policy_does_no_work_after_the_time_limit(farm, server, runtime):
    def attempt(seconds):
        with farm.episode(task(time=seconds)) as episode, suppress(LimitReached):
            word = start_spinner(episode)
            if word and (spinner := Spinner(word, server)).is_seen():
                eventually(spinner.is_gone, timeout=seconds + 60)
                return eventually(lambda: refusal(episode))

    assert with_enough_time(attempt, seconds=1) == "time_limit"


def test_services_outlast_the_time_limit_if_the_verifier_needs_them(farm, runtime):
    service = "mkfifo /tmp/ask /tmp/answer; (read word <> /tmp/ask; echo $word > /tmp/answer) &"
    service += " : > /tmp/up"
    verifier = Verifier(
        command="test -e /tmp/up && echo hi > /tmp/ask && grep hi /tmp/answer",
        keep_services=True,
        timeout=60,
    )

    def attempt(seconds):
        with farm.episode(task(verifier, time=seconds)) as episode, suppress(LimitReached):
            if episode.shell(service).exit_code == 0:
                assert eventually(lambda: refusal(episode), timeout=seconds + 60) == "time_limit"
                return verdict(episode.verify())

    assert with_enough_time(attempt) == ("scored", 1, "time_limit")


TAKES_EVERY_PID = """
import os, time
while os.fork(): pass
while True:
    try: os.fork()
    except OSError: time.sleep(0.2)
"""
WRECKS = {
    "kills_everything": "kill -9 1; kill -STOP 1; kill -9 -1",
    "deletes_everything": "rm -rf /bin /lib /lib64 /usr/bin /etc /tmp /app /dev/* /dev/shm",
    "replaces_its_workdir": "cd /; rm -rf /app; touch /app",
    "locks_its_root": "chmod 000 /app /tmp /etc /",
    "makes_passwd_a_pipe": "rm /etc/passwd /etc/group; mkfifo /etc/passwd /etc/group",
    "fills_the_disk": "cat /dev/zero > /big",
    "fills_shared_memory": "for n in 1 2 3 4; do head -c 100M /dev/zero > /dev/shm/$n; done",
    "leaves_a_fork_bomb": "f() { f | f & }; f 2>/dev/null",
    "uses_up_its_pids": f"python3 -c '{TAKES_EVERY_PID}'",
    "starves_the_guest": "prlimit --pid 1 --nofile=0:0 --as=0:0; renice 19 1",
}


@pytest.mark.parametrize("wreck", WRECKS)
def test_a_policy_that_wrecks_its_sandbox_is_scored(capped_farm, runtime, debian_image, wreck):
    limits = Limits(memory="128MiB", disk="32MiB", pids=48, cpus=0.5)
    verifier = Verifier(command="test -e /tests/solved", files={"/tests/data": "x"}, timeout=30)
    wrecked = Task(id=wreck, image=debian_image, workdir="/app", limits=limits, verifier=verifier)
    with capped_farm.episode(wrecked) as episode:
        episode.shell(WRECKS[wreck], timeout=60)
        with suppress(LimitReached):
            episode.exec(["true"], timeout=1)
            episode.shell("true", timeout=1)
        assert verdict(episode.verify())[:2] == ("scored", 0)
