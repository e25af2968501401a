"""Groups of episodes, which start together or not at all."""

import asyncio
import dataclasses

import pytest

import rollfarm
from harness import eventually, records

TASK = rollfarm.Task("test", verifier=rollfarm.Verifier("test -e done"))


@pytest.fixture
def farm(local_server):
    with local_server.connect() as client:
        yield client


def test_a_group_is_a_list_of_separate_episodes_recorded_under_its_id(farm, local_server):
    with farm.group(TASK, 3, run="grouped", seed=7, attempt=10) as group:
        assert isinstance(group, list)
        group[0].write("done", "")
        assert [episode.verify().reward for episode in group[:2]] == [1, 0]
    farm.flush()
    rows = [row for row in records(local_server.out, "episodes") if row["group_id"] == group.id]
    rows.sort(key=lambda row: row["attempt"])
    assert [row["episode_id"] for row in rows] == [episode.id for episode in group]
    assert [(row["attempt"], row["status"], row["run"]) for row in rows] == [
        (10, "scored", "grouped"),
        (11, "scored", "grouped"),
        (12, "unscored", "grouped"),
    ]


def test_a_group_starts_from_a_snapshot(farm):
    with farm.episode(TASK) as parent:
        parent.write("done", "")
        snapshot = parent.snapshot()
    with farm.group(None, 2, snapshot=snapshot) as group:
        assert [episode.verify().reward for episode in group] == [1, 1]


def test_ctrl_c_cancels_every_episode_of_a_group(farm):
    with pytest.raises(KeyboardInterrupt), farm.group(TASK, 2) as group:
        raise KeyboardInterrupt
    assert [episode.verify().status for episode in group] == ["cancelled"] * 2


def test_if_one_cannot_start_none_does_and_the_cause_is_raised(own_rpc):
    # Each of two workers takes one, and only the first has the folder that the task mounts.
    rpc = own_rpc(args=["--no-worker"])
    for count, mounts in enumerate([{"data": rpc.server.folder}, {}], 1):
        config = {"worker": {"runtimes": ["local"], "max_episodes": 1}, "mounts": mounts}
        rpc.server.start_worker(config)
        eventually(lambda count=count: len(rpc.status().workers) == count)
    farm = rpc.server.connect()
    with pytest.raises(rollfarm.EpisodeEnded, match="data") as ended:
        farm.group(dataclasses.replace(TASK, mounts={"/data": "data"}), 2)
    assert (ended.value.outcome.status, ended.value.outcome.reward) == ("task_error", None)
    farm.flush()
    rows = records(rpc.server.out, "episodes")
    assert sorted(row["status"] for row in rows) == ["cancelled", "task_error"]


def test_a_group_that_can_never_fit_is_refused_at_once(own_rpc):
    farm = own_rpc(worker={"max_episodes": 4}, runs={"small": {"max_episodes": 2}}).server.connect()
    for count, run, most in [(5, "large", 4), (3, "small", 2)]:
        with pytest.raises(rollfarm.Refused, match=f"allow {most} episodes") as refused:
            farm.group(TASK, count, run=run)
        assert (refused.value.code, refused.value.retry_after) == ("FAILED_PRECONDITION", None)


@pytest.mark.parametrize("options", [{"count": 0}, {"count": 1.5}, {"count": 1, "priority": 2**31}])
def test_a_bad_count_or_priority_is_named(farm, options):
    with pytest.raises(rollfarm.InvalidInput, match=list(options)[-1]):
        farm.group(TASK, **options)


def test_two_trainers_that_each_want_8_of_12_both_finish(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 12})

    async def train(run):
        async with rollfarm.aio.connect(rpc.server.url, token=rpc.server.token) as farm:
            async with farm.group(TASK, 8, run=run) as group:
                started.append(run)
                if len(started) == 1:
                    await asyncio.to_thread(eventually, lambda: rpc.status().queued)
                    held = sorted((each.episodes, each.queued) for each in rpc.status().runs)
                    assert held == [(0, 8), (8, 0)]
                await asyncio.gather(*(episode.write("done", "") for episode in group))
                return [(await episode.verify()).reward for episode in group]

    async def main():
        return await asyncio.gather(train("one"), train("other"))

    started = []
    assert asyncio.run(main()) == [[1] * 8] * 2


def test_single_episodes_do_not_take_the_room_that_a_group_waits_for(own_rpc, pool):
    rpc = own_rpc(worker={"max_episodes": 2}, queue={"reservation": "1h"})
    farm = rpc.server.connect()
    first, second = farm.episode(TASK), farm.episode(TASK)
    group = pool.submit(farm.group, TASK, 2)
    eventually(lambda: rpc.status().queued == 2)
    single = pool.submit(farm.episode, TASK)
    eventually(lambda: rpc.status().queued == 3)
    first.close()
    second.close()
    with group.result(timeout=60):
        assert rpc.status().queued == 1
    single.result(timeout=60).close()
