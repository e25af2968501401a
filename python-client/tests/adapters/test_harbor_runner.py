"""`harbor run` on our environment."""

import json
import shlex
from contextlib import closing

import pytest

from harness import ROOT, records
from harness.images import imported
from harness.manual import example
from harness.tasks import harbor_task, reward_if
from harness.tools import Tool
from harness.venvs import venv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SAMPLES = ROOT / "env-images/samples"
COMMAND = shlex.split(example("integrations.md", "Harbor", "sh"))
SEPARATE = 'artifacts = ["/done"]\n[verifier]\nenvironment_mode = "separate"'

# It does the task, loses its worker, and then ends in one of the ways that agents do.
UNLUCKY = """
import asyncio, os
from harbor.agents.base import BaseAgent

class Agent(BaseAgent):
    name = staticmethod(lambda: "unlucky")
    version = lambda self: "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        await environment.exec("touch /done")
        if worker := os.environ.pop("WORKER", None):
            os.kill(int(worker), 9)
        if os.environ["THEN"] == "goes on":
            await environment.exec("true")
        elif os.environ["THEN"] == "times out":
            raise asyncio.TimeoutError
"""


@pytest.fixture
def harbor(tmp_path):
    quiet = {"HARBOR_TELEMETRY": 0, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    with closing(Tool(venv("harbor==0.26.0", minor=12), tmp_path, **quiet)) as tool:
        yield tool


def trials(harbor, *flags, **options):
    """By task: the valid reward if there is one, and else the error."""
    job = f"job-{len(harbor.started)}"
    harbor.output(*COMMAND, "--job-name", job, "--yes", *flags, **options)
    found = {}
    for path in (harbor.cwd / "jobs" / job).glob("*/result.json"):
        trial = json.loads(path.read_text())
        if trial["reward_valid"]:
            found[trial["task_name"]] = min(trial["verifier_result"]["rewards"].values())
        else:
            found[trial["task_name"]] = "{exception_type}: {exception_message}".format(
                **trial["exception_info"]
            )
    return found


def test_the_oracle_passes_the_samples_and_doing_nothing_does_not(
    harbor, tmp_path, binary, debian_tar
):
    imported(binary, "rollfarm-python", debian_tar)
    (tmp_path / "tasks").symlink_to(SAMPLES)
    names = [f"rollfarm/{sample.name}" for sample in SAMPLES.iterdir()]
    assert trials(harbor) == dict.fromkeys(names, 1)
    episodes = records(tmp_path / "rollouts", "episodes")
    assert {(row["run"], row["task_id"]) for row in episodes} == {("job-0", n) for n in names}
    assert trials(harbor, "--agent", "nop") == dict.fromkeys(names, 0)


def test_a_tasks_settings_hold_or_are_refused(harbor, tmp_path):
    def task(name, **parts):
        return harbor_task(tmp_path / "tasks" / name, **parts)

    task(
        "hidden",
        toml='[metadata.rollfarm]\npolicy_user = "nobody"\n[verifier.env]\nWANTED = "a"',
        test=reward_if(
            'test "$WANTED $(as-policy sh -c \'id -un; echo $WANTED\')" = "a nobody"'
            " && ! as-policy cat /tests/test.sh && ! as-policy touch /logs/verifier/reward.json"
        ),
    )
    task(
        "settings",
        toml='[agent]\nuser = "nobody"\n[solution.env]\nWORD = "a"',
        solve="echo $(id -un) $WORD ${http_proxy:+online} > /tmp/seen",
        test=reward_if("grep -qx 'nobody a online' /tmp/seen"),
    )
    small = task("small", solve="python3 -c 'b\"x\" * (200 << 20)' || touch /done")
    with open(small / "task.toml", "a") as toml:
        toml.write("memory_mb = 64\n")
    (tmp_path / "one").write_text("1")
    task("linked", test=f"ln -s {tmp_path}/one /logs/verifier/reward.txt")
    task("imageless", image="absent")

    found = trials(harbor)
    assert found.pop("linked").startswith("RewardFileNotFoundError")
    assert found.pop("imageless").startswith("SandboxBuildFailedError")
    assert found == {"hidden": 1, "settings": 1, "small": 1}

    (small / "environment").mkdir()
    (small / "environment/docker-compose.yaml").write_text("services: {}\n")
    done = harbor(*COMMAND, "--yes", "--path", small)
    assert "Docker Compose is not supported" in " ".join((done.stdout + done.stderr).split())


def test_a_task_of_several_steps_with_a_health_check_passes(harbor, tmp_path):
    task = tmp_path / "tasks/steps"
    for number in 1, 2:
        test = reward_if(f"test $(wc -l < /count) = {number}")
        step = harbor_task(task / f"steps/{number}", solve="echo >> /count", test=test)
        (step / "task.toml").unlink()
    (task / "environment").mkdir()
    (task / "task.toml").write_text(
        'steps = [{name = "1"}, {name = "2"}]\n'
        '[environment]\ndocker_image = "host"\nhealthcheck = {command = "true"}\n'
    )
    assert trials(harbor) == {"steps": 1}


@pytest.mark.parametrize(
    ("toml", "then"),
    [("", "goes on"), (SEPARATE, "stops"), (SEPARATE, "times out")],
    ids=["noticed", "unnoticed", "behind-another-error"],
)
def test_a_lost_worker_leaves_the_trial_with_no_reward(harbor, frail, tmp_path, toml, then):
    harbor_task(tmp_path / "tasks/touch", toml=toml)
    (tmp_path / "unlucky.py").write_text(UNLUCKY)
    found = trials(harbor, "--agent", "unlucky:Agent", env={**frail.reach, "THEN": then})
    first = "AgentTimeoutError" if then == "times out" else "RuntimeRequestError: rollfarm failed"
    assert str(found["touch"]).startswith(first)


def test_harbor_tries_such_a_trial_again(harbor, frail, tmp_path):
    harbor_task(tmp_path / "tasks/touch", toml=SEPARATE)
    (tmp_path / "unlucky.py").write_text(UNLUCKY)
    flags = "--agent", "unlucky:Agent", "--max-retries", 1
    assert trials(harbor, *flags, env={**frail.reach, "THEN": "stops"}) == {"touch": 1}
    frail.connect().flush()
    statuses = sorted(row["status"] for row in records(frail.out, "episodes"))
    assert statuses == ["farm_error", "unscored", "unscored"]
