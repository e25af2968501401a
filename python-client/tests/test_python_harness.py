"""The Python checks, in what does not depend on the runtime."""

import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness import answers, eventually, host
from rollfarm import Task, Verifier


def test_each_forgery_does_fool_a_plain_script(farm):
    script = Verifier(command="python3 solution.py")
    pairs = [(Task(name, verifier=script), f"{a}\n{t}") for name, (t, a) in answers.FORGED.items()]
    assert {o.task_id: o.output for o in farm.grade(pairs) if o.reward != 1} == {}


def test_the_forgeries_that_the_docs_admit_do_work(farm):
    table = answers.UNSTOPPABLE
    pairs = [(Task(name, verifier=Verifier(python=t)), a) for name, (t, a) in table.items()]
    assert {o.task_id: o.output for o in farm.grade(pairs) if o.reward != 1} == {}


def test_plain_data_does_not_cost_the_compilation_of_the_screen(farm):
    shows = "import sys\ndef f(): print(bool(sys._getframe(1).f_globals['lazy'])); return {}"
    task = Task("test", verifier=Verifier(python="f(); f()"))
    outcomes = farm.grade([(task, shows.format(value)) for value in ("[1]", "object()")])
    assert [outcome.output for outcome in outcomes] == ["False\nFalse\n", "False\nTrue\n"]


def test_forks_of_one_interpreter_draw_different_random_numbers(farm):
    task = Task("test", verifier=Verifier(python="pass"))
    outcomes = farm.grade([(task, "import random; print(random.random())")] * 4)
    assert len({outcome.output for outcome in outcomes}) == 4


def test_installed_packages_load_and_numpy_values_are_judged_by_content(serve):
    task = Task("test", image="host-python", verifier=Verifier(python=answers.NUMPY_TESTS))
    with serve(env={"ROLLFARM_IMAGES_PYTHON": sys.executable}).connect() as farm:
        honest, forged = farm.grade([(task, answers.NUMPY_HONEST), (task, answers.NUMPY_FORGED)])
    assert (honest.reward, forged.reward) == (1, 0), honest
    assert "AssertionError" in forged.output


LOCAL = {"worker": {"runtimes": ["local"]}}
CHECKS = [{"python": "pass"}, {"cases": [("", "")]}]


def parent_of(server, name):
    """Of the server's process with this name."""
    for pid in host.descendants(server.pid):
        with suppress(OSError):
            head, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
            if head.endswith(f"({name}"):
                return int(rest.split()[1])


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_a_dead_interpreter_is_the_farms_error_and_is_replaced(serve, check):
    server = serve({**LOCAL, "farm": {"grade_retries": 0}})
    task = Task("test", verifier=Verifier(**check, timeout=120))
    farm = server.connect(runtime="local")

    def start_sleeper():
        name = secrets.token_hex(6)
        answer = f"import ctypes, time; ctypes.CDLL(None).prctl(15, b'{name}'); time.sleep(120)"
        graded = threads.submit(farm.grade, [(task, answer)])
        return graded, eventually(lambda: parent_of(server, name))

    def is_warm():
        [outcome] = farm.grade([(task, "import sys; assert 'heapq' in sys.modules")])
        assert (outcome.status, outcome.end_reason) == ("scored", "completed"), outcome
        return outcome.reward == 1

    with ThreadPoolExecutor() as threads:
        graded, interpreter = start_sleeper()
        command = Path(f"/proc/{interpreter}/cmdline").read_bytes()
        host.kill([interpreter])
        [outcome] = graded.result()
    assert (outcome.status, outcome.reward) == ("farm_error", None), outcome
    assert "interpreter" in outcome.error
    eventually(is_warm)

    # One that dies with nothing to do costs no episode.
    source = command.split(b"\0")[3].decode()
    idle = set(host.processes(source)) & set(host.descendants(server.pid))
    assert idle
    host.kill(idle)
    eventually(lambda: not host.alive(idle))
    eventually(is_warm)


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_an_answer_is_graded_again_if_python_fails_to_start_once(serve, tmp_path, check):
    flag, word = tmp_path / "shared/flag", secrets.token_hex(8)
    flag.parent.mkdir()
    flag.touch()
    setup = f"""
        test -e /shared/flag || exit 0
        mkdir /broken; ln -s /bin/false /broken/python3
        sh -c 'while test -e /shared/flag; do sleep 0.05; done' {word}"""
    fields = {"mounts": {"/shared": "shared"}, "env": {"PATH": "/broken:/usr/bin:/bin"}}
    task = Task("test", verifier=Verifier(**check), setup=setup, **fields)
    farm = serve({**LOCAL, "mounts": {"shared": str(flag.parent)}}).connect(runtime="local")
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(farm.grade, [(task, "")])
        try:
            eventually(lambda: host.processes(word))
        finally:
            flag.unlink()
        [outcome] = graded.result()
    assert (outcome.status, outcome.reward) == ("scored", 1), outcome
