"""Writes small task files, in the forms that users have."""

import json


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def function_row(task_id, **changes):
    """A row in HumanEval's form, whose function should return 1."""
    return {
        "task_id": task_id,
        "prompt": "def one():\n",
        "canonical_solution": "    return 1\n",
        "test": "def check(candidate):\n    assert candidate() == 1\n",
        "entry_point": "one",
        **changes,
    }


def reward_if(condition):
    """A verifier's script."""
    return f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


def harbor_task(folder, *, solve="touch /done", test=None, image="host", toml=""):
    """By default, a task whose solution makes the file that its verifier looks for."""
    files = {
        "task.toml": f"{toml}\n[environment]\n" + (f'docker_image = "{image}"\n' if image else ""),
        "instruction.md": "Do it.\n",
        "tests/test.sh": f"#!/bin/sh\n{test or reward_if('test -e /done')}\n",
        **({"solution/solve.sh": f"#!/bin/sh\n{solve}\n"} if solve else {}),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
