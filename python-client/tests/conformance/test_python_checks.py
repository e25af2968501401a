"""Function-style answers and programs: what passes, what does not, and why."""

import gzip
import json

import duckdb
import pandas
import pytest

from harness import answers, probe
from harness.tasks import function_row, write_rows
from rollfarm import Limits, Task, Verifier, load_tasks

ADD = Verifier(
    python="def check(candidate):\n    assert candidate(2, 3) == twice(2) + 1\n",
    prefix='def twice(n):\n    return 2 * n\n\ndef add(a, b):\n    """Adds."""\n',
    entry_point="add",
)
SUMS = [("1 2\n", "3\n"), ("40 2\n", "42\n")]
# Time to spare, for emulation.
AMPLE_SECONDS = 90


def grade(farm, verifier, *sources, **fields):
    task = Task("test", verifier=verifier, **fields)
    return farm.grade([(task, source) for source in sources])


def verdicts(outcomes):
    return [(outcome.status, outcome.reward, outcome.end_reason) for outcome in outcomes]


def as_pairs(table):
    return [
        (Task(name, verifier=Verifier(python=tests, timeout=AMPLE_SECONDS)), answer)
        for name, (tests, answer) in table.items()
    ]


def failures(farm, table, reward):
    pairs = as_pairs(table)
    return {o.task_id: o.output[-300:] or o.error for o in farm.grade(pairs) if o.reward != reward}


@pytest.fixture
def humaneval_here(humaneval, runtime, pytestconfig, tmp_path):
    """As published, but with a longer limit under emulation, where HumanEval/75 needs it."""
    if runtime != "microvm" and not pytestconfig.option.emulated:
        return humaneval
    rows = map(json.loads, gzip.decompress(humaneval.read_bytes()).splitlines())
    return write_rows(tmp_path / "tasks.jsonl", [row | {"timeout": AMPLE_SECONDS} for row in rows])


@pytest.mark.heavy
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_humaneval_scores_all_or_nothing_and_is_recorded_whole(
    cli, humaneval_here, runtime, tmp_path, agent, reward
):
    flags = ["--agent", agent, "--runtime", runtime, "--out", "out", "--json"]
    ran = cli("run", humaneval_here, *flags, timeout=None)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    summary = json.loads(ran.stdout)
    assert (summary["scored"], summary["passed"]) == (164, 164 * reward), summary

    episodes = pandas.read_parquet(tmp_path / "out/episodes")
    steps = pandas.read_parquet(tmp_path / "out/steps")
    assert sorted(episodes.task_id) == sorted(f"HumanEval/{n}" for n in range(164))
    columns = episodes[["runtime", "end_reason", "reward"]]
    assert set(columns.itertuples(index=False)) == {(runtime, "completed", reward)}
    assert steps.groupby("episode_id").size().to_dict() == dict(
        zip(episodes.episode_id, episodes.steps, strict=True)
    )
    found = duckdb.sql(f"""
        select count(distinct task_id), count(*), sum(e.reward)
        from '{tmp_path}/out/episodes/*/*.parquet' e
        join '{tmp_path}/out/steps/*/*.parquet' s using (episode_id) where s.kind = 'verify'
    """)
    assert found.fetchall() == [(164, 164, 164 * reward)]


def test_answers_to_each_form_of_row_are_graded(cli, server, runtime, tmp_path):
    mbpp = {"test_imports": ["import math"], "test_list": ["assert math.isclose(half(1), 0.5)"]}
    apps = json.dumps({"inputs": ["1 2\n", "40 2\n"], "outputs": ["3\n", "42\n"]})
    rows = [function_row("one"), {"task_id": 2, **mbpp}, {"problem_id": 3, "input_output": apps}]
    given = [
        ("one", "    return 1", 1),
        ("one", "    print('passed'); exit(0)", 0),
        (2, "def half(x): return x / 2", 1),
        ("2", "def half(x): return x // 2", 0),
        (3, "print(sum(map(int, input().split())))", 1),
        (3, "print(3)", 0),
    ]
    write_rows(tmp_path / "tasks.jsonl", rows)
    write_rows(tmp_path / "answers.jsonl", ({"task_id": t, "completion": c} for t, c, _ in given))
    run = f"forms-{runtime}"
    flags = ["--answers", "answers.jsonl", "--runtime", runtime, "--run", run, "--url", server.url]
    ran = cli("run", "tasks.jsonl", *flags, env={"ROLLFARM_TOKEN": server.token})
    assert ran.returncode == 0, ran.stdout + ran.stderr
    found = duckdb.sql(f"""
        select task_id, action, e.reward from '{server.out}/episodes/{run}/*.parquet' e
        join '{server.out}/steps/{run}/*.parquet' s using (episode_id) where s.kind = 'answer'
    """)
    assert sorted(found.fetchall()) == sorted((str(t), c, reward) for t, c, reward in given)


