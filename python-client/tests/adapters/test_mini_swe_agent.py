"""mini-swe-agent's own agent and scripted model, on our environment."""

import json
from contextlib import closing

import pytest

from harness import records
from harness.manual import example, promised
from harness.tasks import harbor_task
from harness.tools import Tool
from harness.venvs import venv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SCRIPTED = """
import json, os, rollfarm
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

def scripted(*commands):
    commands = [*commands, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo patch"]
    return DeterministicModel(outputs=[make_output("", [{"command": c}], 0) for c in commands])

def agent(*commands, **config):
    config["environment_class"] = "rollfarm.minisweagent.Environment"
    prompts = {"system_template": "{{system}}", "instance_template": "{{task}}"}
    return DefaultAgent(scripted(*commands), get_environment(config), **prompts)

task = rollfarm.Task(
    "touch", verifier=rollfarm.Verifier("test -e /done"), limits=rollfarm.Limits(steps=2)
)
"""


@pytest.fixture
def mini(tmp_path):
    quiet = {"MSWEA_SILENT_STARTUP": 1, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    with closing(Tool(venv("mini-swe-agent==2.4.6"), tmp_path, **quiet)) as tool:
        yield tool


def test_the_example_finishes_a_recorded_episode(mini, tmp_path):
    harbor_task(tmp_path / "tasks/fix-bug")
    source = example("integrations.md", "mini-swe-agent")
    printed = mini.python(f"{SCRIPTED}\nmodel = scripted('touch /done')\n{source}")
    assert printed.splitlines() == promised(source)
    [episode] = records(tmp_path / "rollouts", "episodes")
    assert (episode["task_id"], episode["reward"]) == ("fix-bug", 1)


def test_the_keys_of_the_docker_environment_hold(mini):
    source = """
commands = "echo $A; echo $B >&2; pwd; cd /; exit 3", "pwd"
ours = agent(*commands, image="host", cwd="/repo", env={"A": "a"}, forward_env=["B"])
slow = ours.env.execute({"command": "sleep 100"}, timeout=0.1)
print(json.dumps([ours.run(), slow, *(m["content"] for m in ours.messages[3:6:2])]))
"""
    ending, slow, failed, after = json.loads(mini.python(SCRIPTED + source, env={"B": "b"}))
    assert ending == {"exit_status": "Submitted", "submission": "patch\n"}
    assert failed == "<returncode>3</returncode>\n<output>\na\nb\n/repo\n</output>"
    assert "\n/repo\n" in after
    assert slow["returncode"] == -1 and "timed out after 0.1 seconds" in slow["exception_info"]


def test_a_limit_is_scored_and_a_fault_is_not(mini, frail):
    source = """
limited = agent("true", "true", "touch /done", task=task)
print(limited.run()["exit_status"], limited.env.verify().reward)
lost = agent("touch /done", task=task)
os.kill(int(os.environ["WORKER"]), 9)
try:
    lost.run()
except rollfarm.Error:
    outcome = lost.env.verify()
    print(outcome.status, outcome.reward)
"""
    assert (
        mini.python(SCRIPTED + source, env=frail.reach) == "LimitsExceeded 0.0\nfarm_error None\n"
    )
