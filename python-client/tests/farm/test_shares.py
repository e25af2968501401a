"""Who gets room when there is not enough: shares, priorities, quotas and a full queue."""

import asyncio
import pickle
from concurrent.futures import FIRST_COMPLETED, wait

import grpc
import pytest

import rollfarm
from harness import eventually, records
from harness.rpc import checked_by
from rollfarm.v1 import farm_pb2

TASK = rollfarm.Task("test", verifier=rollfarm.Verifier("true"))


def await_queued(rpc, count):
    eventually(lambda: rpc.status().queued == count)


def connect(rpc, name):
    return rpc.server.connect(token=(rpc.server.folder / name).read_text())


def held(rpc):
    return {(run.client, run.name): run.episodes for run in rpc.status().runs}


def test_room_is_divided_by_the_shares_of_clients_and_then_of_runs(own_rpc, pool):
    rpc = own_rpc(
        worker={"max_episodes": 6},
        clients={"ann": {"token_file": "ann", "share": 2}},
        runs={"main": {"share": 3}},
    )
    operator, ann = rpc.server.connect(), connect(rpc, "ann")
    with operator.group(TASK, 6, run="blocker"):
        # The least entitled come first, and a priority counts only within its client.
        wants = [(operator, "eager", 99), (ann, "side", 0), (ann, "main", 0)]
        for place, (farm, run, priority) in enumerate(wants, 1):
            for _ in range(6):
                pool.submit(farm.episode, TASK, run=run, priority=priority)
            await_queued(rpc, 6 * place)
    await_queued(rpc, 12)
    assert held(rpc) == {("default", "eager"): 2, ("ann", "side"): 1, ("ann", "main"): 3}


def test_the_highest_priority_goes_first_and_equals_go_in_order(own_rpc, pool):
    rpc = own_rpc(worker={"max_episodes": 1})
    farm = rpc.server.connect()
    running, waiting, served = farm.episode(TASK), {}, []
    for place, priority in enumerate([-1, 0, 5, 0, 5]):
        waiting[pool.submit(farm.episode, TASK, priority=priority)] = place
        await_queued(rpc, place + 1)
    while waiting:
        running.close()
        (call,) = wait(waiting, 60, FIRST_COMPLETED).done
        running = call.result()
        served.append(waiting.pop(call))
    assert served == [2, 4, 1, 3, 0]


def test_an_urgent_batch_is_graded_before_one_that_came_earlier(own_rpc, pool):
    rpc = own_rpc(args=["--no-worker"])
    farm, calls = rpc.server.connect(), []
    for priority in 0, 1:
        calls.append(pool.submit(farm.grade, [(TASK, None)], priority=priority, seed=priority))
        await_queued(rpc, len(calls))
    rpc.server.start_worker({"worker": {"runtimes": ["local"], "max_grades": 1}})
    assert [call.result(timeout=60)[0].reward for call in calls] == [1, 1]
    farm.flush()
    rows = sorted(records(rpc.server.out, "episodes"), key=lambda row: row["started_at"])
    assert [row["seed"] for row in rows] == [1, 0]


def test_a_quota_makes_its_holder_wait_and_nobody_else(own_rpc, pool):
    rpc = own_rpc(
        clients={"ann": {"token_file": "ann", "max_episodes": 1, "max_queued": 1}},
        runs={"small": {"max_episodes": 1}},
    )
    operator, ann = rpc.server.connect(), connect(rpc, "ann")
    running = [ann.episode(TASK, run="one"), operator.episode(TASK, run="small")]
    waiting = [
        pool.submit(ann.episode, TASK, run="another"),
        pool.submit(operator.episode, TASK, run="small"),
    ]
    await_queued(rpc, 2)
    with pytest.raises(rollfarm.Refused, match="max_queued"):
        ann.episode(TASK)
    assert operator.episode(TASK).verify().reward == 1
    assert rpc.status().queued == 2
    for episode, call in zip(running, waiting, strict=True):
        episode.close()
        call.result(timeout=60).close()


def test_a_quota_of_gradings_paces_a_batch(own_rpc):
    rpc = own_rpc(runs={"slow": {"max_grades": 1}})
    endless = rollfarm.Task("endless", verifier=rollfarm.Verifier("sleep 1000"))

    async def main():
        async with rollfarm.aio.connect(rpc.server.url, token=rpc.server.token) as farm:
            batch = asyncio.create_task(farm.grade([(endless, None)] * 3, run="slow"))
            await asyncio.to_thread(eventually, lambda: rpc.status().queued)
            assert (await farm.grade([(TASK, None)]))[0].reward == 1
            assert [(run.name, run.grades) for run in rpc.status().runs] == [("slow", 1)]
            batch.cancel()

    asyncio.run(main())


def test_a_full_queue_says_when_to_try_again(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 2}, queue={"size": 1})
    farm = rpc.server.connect()
    with farm.group(TASK, 2):
        waiting = rpc.open(wait=False)
        await_queued(rpc, 1)
        for ask in lambda: farm.episode(TASK), lambda: farm.group(TASK, 2):
            with pytest.raises(rollfarm.Refused) as refused:
                ask()
            error = refused.value
            assert error.code == "RESOURCE_EXHAUSTED" and error.retry_after > 0
            said = float(str(error).partition("try again in ")[2].split()[0])
            assert error.retry_after == pytest.approx(said, abs=0.06)
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == (str(error), vars(error))
        with pytest.raises(grpc.RpcError) as bare:
            rpc.open()
        assert int(dict(bare.value.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    assert not waiting.result().HasField("outcome")


def test_no_clock_runs_in_the_queue(own_rpc, pool):
    rpc = own_rpc(worker={"max_episodes": 1, "max_grades": 1})
    farm = rpc.server.connect()
    brief = rollfarm.Task(
        "brief", limits=rollfarm.Limits(time=4), verifier=rollfarm.Verifier("true", timeout=4)
    )
    endless = checked_by("sleep 1000")
    grading = rpc.Grade(iter([farm_pb2.GradeRequest(request_id="endless", task=endless)]))
    eventually(lambda: rpc.status().workers[0].grades)
    with farm.episode(TASK):
        calls = pool.submit(farm.episode, brief), pool.submit(farm.grade, [(brief, None)])
        await_queued(rpc, 2)
        waited = rpc.status().longest_wait_seconds
        eventually(lambda: rpc.status().longest_wait_seconds > waited + 4)
    grading.cancel()
    episode = calls[0].result(timeout=60)
    assert episode.exec(["true"], timeout=4).exit_code == 0
    for outcome in episode.verify(), *calls[1].result(timeout=60):
        assert (outcome.reward, outcome.end_reason) == (1, "completed")