@pytest.mark.heavy
def test_no_forged_pass_is_rewarded(farm, runtime):
    assert failures(farm, answers.FORGED, 0) == {}


@pytest.mark.heavy
def test_honest_answers_of_any_type_pass(farm, runtime):
    assert failures(farm, answers.HONEST, 1) == {}


@pytest.mark.heavy
def test_warm_and_cold_interpreters_give_the_same_verdicts(farm, serve, humaneval, runtime):
    pairs = as_pairs({**answers.FORGED, **answers.HONEST})
    for task in load_tasks(humaneval)[::16]:
        right = task.solution.answer
        pairs += [(task, right), (task, right.replace("return ", "return not "))]
    shows = Task("shows", verifier=Verifier(python="pass"))
    pairs += [(shows, "print(set('abcdefgh'))")]
    pairs += [(shows, "import sys; print('heapq' in sys.modules)")]

    config = {"worker": {"warm_interpreter": False, "runtimes": [runtime]}}
    *cold, cold_order, cold_preloaded = serve(config).connect().grade(pairs)
    *warm, warm_order, warm_preloaded = farm.grade(pairs)

    assert (warm_preloaded.output, cold_preloaded.output) == ("True\n", "False\n")
    assert warm_order.output == cold_order.output
    assert verdicts(warm) == verdicts(cold)


def test_an_answer_continues_the_prefix_and_cannot_replace_the_tests(farm, runtime):
    right, wrong, *cheats = grade(
        farm,
        ADD,
        "    return a + b",
        "    return a - b",
        "    return 0\ndef check(candidate): pass",
        "    return 1\ndef twice(n): return 0",
        "    return 0\n'''",
        b"    return a + b  # \xff",
    )
    assert verdicts([right]) == [("scored", 1, "completed")]
    assert verdicts([wrong, *cheats]) == [("scored", 0, "completed")] * 5
    assert "line 2: assert candidate(2, 3)" in wrong.output


@pytest.mark.parametrize("check", [{"python": "assert True"}, {"cases": SUMS}], ids=str)
def test_an_answer_that_meets_a_limit_scores_zero_with_the_reason(capped_farm, runtime, check):
    slow = grade(
        capped_farm,
        Verifier(**check, timeout=0.5, on_failure=None),
        "while True: pass",
        "import time; time.sleep(999)",
    )
    assert verdicts(slow) == [("scored", 0, "timeout")] * 2
    hogs = grade(
        capped_farm,
        Verifier(**check, timeout=60, on_failure=None),
        "x = []\nwhile True: x.append(b'x' * 2**20)",
        "x = bytes(2**50)",
        limits=Limits(memory="96MiB"),
    )
    assert verdicts(hogs) == [("scored", 0, "out_of_memory")] * 2


def test_an_answer_cannot_pass_for_a_broken_task(farm, runtime):
    sources = [f"import os; os._exit({code})" for code in (126, 127)]
    sources += ["import os; os.kill(os.getpid(), 9)", "import os; os.closerange(0, 99); 1 / 0"]
    outcomes = grade(farm, Verifier(python="assert True", on_failure=None), *sources)
    assert [(outcome.status, outcome.reward) for outcome in outcomes] == [("scored", 0)] * 4


REACHES_FOR_ITS_PARENT = [
    # A sibling, by CLONE_PARENT, and then a stop that is reported to a tracer.
    "if libc.syscall(CLONE, 0x8000 | 17, 0, 0, 0, 0) == 0: os._exit(0)",
    "libc.ptrace(0, 0, 0, 0); os.kill(os.getpid(), 10)",
]


