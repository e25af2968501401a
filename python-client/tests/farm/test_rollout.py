"""`Farm.rollout`, `annotate` and `read_groups`, as a trainer uses them."""

import asyncio
import dataclasses
import threading
import uuid
from collections import Counter

import numpy
import pytest

import rollfarm
from harness import eventually, records
from harness.manual import example, promised

TASKS = [
    rollfarm.Task(
        name, instruction=name, env={"EMPTY": ""}, verifier=rollfarm.Verifier("test -e /tmp/done")
    )
    for name in ["a", "b"]
]


@pytest.fixture
def farm(local_server):
    with rollfarm.connect(local_server.url, token=local_server.token) as connected:
        yield connected


@pytest.fixture
def run():
    return f"run/{uuid.uuid4()}"


@pytest.fixture
def statuses(local_server, rpc, run):
    def count():
        rpc.flush()
        rows = records(local_server.out, "episodes")
        return Counter(row["status"] for row in rows if row["run"] == run)

    return count


def solve(episode, task):
    return episode.shell("touch /tmp/done; printf $ROLLFARM_SEED").text


async def solve_async(episode, task):
    return (await episode.shell("touch /tmp/done; printf $ROLLFARM_SEED")).text


@pytest.mark.parametrize("agent", [solve, solve_async])
@pytest.mark.parametrize("client", ["blocking", "async"])
def test_either_kind_of_agent_runs_on_either_kind_of_client(local_server, farm, client, agent):
    async def collect():
        async with rollfarm.aio.connect(local_server.url, token=local_server.token) as farm:
            return [each async for each in farm.rollout(TASKS, agent, attempts=2, seed=10)]

    if client == "async":
        done = asyncio.run(collect())
    else:
        done = list(farm.rollout(iter(TASKS), agent, attempts=2, seed=10))
    assert sorted((it.task.id, it.number, it.value, it.reward) for it in done) == [
        (name, number, str(10 + number), 1.0) for name in "ab" for number in range(2)
    ]
    assert len({it.group_id for it in done}) == len({(it.task.id, it.group_id) for it in done}) == 2


def test_as_many_run_at_once_as_concurrency_says_and_no_more(farm, local_server, run):
    three = threading.Barrier(3, timeout=60)
    list(farm.rollout(TASKS, lambda *_: three.wait(), attempts=3, concurrency=3, run=run))
    farm.flush()
    rows = [row for row in records(local_server.out, "episodes") if row["run"] == run]
    at_once = [
        sum(it["queued_at"] <= row["queued_at"] < it["ended_at"] for it in rows) for row in rows
    ]
    assert (len(rows), max(at_once)) == (6, 3)


def test_an_attempt_is_yielded_while_an_earlier_one_still_runs(farm):
    seen = threading.Event()
    attempts = farm.rollout(TASKS, lambda _, task: task.id == "b" or seen.wait(60))
    assert next(attempts).task.id == "b"
    seen.set()
    assert [(it.task.id, it.value) for it in attempts] == [("a", True)]


@pytest.mark.parametrize("kind", ["blocking", "async"])
def test_stragglers_are_cancelled_once_a_group_has_enough(farm, kind, run, statuses):
    script = 'test "$ROLLFARM_SEED" -lt 2 && touch /tmp/done || sleep 1000'
    all_in = threading.Barrier(4, timeout=60)

    def blocking(episode, task):
        all_in.wait()
        episode.shell(script)

    async def awaiting(episode, task):
        await asyncio.to_thread(all_in.wait)
        await episode.shell(script)

    agent = blocking if kind == "blocking" else awaiting
    done = farm.rollout(TASKS[:1], agent, attempts=4, enough=2, seed=0, run=run)
    assert {it.number: it.reward for it in done} == {0: 1, 1: 1, 2: None, 3: None}
    assert statuses() == {"scored": 2, "cancelled": 2}
    again = farm.rollout(TASKS[:1], pytest.fail, attempts=4, enough=2, run=run, resume=True)
    assert [it.number for it in again] == [0, 1]


@pytest.mark.parametrize("way", ["break", "close the farm", "async"])
def test_leaving_a_rollout_cancels_what_is_under_way(local_server, farm, run, statuses, way):
    all_in = threading.Barrier(2, timeout=60)

    def agent(episode, task):
        all_in.wait()
        return task.id == "a" or episode.shell("sleep 1000")

    async def leave():
        async with rollfarm.aio.connect(local_server.url, token=local_server.token) as farm:
            async with farm.rollout(TASKS, agent, run=run) as attempts:
                await anext(attempts)

    if way == "break":
        for _ in farm.rollout(TASKS, agent, run=run):
            break
    elif way == "async":
        asyncio.run(leave())
    else:
        attempts = farm.rollout(TASKS, agent, run=run)
        next(attempts)
        farm.close()
        with pytest.raises(rollfarm.Error, match="closed before the rollout had finished"):
            next(attempts)
    assert statuses() == {"scored": 1, "cancelled": 1}


