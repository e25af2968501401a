"""`rollfarm check` names the tasks that cannot be trusted."""

import json
import os

from harness.tasks import function_row, harbor_task, reward_if, write_rows


def test_the_samples_are_sound_and_no_records_are_kept(cli, tmp_path):
    done = cli("check", "samples")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" sound, 0 broken, 0 flaky, 0 unchecked\n")
    assert not os.listdir(tmp_path)


def test_each_broken_task_is_named_with_its_reason(cli, tmp_path):
    harbor_task(tmp_path / "tree/good")
    harbor_task(tmp_path / "tree/generous", test=reward_if("true"))
    harbor_task(tmp_path / "tree/unsolvable", solve="echo cannot; exit 4")
    harbor_task(tmp_path / "tree/unsolved", solve=None)
    harbor_task(tmp_path / "tree/imageless", image="127.0.0.1:1/missing")
    done = cli("check", "tree", "--attempts", 2, "--json")
    assert done.returncode == 3, done.stderr
    report = json.loads(done.stdout)
    assert [report[key] for key in ("sound", "broken", "flaky", "unchecked")] == [1, 3, 0, 1]
    problems = {problem["task_id"]: problem for problem in report["problems"]}
    assert len(report["problems"]) == 4
    assert problems["generous"]["reason"] == "doing nothing scored 1, not 0, in 2 of 2 attempts"
    assert problems["unsolvable"]["reason"] == "the solution scored 0, not 1, in 2 of 2 attempts"
    assert problems["unsolvable"]["solution_output"] == "cannot\n(exit code 4)"
    assert "no solution" in problems["unsolved"]["reason"]
    assert "127.0.0.1:1/missing" in problems["imageless"]["error"]


def test_a_task_that_passes_by_chance_is_flaky(cli, tmp_path):
    coin = "    import os\n    return os.urandom(1)[0] % 2\n"
    tasks = write_rows(tmp_path / "t.jsonl", [function_row("coin", canonical_solution=coin)])
    done = cli("check", tasks, "--attempts", 40)
    assert done.returncode == 3
    assert done.stdout.startswith("flaky coin: the solution scored 0, not 1, in ")
    assert "AssertionError" in done.stdout


def test_a_verifiers_output_cannot_steer_the_terminal(cli, tmp_path):
    noisy = r"printf '\033]0;title\007\r\302\233boo\n'; " + reward_if("false")
    done = cli("check", harbor_task(tmp_path / "noisy", test=noisy), "--attempts", 1, text=False)
    assert rb"\u{1b}]0;title\u{7}\r\u{9b}boo" in done.stdout
    assert done.stdout.replace(b"\n", b"").decode().isprintable()
