"""`rollfarm run`, as a new user would type it."""

import fcntl
import json
import os
import pty
import select
import signal
import socket
import struct
import termios
from collections import Counter
from contextlib import suppress

import pandas
import pytest

from harness import eventually, free_port, records
from harness.tasks import function_row, harbor_task, write_rows

RIGHT, WRONG = "    return 1\n", "    return 2\n"


@pytest.fixture
def tasks(tmp_path):
    return write_rows(tmp_path / "tasks.jsonl", map(function_row, ["a", "b", "c"]))


def answers(tmp_path, *pairs):
    rows = ({"task_id": task_id, "completion": completion} for task_id, completion in pairs)
    return write_rows(tmp_path / "answers.jsonl", rows)


def summary(done, exit_code=0):
    assert done.returncode == exit_code, done.stderr
    return json.loads(done.stdout)


def remote(server):
    return {"ROLLFARM_URL": server.url, "ROLLFARM_TOKEN": server.token}


def test_the_samples_pass_with_no_flags_and_leave_whole_records(cli, tmp_path):
    done = cli("run", "samples")
    assert done.returncode == 0, done.stderr
    episodes = pandas.read_parquet(tmp_path / "rollouts/episodes")
    assert set(episodes.reward) == {1.0}
    assert f"{len(episodes)} of {len(episodes)} (100.0%)" in done.stdout
    assert "episodes/s" in done.stdout
    assert str(tmp_path / "rollouts") in done.stdout
    [announcement] = done.stderr.splitlines()
    assert announcement.endswith(f" on {episodes.runtime[0]}")
    assert not os.listdir(tmp_path / "rollouts/.journal")


def test_doing_nothing_scores_0_and_is_no_error(cli):
    result = summary(cli("run", "samples", "--agent", "nop", "--json"))
    assert result["passed"] == 0
    assert result["scored"] == result["tasks"] > 0


def test_pass_at_k_is_human_evals_and_a_task_with_no_answer_is_left_out(cli, tasks, tmp_path):
    from human_eval.evaluation import estimate_pass_at_k

    given = [("a", RIGHT)] * 2 + [("a", WRONG)] * 4 + [("b", RIGHT)] + [("b", WRONG)] * 4
    result = summary(cli("run", tasks, "--answers", answers(tmp_path, *given), "--json"))
    expected = {str(k): estimate_pass_at_k([6, 5], [2, 1], k).mean() for k in (1, 2, 5)}
    assert result["pass_at_k"] == pytest.approx(expected)
    assert (result["scored"], result["passed"], result["unanswered"]) == (11, 3, ["c"])
    rows = records(tmp_path / "rollouts", "episodes")
    assert sorted(row["attempt"] for row in rows if row["task_id"] == "a") == list(range(6))
    steps = records(tmp_path / "rollouts", "steps")
    assert Counter(s["action"] for s in steps if s["kind"] == "answer") == {RIGHT: 3, WRONG: 8}


def test_bad_input_is_named_before_anything_runs(cli, tasks, tmp_path):
    unknown = answers(tmp_path, ("a", RIGHT), ("z\x1b[2J", RIGHT))
    unsolved = harbor_task(tmp_path / "unsolved", solve=None)
    (tmp_path / "torn.jsonl").write_text(json.dumps(function_row("a")) + "\n{oops\n")
    for arguments, words in [
        ([tasks, "--answers", unknown], ["answers.jsonl, line 2", r"`z\u{1b}[2J`"]),
        ([unsolved], ["no solution", "unsolved", "--agent nop"]),
        (["torn.jsonl"], ["torn.jsonl, line 2"]),
        (["missing.jsonl"], ["missing.jsonl"]),
    ]:
        done = cli("run", *arguments, "--json")
        assert (done.returncode, done.stdout) == (1, "")
        assert all(word in done.stderr for word in words), done.stderr
    assert not (tmp_path / "rollouts").exists()


