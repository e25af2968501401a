"""Every process has an owner: its command until that returns, and then its episode."""

from concurrent.futures import ThreadPoolExecutor, wait

from harness import eventually
from harness.host import Spinner, start_spinner
from harness.patience import timed_out_after, with_enough_time
from rollfarm import Limits, Task

FETCH = (
    "python3 -c 'import urllib.request as r; print(r.urlopen(\"http://127.0.0.1:8000\").status)'"
)
DAEMONS = "setsid sh -c 'sleep 1002 &'; (sleep 1003 &); echo began; sleep 1004"


def command_lines(episode):
    script = "for p in /proc/[0-9]*; do tr '\\0' ' ' < $p/cmdline; echo; done"
    return [
        line.strip() for line in episode.exec(["sh", "-c", script]).stdout.decode().splitlines()
    ]


def count_processes(episode):
    return int(episode.exec(["sh", "-c", "set -- /proc/[0-9]*; echo $#"]).stdout)


def test_a_background_server_answers_the_next_command(episode):
    started = episode.shell("python3 -m http.server 8000 --bind 127.0.0.1 &", timeout=120)
    assert (started.exit_code, started.timed_out) == (0, False)
    eventually(lambda: episode.shell(FETCH).stdout == b"200\n")


def test_a_background_job_dies_with_the_episode(episode, server):
    spinner = Spinner(start_spinner(episode), server)
    eventually(spinner.is_seen)
    episode.close()
    eventually(spinner.is_gone)


def test_a_timeout_ends_the_commands_processes_and_no_others(episode):
    episode.shell("sleep 1001 &")
    timed_out_after(b"began", lambda timeout: episode.shell(DAEMONS, timeout=timeout))
    assert [line for line in command_lines(episode) if line.startswith("sleep")] == ["sleep 1001"]


def test_a_timeout_ends_daemons_after_the_shell_has_set_its_limits(episode):
    assert episode.shell("ulimit -m 500000").exit_code == 0
    timed_out_after(b"began", lambda timeout: episode.shell(DAEMONS, timeout=timeout))
    assert [line for line in command_lines(episode) if line.startswith("sleep")] == []


def test_a_timeout_of_exec_ends_its_children_too(episode):
    episode.exec(["sh", "-c", "sleep 1001 &"], timeout=120)
    timed_out_after(b"began", lambda timeout: episode.exec(["sh", "-c", DAEMONS], timeout=timeout))
    assert [line for line in command_lines(episode) if line.startswith("sleep")] == ["sleep 1001"]


def test_orphans_leave_no_zombies(episode):
    parent = "mkfifo /tmp/go; exec 3<>/tmp/go; for n in $(seq 200); do read line <&3 & done"
    assert episode.exec(["sh", "-c", parent]).exit_code == 0
    assert count_processes(episode) > 200
    episode.exec(["sh", "-c", "seq 200 > /tmp/go"])
    eventually(lambda: count_processes(episode) < 5)


def test_a_fork_bomb_is_held_and_ended_while_other_episodes_go_on(capped_farm, runtime):
    task = Task(id="bomb", limits=Limits(pids=64, cpus=0.5))

    def meets_the_limit(timeout):
        bomb = threads.submit(
            bomber.shell, "f() { f | f & }; f; while :; do :; done", timeout=timeout
        )
        while not wait([bomb], timeout=0.1).done:
            assert neighbour.shell("/bin/echo ok").stdout == b"ok\n"
        assert bomb.result().timed_out
        assert bomber.shell("echo ok").stdout == b"ok\n"
        eventually(lambda: count_processes(bomber) < 5)
        return b"Resource temporarily unavailable" in bomb.result().stderr

    with capped_farm.episode(task) as bomber, capped_farm.episode(task) as neighbour:
        with ThreadPoolExecutor(1) as threads:
            with_enough_time(meets_the_limit, seconds=1)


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
