"""The Python checks, in what does not depend on the runtime."""

import sys

from harness import answers
from rollfarm import Task, Verifier


def test_each_forgery_does_fool_a_plain_script(farm):
    script = Verifier(command="python3 solution.py")
    pairs = [(Task(name, verifier=script), f"{a}\n{t}") for name, (t, a) in answers.FORGED.items()]
    assert {o.task_id: o.output for o in farm.grade(pairs) if o.reward != 1} == {}


def test_the_forgeries_that_the_docs_admit_do_work(farm):
    table = answers.UNSTOPPABLE
    pairs = [(Task(name, verifier=Verifier(python=t)), a) for name, (t, a) in table.items()]
    assert {o.task_id: o.output for o in farm.grade(pairs) if o.reward != 1} == {}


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
