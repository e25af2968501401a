"""`rollfarm.aio`, and the blocking client beside event loops."""

import asyncio
import inspect
import os
from contextlib import closing

import pytest

import rollfarm
from harness import eventually, records
from harness.relay import Relay
from rollfarm import Task, Verifier, aio

TASK = Task("aio", verifier=Verifier("test -e /tmp/done"))


def connect(server):
    return aio.connect(server.url, token=server.token)


@pytest.mark.parametrize("name", ["Farm", "Episode", "Stream", "Terminal", "Forward"])
def test_both_clients_have_the_same_names_and_parameters(name):
    def surface(kind):
        members = inspect.getmembers(kind)
        return {
            name: callable(member) and inspect.signature(member).parameters
            for name, member in members
            if not name.startswith("_")
        }

    assert surface(getattr(rollfarm, name)) == surface(getattr(aio, name))


def test_a_whole_episode_runs_with_await(server, tmp_path):
    large = os.urandom(6 << 20)

    async def main():
        async with connect(server) as farm, farm.episode(TASK) as episode:
            await episode.write("/tmp/out/large", large)
            assert await episode.read("/tmp/out/large") == large
            await episode.download("/tmp/out", tmp_path)
            async with episode.stream(["cat"], stdin=large) as stream:
                assert b"".join([data async for _, data in stream]) == large
            await episode.shell("touch /tmp/done")
            return await episode.verify()

    assert asyncio.run(main()).reward == 1
    assert (tmp_path / "large").read_bytes() == large


def test_one_client_serves_one_loop_after_another(server):
    farm = asyncio.run(connect(server))
    episode = asyncio.run(farm.episode(TASK))
    asyncio.run(episode.shell("touch /tmp/done"))
    assert asyncio.run(episode.verify()).reward == 1
    asyncio.run(farm.close())


def test_the_blocking_client_works_inside_a_running_loop(server):
    async def cell():
        with rollfarm.connect(server.url, token=server.token) as farm:
            return list(farm.episode(TASK).stream(["echo", "ok"]))

    assert asyncio.run(cell()) == [("stdout", b"ok\n")]


def test_hundreds_of_calls_share_a_few_connections(server):
    async def main():
        async with aio.connect(relay.url, token=server.token) as farm:
            batches = [farm.grade([(checks[number % 2], "")]) for number in range(200)]
            return [outcome.reward for (outcome,) in await asyncio.gather(*batches)]

    checks = [Task("t", verifier=Verifier(python=f"assert {value}")) for value in (0, 1)]
    with closing(Relay(server.url)) as relay:
        assert asyncio.run(main()) == [0, 1] * 100
        assert relay.accepted <= 4


def test_a_stream_that_nobody_reads_stalls_no_other_call(server):
    async def main():
        async with connect(server) as farm:
            noisy, quiet = await asyncio.gather(farm.episode(TASK), farm.episode(TASK))
            async with noisy.stream(["yes"]) as stream:
                await anext(stream)
                return [(await quiet.exec(["echo", "ok"])).text for _ in range(20)]

    assert asyncio.run(main()) == ["ok\n"] * 20


def test_cancelling_a_task_cancels_its_episode_and_no_other(server):
    async def hang(farm, started):
        async with farm.episode(TASK, run="aio-cancelled") as episode:
            started.set()
            await episode.shell("sleep 1000")

    async def main():
        async with connect(server) as farm, farm.episode(TASK) as other:
            started = asyncio.Event()
            hanging = asyncio.create_task(hang(farm, started))
            await started.wait()
            hanging.cancel()
            with pytest.raises(asyncio.CancelledError):
                await hanging
            assert (await other.shell("echo ok")).text == "ok\n"
            await farm.flush()

    asyncio.run(main())
    rows = [row for row in records(server.out, "episodes") if row["run"] == "aio-cancelled"]
    assert [row["status"] for row in rows] == ["cancelled"]


def test_a_lost_reply_is_asked_for_again(server):
    async def main():
        async with aio.connect(relay.url, token=server.token) as farm:
            episode = await farm.episode(TASK)
            relay.cut_at(b"LOST-REPLY")
            result = await episode.shell("echo ran >> /tmp/runs; echo lost-reply | tr a-z A-Z")
            return result.text, await episode.read("/tmp/runs")

    with closing(Relay(server.url)) as relay:
        assert asyncio.run(main()) == ("LOST-REPLY\n", b"ran\n")
        assert relay.cuts == 1


def test_a_held_episode_outlasts_a_blocked_loop_and_a_dropped_one_does_not(serve):
    server = serve({"farm": {"lease": "3s"}})
    watcher = server.connect()

    def abandoned():
        watcher.flush()
        return [row["episode_id"] for row in records(server.out, "episodes")]

    async def main():
        async with connect(server) as farm, farm.episode(TASK) as held:
            dropped = (await farm.episode(TASK)).id
            # This blocks the loop until a lease that is younger than `held`'s has run out.
            assert eventually(abandoned) == [dropped]
            assert (await held.shell("echo ok")).text == "ok\n"

    asyncio.run(main())


def test_a_private_farm_outlives_the_loop_that_started_it(tmp_path):
    farm = asyncio.run(aio.connect(out=tmp_path))
    (outcome,) = asyncio.run(farm.grade([(TASK, None)]))
    asyncio.run(farm.close())
    assert [row["episode_id"] for row in records(tmp_path, "episodes")] == [outcome.episode_id]
    assert outcome.reward == 0