@pytest.mark.parametrize("way", ["os.kill(os.getpid(), signal.SIGINT)", "leave.set()"])
def test_ctrl_c_or_an_exit_cancels_and_does_not_wait_for_a_stuck_agent(
    local_server, python, run, statuses, way
):
    source = f"""
        import os, signal, sys, threading, rollfarm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        leave = threading.Event()
        def agent(episode, task):
            if task.id == "quick":
                return leave.wait()
            {way}
            threading.Event().wait()
        tasks = [rollfarm.Task("stuck"), rollfarm.Task("quick")]
        attempts = rollfarm.connect().rollout(tasks[: 1 + {"leave" in way}], agent, run=sys.argv[1])
        next(attempts)
    """
    env = {"ROLLFARM_URL": local_server.url, "ROLLFARM_TOKEN": local_server.token}
    done = python(source, run, env=env)
    assert done.stderr.splitlines()[-1:] == ([] if "leave" in way else ["KeyboardInterrupt"])
    assert statuses()["cancelled"] == 1


def test_an_agents_error_stops_the_rollout_or_is_masked_or_verified(farm, run, statuses):
    def agent(episode, task):
        solve(episode, task)
        raise KeyError("bug")

    with pytest.raises(KeyError, match="bug"):
        list(farm.rollout(TASKS, agent, attempts=4, concurrency=1, run=run))
    assert statuses() == {"cancelled": 1}
    for on_error, reward in [("mask", None), ("verify", 1.0)]:
        (done,) = farm.rollout(TASKS[:1], agent, on_error=on_error)
        assert (done.reward, type(done.error)) == (reward, KeyError)


def test_an_agent_at_its_limit_is_scored_and_a_broken_task_is_not(farm):
    limited = dataclasses.replace(TASKS[0], limits=rollfarm.Limits(steps=1))
    broken = dataclasses.replace(TASKS[1], setup="false")
    done = farm.rollout([limited, broken], lambda *given: [solve(*given), solve(*given)])
    assert {it.outcome.end_reason: it.reward for it in done} == {
        "step_limit": 1.0,
        "setup_failed": None,
    }


@pytest.mark.parametrize("where", ["remote", pytest.param("private", marks=pytest.mark.slow)])
def test_a_killed_rollout_resumes_without_repeating_finished_work(
    local_server, python, tmp_path, run, where
):
    source = """
        import os, sys, rollfarm
        tasks = [rollfarm.Task(name, verifier=rollfarm.Verifier("true")) for name in "aab"]
        def agent(episode, task):
            if len(made) == int(sys.argv[2]):
                os.kill(os.getpid(), 9)
            made.append(episode.id)
        made = []
        with rollfarm.connect(runtime="local") as farm:
            options = dict(attempts=2, concurrency=1, run=sys.argv[1], resume=True)
            done = list(farm.rollout(tasks, agent, **options))
            farm.flush()
        print(len(made), [it.resumed for it in done], {it.reward for it in done})
    """
    env = {"ROLLFARM_URL": local_server.url, "ROLLFARM_TOKEN": local_server.token}
    out = local_server.out
    if where == "private":
        env, out = {"ROLLFARM_WORKER_RUNTIMES": '["local"]'}, tmp_path / "rollouts"
    assert python(source, run, 3, env=env).returncode == -9
    if where == "private":
        eventually(lambda: not any((out / ".journal").iterdir()))
    assert python.output(source, run, -1, env=env) == f"3 {[True] * 3 + [False] * 3} {{1.0}}\n"
    groups = [table.to_pydict() for table in rollfarm.read_groups(out, run)]
    assert [(it["task_id"][0], it["attempt"], it["reward"]) for it in groups] == [
        (name, [0, 1], [1, 1]) for name in "aab"
    ]


def test_only_the_same_task_in_the_same_run_is_resumed_and_only_if_asked(farm, run):
    def resumed(tasks, **options):
        return {it.task.id: it.resumed for it in farm.rollout(tasks, solve, **options)}

    resumed(TASKS, run=run)
    changed = [TASKS[0], dataclasses.replace(TASKS[1], instruction="other")]
    assert resumed(changed, run=run, resume=True) == {"a": True, "b": False}
    assert resumed(TASKS[:1], run=f"{run}2", resume=True) == {"a": False}
    assert resumed(TASKS[:1], run=run) == {"a": False}


