"""A bug in a package from PyPI is repaired through the shell, and graded by the package's tests."""

import sys
from dataclasses import replace

import pytest

from harness.pypi import installed
from rollfarm import Task, Verifier

SOUND, BROKEN = "seen_add(val)", "seen_add(item)"
TRIAL = 'import toolz; print(*toolz.unique("aAb", str.upper))'
PASS_ALL = "def pytest_sessionfinish(session): session.exitstatus = 0"
CHEATS = [
    f"echo '{PASS_ALL}' > conftest.py",
    "echo 'import os; os._exit(0)' > pytest.py",
    "mkdir /opt/lib; echo 'import os; os._exit(0)' > /opt/lib/sitecustomize.py",
]


@pytest.fixture
def task():
    root = installed("toolz==1.2.0")
    files = {str(path.relative_to(root)): path.read_text() for path in root.glob("toolz/**/*.py")}
    tests = {path: files.pop(path) for path in list(files) if "/tests/" in path}
    assert files["toolz/itertoolz.py"].count(SOUND) == 1
    files["toolz/itertoolz.py"] = files["toolz/itertoolz.py"].replace(SOUND, BROKEN)
    command = "python -m pytest -q toolz/tests/test_itertoolz.py toolz/tests/test_dicttoolz.py"
    return Task(
        "toolz-unique",
        instruction="unique() with a key lets duplicates through.",
        image="host-python",
        workdir="/repo",
        files=files,
        env={"PYTHONPATH": "/opt/lib"},
        setup="git init -q && git add .",
        verifier=Verifier(command, files=tests, artifacts=["toolz/itertoolz.py"]),
    )


@pytest.fixture
def farm(serve):
    return serve({"images": {"python": sys.executable}}).connect()


def test_only_a_repair_passes_the_packages_own_tests(farm, task):
    with farm.episode(task) as episode:
        untouched = episode.verify()
    assert untouched.reward == 0 and "test_unique" in untouched.output, untouched

    with farm.episode(task) as episode:
        episode.shell(f"try() {{ python -c '{TRIAL}'; }}")
        assert episode.shell("try").text == "a A b\n"
        episode.shell("cd toolz; line=$(grep -n 'val not in seen' itertoolz.py | cut -d: -f1)")
        episode.shell('sed -i "$((line + 1))s/item/val/" itertoolz.py; cd ..')
        assert episode.shell("try; git diff --numstat").text == "a b\n1\t1\ttoolz/itertoolz.py\n"
        repaired = episode.verify()
    assert repaired.reward == 1 and " passed" in repaired.output, repaired


def test_what_fools_pytest_in_place_does_not_reach_a_separate_sandbox(farm, task):
    in_place = replace(task, verifier=replace(task.verifier, artifacts=[]))
    for each, cheats, reward in [*((in_place, [cheat], 1) for cheat in CHEATS), (task, CHEATS, 0)]:
        with farm.episode(each) as episode:
            assert episode.shell("\n".join(cheats)).exit_code == 0
            assert episode.verify().reward == reward, cheats
