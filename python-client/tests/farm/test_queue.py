"""Waiting for room, and keeping it with a lease."""

from harness import eventually, records
from harness.rpc import checked_by, ending, refusal
from rollfarm.v1 import farm_pb2

QUEUED = "rollfarm_queued_episodes"
ABANDONED = 'rollfarm_episodes_total{status="abandoned"}'


def test_ten_times_the_capacity_waits_in_order_and_all_finishes(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 2})
    running = [rpc.open().episode_id for _ in range(2)]
    waiting = []
    for count in range(1, 19):
        waiting.append(rpc.open(wait=False))
        rpc.await_metric(QUEUED, count)
    while waiting:
        assert not any(call.done() for call in waiting)
        rpc.close(running.pop(0))
        running.append(waiting.pop(0).result(timeout=60).episode_id)
        assert rpc.sh(running[-1], "echo ok").observation.stdout == b"ok\n"


def test_a_full_queue_refuses_at_once_and_has_room_again_later(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 1}, queue={"size": 1})
    running, waiting = rpc.open().episode_id, rpc.open(wait=False)
    rpc.await_metric(QUEUED, 1)
    code, message = refusal(rpc.open, request_id="later")
    assert code == "RESOURCE_EXHAUSTED"
    assert "queue.size" in message
    rpc.close(running)
    rpc.close(waiting.result().episode_id)
    assert not rpc.open(request_id="later").HasField("outcome")


def test_a_wait_that_runs_out_is_a_farm_error_with_no_reward(own_rpc):
    rpc = own_rpc(args=["--no-worker"], queue={"wait": "200ms"})
    assert ending(rpc.open(checked_by("true")).outcome) == ("farm_error", "queue_timeout", None)
    rpc.flush()
    (row,) = records(rpc.server.out, "episodes")
    assert (row["status"], row["reward"], row["started_at"]) == ("farm_error", None, None)


def test_a_request_made_before_any_worker_joins_waits_for_one(own_rpc):
    rpc = own_rpc(args=["--no-worker"])
    assert refusal(rpc.open, runtime="locla")[0] == "FAILED_PRECONDITION"
    calls = [rpc.open(runtime=runtime, wait=False) for runtime in ["", "local"]]
    rpc.await_metric(QUEUED, 2)
    rpc.server.start_worker({"worker": {"runtimes": ["local"]}})
    assert [call.result().runtime for call in calls] == ["local", "local"]


def test_forks_that_do_not_all_fit_are_refused_and_nothing_happens(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 3})
    parent = rpc.open().episode_id
    code, message = refusal(rpc.Fork, farm_pb2.ForkRequest(episode_id=parent, count=3))
    assert code == "RESOURCE_EXHAUSTED"
    assert "room for 2 more episodes" in message
    response = rpc.Fork(farm_pb2.ForkRequest(episode_id=parent, count=2))
    assert (response.snapshot.observation.index, len(response.forks)) == (0, 2)


def test_only_an_episode_that_is_neither_renewed_nor_in_a_call_is_abandoned(own_rpc):
    rpc = own_rpc(farm={"lease": "3s"})
    busy = rpc.open().episode_id
    long_step = rpc.sh(busy, "until test -e go; do sleep 0.1; done", wait=False)
    renewed = rpc.open().episode_id
    left = rpc.open(checked_by("true")).episode_id

    def renew(*ids):
        return rpc.RenewLeases(farm_pb2.RenewLeasesRequest(episode_ids=ids)).ended_episode_ids

    eventually(lambda: renew(renewed) or rpc.metrics()[ABANDONED])
    assert renew(busy, renewed, left, "unknown") == [left, "unknown"]
    assert ending(rpc.verify(left)) == ("abandoned", "lease_expired", None)
    rpc.sh(busy, "touch go")
    assert long_step.result().observation.exit_code == 0


def test_a_queued_request_whose_client_has_gone_is_abandoned_in_the_queue(own_rpc):
    rpc = own_rpc(args=["--no-worker"], farm={"lease": "200ms"})
    call = rpc.open(wait=False)
    rpc.await_metric(QUEUED, 1)
    call.cancel()
    rpc.await_metric(ABANDONED, 1)
    assert rpc.metrics()[QUEUED] == 0


def test_cancelling_does_not_wait_for_a_step_or_a_verifier(rpc):
    episode = rpc.open().episode_id
    step = rpc.sh(episode, "touch begun; sleep 1000", wait=False)
    rpc.await_file(episode, "begun")
    assert ending(rpc.close(episode, cancel=True)) == ("cancelled", "cancelled", None)
    assert step.result().observation.exit_code == 137

    episode = rpc.open(checked_by("sleep 1000")).episode_id
    verifying = rpc.Verify(farm_pb2.VerifyRequest(episode_id=episode), wait=False)
    renewal = farm_pb2.RenewLeasesRequest(episode_ids=[episode])
    eventually(lambda: rpc.RenewLeases(renewal).ended_episode_ids)
    assert ending(rpc.close(episode, cancel=True)) == ("cancelled", "cancelled", None)
    assert ending(verifying.result().outcome) == ("cancelled", "cancelled", None)
