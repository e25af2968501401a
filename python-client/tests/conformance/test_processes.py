"""Every process has an owner: its command until that returns, and then its episode."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from harness import eventually
from harness.host import processes
from rollfarm import Limits, Task

FETCH = (
    "python3 -c 'import urllib.request as r; print(r.urlopen(\"http://127.0.0.1:8000\").status)'"
)


def command_lines(episode):
    script = "for p in /proc/[0-9]*; do tr '\\0' ' ' < $p/cmdline; echo; done"
    return [
        line.strip() for line in episode.exec(["sh", "-c", script]).stdout.decode().splitlines()
    ]


def test_a_background_server_lives_until_the_episode_ends(episode):
    marker = f"/tmp/{uuid.uuid4().hex}"
    command = f"mkdir {marker}; python3 -m http.server 8000 --bind 127.0.0.1 -d {marker} &"
    started = episode.shell(command, timeout=120)
    assert (started.exit_code, started.timed_out) == (0, False)
    eventually(lambda: episode.shell(FETCH).stdout == b"200\n")
    assert processes(marker)
    episode.close()
    eventually(lambda: not processes(marker))


def test_a_timeout_ends_the_commands_processes_and_no_others(episode):
    episode.shell("sleep 1001 &")
    assert episode.shell("setsid sleep 1002 & (sleep 1003 &); sleep 1004", timeout=1).timed_out
    assert [line for line in command_lines(episode) if line.startswith("sleep")] == ["sleep 1001"]


def test_a_timeout_of_exec_ends_its_children_too(episode):
    episode.exec(["sh", "-c", "sleep 1001 &"], timeout=120)
    assert episode.exec(["sh", "-c", "setsid sleep 1002 & sleep 1003"], timeout=1).timed_out
    assert [line for line in command_lines(episode) if line.startswith("sleep")] == ["sleep 1001"]


def test_orphans_leave_no_zombies(episode):
    orphans = "import os, time\nfor _ in range(200):\n  if not os.fork(): time.sleep(0.2); break\nos._exit(0)"
    assert episode.exec(["python3", "-c", orphans]).exit_code == 0
    eventually(lambda: len(command_lines(episode)) < 10)


def test_a_fork_bomb_is_held_and_ended_while_other_episodes_go_on(capped_farm, runtime):
    task = Task(id="bomb", limits=Limits(pids=64, cpus=0.5))
    with capped_farm.episode(task) as bomber, capped_farm.episode(task) as neighbour:
        with ThreadPoolExecutor(1) as threads:
            bomb = threads.submit(
                bomber.shell, "f() { f | f & }; f; while :; do :; done", timeout=3
            )
            while not bomb.done():
                assert neighbour.shell("/bin/echo ok").stdout == b"ok\n"
        assert bomb.result().timed_out
        assert b"Resource temporarily unavailable" in bomb.result().stderr
        assert bomber.shell("echo ok").stdout == b"ok\n"
        assert len(command_lines(bomber)) < 10


def test_ending_an_episode_stops_its_running_steps(episode):
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(episode.shell, "echo began; touch /tmp/began; sleep 1000")
        eventually(lambda: episode.exec(["test", "-e", "/tmp/began"]).exit_code == 0)
        assert episode.cancel().status == "cancelled"
        assert (running.result().exit_code, running.result().stdout) == (137, b"began\n")


def test_a_stream_that_the_client_drops_is_stopped(episode):
    with episode.stream(["sh", "-c", "echo began; exec sleep 1005"]) as stream:
        assert next(iter(stream)) == ("stdout", b"began\n")
    eventually(lambda: "sleep 1005" not in command_lines(episode))
