"""OpenEnv's WebSocket protocol: with its own client, and message by message."""

import json
import os
from contextlib import contextmanager

import gymnasium
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness import eventually, manual, pypi, records

TASK = {"id": "touch", "instruction": "Make /tmp/a.", "verifier": {"command": "test -e /tmp/a"}}


@contextmanager
def session(server, path="", token=None):
    url = f"{server.http.replace('http', 'ws')}{path}/ws"
    headers = {"Authorization": f"Bearer {token or server.token}"}
    with connect(url, additional_headers=headers, proxy=None) as socket:

        def ask(kind, **data):
            socket.send(json.dumps({"type": kind, "data": data}))
            return json.loads(socket.recv())["data"]

        ask.socket = socket
        yield ask


@pytest.mark.slow
def test_openenvs_own_client_finishes_the_manuals_episodes(gym_server, python):
    source = manual.example("integrations.md", "OpenEnv")
    env = {"FARM_HTTP": gym_server.http, "ROLLFARM_TOKEN": gym_server.token}
    env["PYTHONPATH"] = os.fspath(pypi.installed("openenv==0.10.0"))
    assert python.output(source, env=env).splitlines() == manual.promised(source) != []


def test_a_wrong_token_is_refused(gym_server):
    with pytest.raises(InvalidStatus, match="401"), session(gym_server, token="wrong"):
        pass


def test_an_environment_plays_as_the_plain_one_and_is_recorded(gym_server, recorded):
    plain = gymnasium.make("Pendulum-v1", max_episode_steps=3)
    with session(gym_server, "/gym/Pendulum-v1") as ask:
        ask("reset", seed=4, runtime="local", kwargs={"max_episode_steps": 3})
        plain.reset(seed=4)
        assert ask("step", move=1)["code"] == "VALIDATION_ERROR"
        assert "ValueError" in ask("step", action="left")["message"]
        rewards = []
        for _ in range(3):
            result = ask("step", action=[0.5])
            seen, reward, _, truncated, _ = plain.step(plain.action_space.dtype.type([0.5]))
            assert (seen.dtype.type(result["observation"]["observation"]) == seen).all()
            assert (result["reward"], result["done"]) == (reward, truncated)
            rewards.append(reward)
        assert result["observation"]["truncated"] and not result["observation"]["terminated"]
        assert "call reset()" in ask("step", action=[0])["message"]
        state = ask("state")
        assert state["step_count"] == 3
        ask("reset")
        assert ask("state")["sandbox_id"] == state["sandbox_id"]
    first, second = eventually(lambda: len(all := recorded(state["sandbox_id"])) == 2 and all)
    assert (first["reward"], first["seed"]) == (pytest.approx(sum(rewards)), 4)
    assert (second["status"], second["end_reason"]) == ("unscored", "closed")


def test_each_reset_of_a_task_is_a_fresh_sandbox_and_a_limit_ends_it(gym_server):
    with session(gym_server) as ask:
        first = ask("reset", task=TASK | {"limits": {"steps": 1}}, runtime="local")
        assert first["observation"] == {"instruction": "Make /tmp/a."}
        assert ask("step", command="touch /tmp/a; echo hi")["observation"]["stdout"] == "hi\n"
        last = ask("step", command="rm /tmp/a")
        assert (last["reward"], last["observation"]["end_reason"]) == (1, "step_limit")
        ask("reset")
        assert ask("step", submit=True)["reward"] == 0


def test_a_bad_message_is_an_error_and_the_connection_goes_on(gym_server):
    with session(gym_server) as ask:
        ask.socket.send("{")
        assert json.loads(ask.socket.recv())["data"]["code"] == "INVALID_JSON"
        assert ask("dance")["code"] == "UNKNOWN_TYPE"
        assert "`env` or a `task`" in ask("reset")["message"]
        assert "unknown field `colour`" in ask("reset", task=TASK, colour=1)["message"]
        assert "task_error" in ask("reset", task=TASK | {"setup": "false"})["message"]
        assert "call reset()" in ask("step", submit=True)["message"]


def test_a_busy_connection_answers_pings_and_its_episode_ends_with_it(gym_server, farm):
    def ended():
        farm.flush()
        return [it for it in records(gym_server.out, "episodes") if it["episode_id"] == episode_id]

    with session(gym_server) as ask:
        ask("reset", task=TASK, runtime="local")
        episode_id = ask("state")["episode_id"]
        ask.socket.send(json.dumps({"type": "step", "data": {"command": "sleep 1000"}}))
        assert ask.socket.ping().wait(60)
    assert eventually(ended)[0]["end_reason"] == "closed"