@pytest.mark.parametrize("flags", [["--attempts", "0"], ["--agent", "nop", "--answers", "x"]])
def test_flags_that_make_no_sense_exit_2(cli, flags):
    done = cli("run", "samples", *flags)
    assert done.returncode == 2
    assert flags[0] in done.stderr


@pytest.mark.parametrize(
    ("flags", "word"), [(["--untrusted"], "microvm"), (["--runtime", "dokcer"], "dokcer")]
)
def test_a_runtime_that_is_not_there_is_refused(cli, tasks, tmp_path, flags, word):
    done = cli("run", tasks, *flags, env={"ROLLFARM_WORKER_RUNTIMES": "local"})
    assert (done.returncode, done.stdout) == (1, "")
    assert word in done.stderr.splitlines()[-1]
    assert not records(tmp_path / "rollouts", "episodes")


def test_errors_and_failed_verifiers_are_counted_apart(cli, tmp_path):
    harbor_task(tmp_path / "tree/good")
    harbor_task(tmp_path / "tree/silent", test="true")
    harbor_task(tmp_path / "tree/imageless", image="127.0.0.1:1/missing")
    result = summary(cli("run", "tree", "--attempts", 2, "--json"), exit_code=3)
    counts = ["episodes", "scored", "passed", "verifier_failures", "task_errors", "farm_errors"]
    assert [result[key] for key in counts] == [6, 4, 2, 2, 2, 0]
    assert result["pass_rate"] == 0.5
    text = cli("run", "tree").stdout
    assert "failed verifiers  1" in text
    assert "task errors       1" in text
    assert "127.0.0.1:1/missing" in text


def test_farm_errors_are_counted_apart_and_are_not_failures(cli, serve, tasks):
    server = serve({"queue": {"wait": "100ms"}}, args=["--no-worker"])
    result = summary(cli("run", tasks, "--json", env=remote(server)), exit_code=3)
    assert (result["farm_errors"], result["scored"], result["pass_rate"]) == (3, 0, None)
    text = cli("run", tasks, env=remote(server)).stdout
    assert "farm errors       3, not scored" in text
    assert "queue_timeout" in text


