"""`rollfarm exec` behaves as the command itself would in a pipeline."""

import os
import signal
import subprocess

from harness import records


def test_output_and_exit_code_are_the_commands_and_nothing_is_kept(cli, runtime, tmp_path):
    script = "printf out; printf err >&2; exit 7"
    done = cli("exec", "--runtime", runtime, "--", "sh", "-c", script)
    stderr = [line for line in done.stderr.splitlines(keepends=True) if "is emulated" not in line]
    assert (done.returncode, done.stdout, stderr) == (7, "out", ["err"])
    assert not os.listdir(tmp_path)


def test_bytes_far_over_the_output_limit_pass_both_ways_unchanged(cli):
    data = bytes(range(256)) * (50 << 12)
    done = cli("exec", "cat", input=data)
    assert done.returncode == 0
    assert done.stdout == data


def test_output_comes_as_it_is_made_and_an_open_stdin_does_not_hold_the_exit(cli):
    script = 'echo ready; read word; echo "got $word"'
    process = cli.start("exec", "sh", "-c", script, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    print("it", file=process.stdin, flush=True)
    assert process.stdout.readline() == "got it\n"
    assert process.wait() == 0


def test_endless_input_that_is_never_read_does_not_hold_the_exit(cli):
    with open("/dev/zero") as zeros:
        assert cli("exec", "sleep", "1", stdin=zeros).returncode == 0


def test_a_closed_stdout_ends_it_quietly(cli):
    process = cli.start("exec", "yes")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait() == 141
    assert process.stderr.read() == ""


def test_a_missing_program_exits_127(cli):
    done = cli("exec", "--", "no-such-program", "--flag")
    assert done.returncode == 127
    assert "no-such-program" in done.stderr


def test_our_own_failure_exits_125(cli):
    done = cli("exec", "--image", "127.0.0.1:1/missing", "--", "true")
    assert (done.returncode, done.stdout) == (125, "")
    assert "127.0.0.1:1/missing" in done.stderr


def test_a_kill_at_the_time_limit_is_said(cli):
    done = cli("exec", "sleep", "1000", env={"ROLLFARM_LIMITS_TIME": "2s"})
    assert done.returncode == 137
    assert "time limit" in done.stderr


def test_a_kill_at_the_memory_limit_is_said(cli):
    done = cli("exec", "python3", "-c", "b'x' * 2**28", env={"ROLLFARM_LIMITS_MEMORY": "64MiB"})
    assert done.returncode == 137
    assert "memory limit" in done.stderr


def test_ctrl_c_cancels_the_episode(cli, tmp_path):
    process = cli.start("exec", "--out", "out", "sh", "-c", "echo ready; sleep 1000")
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert [row["status"] for row in records(tmp_path / "out", "episodes")] == ["cancelled"]


def test_out_records_the_command_with_its_input(cli, tmp_path):
    assert cli("exec", "--out", "out", "tr", "a-z", "A-Z", input="abc").stdout == "ABC"
    [step] = records(tmp_path / "out", "steps")
    assert (step["action"], step["input"], step["observation"]) == ("tr a-z A-Z", "abc", "ABC")


def test_a_served_farm_keeps_the_episode_for_longer_than_a_lease(cli, serve):
    server = serve({"farm": {"lease": "3s"}})
    command = ["--url", server.url, "sh", "-c", "sleep 4; echo alive"]
    assert cli("exec", *command, env={"ROLLFARM_TOKEN": server.token}).stdout == "alive\n"