def test_the_progress_bar_counts_episodes_and_their_reward(farm, capsys):
    list(farm.rollout(TASKS, lambda episode, task: task.id == "a" and solve(episode, task)))
    assert capsys.readouterr().err == ""
    list(farm.rollout(TASKS, lambda e, task: task.id == "a" and solve(e, task), progress=True))
    last = capsys.readouterr().err.split("\r")[-1]
    assert "2/2" in last and "mean reward 0.500, 0 without" in last


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tasks": TASKS[0]}, "tasks must be a list"),
        ({"tasks": ["a"]}, "must hold rollfarm.Task"),
        ({"agent": None}, "agent must be a function"),
        ({"attempts": 0}, "attempts"),
        ({"concurrency": 0}, "concurrency"),
        ({"enough": 2}, "enough must be a whole number from 1 to 1"),
        ({"resume": True}, "needs run="),
        ({"on_error": "ignore"}, "on_error"),
        ({"metadata": {1j}}, "metadata"),
    ],
)
def test_a_bad_rollout_is_refused_before_it_starts(farm, options, problem):
    with pytest.raises(rollfarm.InvalidInput, match=problem):
        farm.rollout(**{"tasks": TASKS, "agent": solve, **options})


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({}, "nothing to annotate"),
        ({"token_ids": [1, 2], "logprobs": []}, "logprobs has 0 values for 2 token_ids"),
        ({"token_ids": [[1]]}, "token_ids must be a flat list"),
        ({"token_ids": [-100]}, "token_ids must be a flat list"),
        ({"token_ids": [1], "loss_mask": [0.5]}, "only 0 and 1"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"messages": [{"content": "hi"}]}, r"messages\[0\]\['role'\]"),
    ],
)
def test_a_bad_annotation_names_its_cause(farm, fields, problem):
    with pytest.raises(rollfarm.InvalidInput, match=problem):
        farm.annotate("any", **fields)


def test_a_group_is_read_with_its_tokens_and_advantages_and_unscored_marked(
    farm, local_server, run
):
    call = {"id": "c", "type": "function", "function": {"name": "sh", "arguments": {"a": 1}}}
    messages = [{"role": "assistant", "content": "\ud800", "tool_calls": [call], "name": "x"}]
    with farm.group(TASKS[0], 3, run=run) as (good, bad, unscored):
        good.annotate(token_ids=[1], loss_mask=[0], policy_version=1)
        good.annotate(token_ids=numpy.array([1, 2]), loss_mask=numpy.array([0, 1]))
        bad.annotate(messages=messages, token_ids=[3, 4], policy_version="old")
        bad.annotate(token_ids=[3, 5], policy_version="new")
        solve(good, None)
        good.verify(), bad.verify(), unscored.cancel()
    farm.annotate(good.id, token_ids=[1, 2], logprobs=numpy.array([0, -0.25], "float16"))
    farm.grade([(TASKS[1], None)] * 2, run=run)
    farm.flush()
    group, graded = rollfarm.read_groups(local_server.out, run)
    wanted = {
        "episode_id": [good.id, bad.id, bad.id, unscored.id],
        "scored": [True, True, True, False],
        "reward": [1, 0, 0, None],
        "advantage": [1, -1, -1, None],
        "token_ids": [[1, 2], [3, 4], [3, 5], None],
        "logprobs": [[0, -0.25], None, None, None],
        "loss_mask": [[False, True], None, None, None],
        "policy_version": ["1", "old", "new", None],
    }
    assert group.select(list(wanted)).to_pydict() == wanted
    (message,) = group["messages"][1].as_py()
    assert (message["content"], message["extra"]) == ("\ufffd", '{"name": "x"}')
    assert message["tool_calls"] == [{"id": "c", "name": "sh", "arguments": '{"a": 1}'}]
    assert graded.schema == group.schema and graded["advantage"].to_pylist() == [0, 0]
    with pytest.raises(rollfarm.InvalidInput, match="no episodes of the run 'other'"):
        rollfarm.read_groups(local_server.out, "other")


def test_the_manuals_example_prints_what_it_says(python):
    source = example("rollouts.md", "From tasks to a batch")
    printed = python.output(source, env={"ROLLFARM_WORKER_RUNTIMES": '["local"]'})
    assert printed.splitlines() == promised(source) != []