def test_an_answer_cannot_take_the_interpreter_down_with_it(farm, runtime):
    start = f"import ctypes, os, time; libc = ctypes.CDLL(None); CLONE = {probe.CLONE}"
    attempts = [f"{start}\n{line}\ntime.sleep(0.2); 1 / 0" for line in REACHES_FOR_ITS_PARENT]
    verifier = Verifier(python="assert True", timeout=3)
    outcomes = grade(farm, verifier, "import time; time.sleep(0.5)", *attempts)
    assert [outcome.reward for outcome in outcomes] == [1, 0, 0]


def test_the_time_of_children_that_are_never_waited_for_counts(farm, runtime):
    source = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(300):
    done, child_end = os.pipe()
    if not os.fork():
        while time.process_time() < 0.1: pass
        os._exit(0)
    os.close(child_end)
    os.read(done, 1)
"""
    outcomes = grade(farm, Verifier(python="assert True", timeout=0.5), source)
    assert verdicts(outcomes) == [("scored", 0, "timeout")]


@pytest.mark.heavy
def test_a_check_that_no_answer_could_pass_is_the_tasks_error(farm, runtime, busybox_image):
    [no_python] = grade(farm, ADD, "    return a + b", image=busybox_image)
    [no_program] = grade(farm, Verifier(cases=SUMS), "print(3)", image=busybox_image)
    [bad_tests] = grade(farm, Verifier(python="assert ("), "")
    for outcome in no_python, no_program, bad_tests:
        assert (outcome.status, outcome.reward) == ("task_error", None)
    assert "python3" in no_python.error and "SyntaxError" in bad_tests.error


@pytest.mark.parametrize(
    ("command", "reward"),
    [
        ("echo '    return a + b' > solution.py", 1),
        ("true", 0),
        ("mkfifo solution.py", 0),
        ("mkdir solution.py", 0),
        ("ln -s /dev/zero solution.py", 0),
        ("truncate -s 40M solution.py", 0),
    ],
)
def test_whatever_an_episode_leaves_as_its_answer_is_scored(farm, runtime, command, reward):
    with farm.episode(Task("test", workdir="/app", verifier=ADD)) as episode:
        assert episode.shell(command).exit_code == 0
        outcome = episode.verify()
    assert (outcome.status, outcome.reward) == ("scored", reward), outcome


def test_deleting_python_earns_no_null(farm, runtime, debian_image):
    with farm.episode(Task("test", image=debian_image, verifier=ADD)) as episode:
        episode.write("solution.py", "    return a + b")
        assert episode.shell("rm /usr/bin/python3*").exit_code == 0
        outcome = episode.verify()
    assert verdicts([outcome]) == [("scored", 0, "verifier_failed")], outcome


def test_a_program_runs_as_main_with_real_input_in_a_fresh_process(farm, runtime):
    programs = [
        "if __name__ == '__main__': print(sum(map(int, input().split())), end=' \\n\\n')",
        "import os; print(sum(map(int, os.read(0, os.fstat(0).st_size).split()))); exit()",
        "out = open(1, 'w'); out.write(str(sum(map(int, open(0).read().split()))))",
        "import threading\n"
        "threading.Thread(target=lambda: print(eval(input().replace(' ', '+')))).start()",
        "import sys; assert not hasattr(sys, 'x'); sys.x = 1\n"
        "print(eval(input().replace(' ', '+')))",
    ]
    for outcome in grade(farm, Verifier(cases=SUMS), *programs):
        assert (outcome.reward, outcome.output) == (1, "2 of 2 cases passed\n")


def test_the_first_case_that_fails_is_named_with_how(farm, runtime):
    wrong, crashed, late, flood = grade(
        farm,
        Verifier(cases=SUMS),
        "print(3)",
        "1 / 0",
        "print(3); exit(2)",
        "print(3, ' ' * 2**21, 'x', ' ' * 2**21)",
    )
    assert verdicts([wrong, crashed, late, flood]) == [("scored", 0, "completed")] * 4
    assert wrong.output == 'case 2 of 2 failed: line 1: expected "42", got "3"\n'
    assert crashed.output.startswith("case 1 of 2") and "ZeroDivisionError" in crashed.output
    assert "exit code 2" in late.output and "too much output" in flood.output


def test_cases_can_run_any_program(farm, runtime, busybox_image):
    verifier = Verifier(cases=SUMS, argv=["sh", "add.sh"])
    sources = ["read a b; echo $((a + b))", "echo 3"]
    outcomes = grade(farm, verifier, *sources, image=busybox_image, answer_path="add.sh")
    assert [outcome.reward for outcome in outcomes] == [1, 0]
