"""The Python checks, in what does not depend on the runtime."""

import sys

import pytest

import rollfarm
from harness import answers
from rollfarm import Task, Verifier


def test_each_forgery_does_fool_a_plain_script(farm):
    script = Verifier(command="python3 solution.py")
    pairs = [(Task(name, verifier=script), f"{a}\n{t}") for name, (t, a) in answers.FORGED.items()]
    assert {o.task_id: o.output for o in farm.grade(pairs) if o.reward != 1} == {}


@pytest.mark.parametrize("runtime", ["docker", "local"])
def test_warm_and_cold_interpreters_give_the_same_verdicts(farm, serve, humaneval, runtime):
    table = {**answers.FORGED, **answers.HONEST}
    pairs = [(Task(name, verifier=Verifier(python=t)), a) for name, (t, a) in table.items()]
    tasks = rollfarm.load_tasks(humaneval)[::4]
    pairs += [(task, task.solution.answer) for task in tasks]
    pairs += [(task, task.solution.answer.replace("1", "2").replace("<", ">")) for task in tasks]
    shows = Task("shows", verifier=Verifier(python="pass"))
    pairs += [(shows, "print(set('abcdefgh'))"), (shows, "import sys; print('heapq' in sys.modules)")]

    with serve({"worker": {"warm_interpreter": False}}).connect(runtime=runtime) as cold_farm:
        *cold, cold_order, cold_preloaded = cold_farm.grade(pairs)
    *warm, warm_order, warm_preloaded = farm.grade(pairs)

    assert (warm_preloaded.output, cold_preloaded.output) == ("True\n", "False\n")
    assert warm_order.output == cold_order.output
    assert [(o.task_id, o.reward) for o in warm] == [(o.task_id, o.reward) for o in cold]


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