def test_a_run_on_local_does_not_call_docker(cli, tasks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as docker:
        env = {"DOCKER_HOST": f"tcp://127.0.0.1:{docker.getsockname()[1]}"}
        assert summary(cli("run", tasks, "--runtime", "local", "--json", env=env))["passed"] == 3
        assert not select.select([docker], [], [], 0)[0]


def test_image_goes_to_tasks_that_name_none(cli, tasks, tmp_path):
    result = summary(cli("run", tasks, "--image", "127.0.0.1:1/missing", "--json"), exit_code=3)
    assert (result["task_errors"], result["pass_rate"]) == (3, None)
    named = harbor_task(tmp_path / "named")
    assert summary(cli("run", named, "--image", "127.0.0.1:1/missing", "--json"))["passed"] == 1


def test_solutions_keep_their_leases_and_their_bound_on_a_served_farm(cli, serve, tmp_path):
    server = serve({"farm": {"lease": "3s"}})
    task = harbor_task(tmp_path / "slow", solve="sleep 4; touch /done")
    done = cli("run", task, "--attempts", 2, "--concurrency", 1, "--json", env=remote(server))
    result = summary(done)
    assert (result["passed"], result["records"]) == (2, str(server.out))
    first, second = sorted(records(server.out, "episodes"), key=lambda row: row["attempt"])
    assert first["ended_at"] <= second["queued_at"]
    assert not (tmp_path / "rollouts").exists()


def test_a_farm_that_cannot_be_used_is_explained(cli, server, tasks):
    closed = f"http://127.0.0.1:{free_port()}"
    for flags, env, word in [
        (["--url", closed], {}, closed),
        (["--url", server.url], {"ROLLFARM_TOKEN": "wrong"}, "ROLLFARM_TOKEN"),
        (["--out", "elsewhere"], remote(server), "--out"),
    ]:
        done = cli("run", tasks, *flags, env=env)
        assert (done.returncode, done.stdout) == (1, "")
        assert word in done.stderr


def start_until_one_has_finished(cli, out, *arguments, **options):
    """Starts a run whose records reach Parquet quickly, and waits for the first."""
    env = {"ROLLFARM_RECORDS_FILE_AGE": "10ms"}
    process = cli.start("run", *arguments, "--json", **{"env": env, **options})
    eventually(lambda: records(out, "episodes") or process.poll() is not None)
    return process


@pytest.mark.heavy
def test_ctrl_c_keeps_what_has_finished(cli, tasks, runtime, tmp_path):
    out = tmp_path / "rollouts"
    flags = ["--attempts", 10_000, "--runtime", runtime]
    process = start_until_one_has_finished(cli, out, tasks, *flags)
    # An outcome is recorded before it is sent, so wait for one that is later than the first.
    first = len(records(out, "episodes"))
    eventually(lambda: len(records(out, "episodes")) > first + 4, timeout=300)
    os.killpg(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate()
    assert process.returncode == 130, stderr
    result = json.loads(stdout)
    assert result["interrupted"]
    assert 0 < result["passed"] == result["episodes"] < result["planned"]
    statuses = Counter(row["status"] for row in records(out, "episodes"))
    assert statuses["scored"] >= result["passed"]
    assert set(statuses) <= {"scored", "cancelled"}
    assert not os.listdir(out / ".journal")


def test_ctrl_c_cancels_a_solution_that_is_running(cli, serve, tmp_path):
    server = serve({"records": {"file_age": "10ms"}})
    task = harbor_task(tmp_path / "endless", solve="sleep 1000")
    process = cli.start("run", task, env=remote(server))
    eventually(lambda: records(server.out, "steps"))
    process.send_signal(signal.SIGINT)
    stdout, _ = process.communicate()
    assert process.returncode == 130
    assert "after 0 of 1 episode" in stdout
    assert [row["status"] for row in records(server.out, "episodes")] == ["cancelled"]


def test_a_second_ctrl_c_exits_though_the_farm_does_not_answer(cli, serve, tasks):
    server = serve({"records": {"file_age": "10ms"}})
    arguments = [tasks, "--attempts", 10_000]
    process = start_until_one_has_finished(cli, server.out, *arguments, env=remote(server))
    os.kill(server.pid, signal.SIGSTOP)
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert process.stdout.read() == ""


def test_a_farm_that_dies_still_gives_a_summary_and_exits_1(cli, serve, tasks):
    server = serve({"records": {"file_age": "10ms"}, "farm": {"redial": "1s"}})
    arguments = [tasks, "--attempts", 10_000]
    process = start_until_one_has_finished(cli, server.out, *arguments, env=remote(server))
    server.kill()
    stdout, stderr = process.communicate()
    assert process.returncode == 1
    result = json.loads(stdout)
    assert result["passed"] == result["episodes"] < result["planned"]
    assert "farm" in result["error"]
    assert result["error"] in stderr


def test_a_run_carries_on_through_a_restart_of_its_farm(cli, serve, tmp_path):
    config = {"records": {"file_age": "10ms"}, "worker": {"runtimes": ["local"]}}
    slow = {"task_id": "slow", "completion": "    import time; time.sleep(0.2)\n" + RIGHT}
    tasks = write_rows(tmp_path / "tasks.jsonl", [function_row("slow")])
    given = write_rows(tmp_path / "answers.jsonl", [slow] * 60)
    first = serve(config)
    arguments = [tasks, "--answers", given]
    process = start_until_one_has_finished(cli, first.out, *arguments, env=remote(first))
    first.kill()
    assert len(records(first.out, "episodes")) < 60
    serve(config, like=first)
    stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)["passed"]) == (0, 60), stderr
    rows = records(first.out, "episodes")
    assert sorted(row["attempt"] for row in rows if row["status"] == "scored") == [*range(60)]


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(cli, tasks):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = cli.start("run", tasks, "--json", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert json.loads(process.stdout.read())["passed"] == 3
    assert b"/3 episodes" in shown
