"""Who may use each port, and the standard services on them."""

import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from harness import eventually
from harness.rpc import SERVICE, checked_by, fetch, refusal
from rollfarm.v1 import task_pb2

REFLECTION = [
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ["v1", "v1alpha"]
]
GUARDED = [
    *(f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods),
    "/rollfarm.worker.Dispatch/Join",
    "/rollfarm.worker.Dispatch/Pipe",
    *REFLECTION,
]


def wrong_headers(token):
    values = ["Bearer", "Bearer wrong", f"Bearer {token[:-1]}", f"Bearer {token}0", token]
    return [[], *([("authorization", value)] for value in values)]


@pytest.mark.parametrize("method", GUARDED)
def test_a_grpc_method_needs_the_token(rpc, method):
    def call(metadata):
        return list(rpc.channel.stream_stream(method)(iter([b""]), metadata=metadata))

    for metadata in wrong_headers(rpc.server.token):
        assert refusal(call, metadata)[0] == "UNAUTHENTICATED"
    try:
        call(rpc.metadata)
    except grpc.RpcError as error:
        assert error.code().name in ["INVALID_ARGUMENT", "NOT_FOUND"]


def test_metrics_need_the_token_and_healthz_does_not(rpc):
    for headers in wrong_headers(rpc.server.token):
        request = urllib.request.Request(f"{rpc.server.http}/metrics", headers=dict(headers))
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(request)
    with fetch(f"{rpc.server.http}/healthz") as response:
        assert response.read() == b"ok\n"


def test_a_worker_with_the_wrong_token_exits_and_says_why(local_server, cli):
    env = {"ROLLFARM_TOKEN": "wrong", "ROLLFARM_WORKER_RUNTIMES": "local"}
    result = cli("worker", "--url", local_server.url, env=env)
    assert result.returncode == 1
    assert "the token is wrong" in result.stderr


@pytest.mark.parametrize("service", ["", SERVICE.full_name])
def test_grpc_health_needs_no_token(rpc, service):
    response = health_pb2_grpc.HealthStub(rpc.channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert response.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("method", REFLECTION)
def test_reflection_describes_the_public_api_and_not_the_workers(rpc, method):
    ask = reflection_pb2.ServerReflectionRequest
    call = rpc.channel.stream_stream(
        method, ask.SerializeToString, reflection_pb2.ServerReflectionResponse.FromString
    )
    requests = [ask(list_services=""), ask(file_containing_symbol=SERVICE.full_name)]
    services, files = call(iter(requests), metadata=rpc.metadata)
    names = {service.name for service in services.list_services_response.service}
    assert {name for name in names if name.startswith("rollfarm")} == {SERVICE.full_name}
    assert b"OpenEpisode" in files.file_descriptor_response.file_descriptor_proto[0]


def test_metrics_count_what_happened(own_rpc):
    rpc = own_rpc()
    assert rpc.metrics()['rollfarm_episodes_total{status="farm_error"}'] == 0
    scored, live = (rpc.open(checked_by("true")).episode_id for _ in range(2))
    for _ in range(3):
        rpc.sh(scored, "true")
    rpc.verify(scored)
    rpc.open(task_pb2.Task(id="broken", setup="false"))
    expected = {
        'rollfarm_episodes_total{status="scored"}': 1,
        'rollfarm_episodes_total{status="task_error"}': 1,
        'rollfarm_step_seconds_count{kind="exec"}': 3,
        'rollfarm_step_seconds_bucket{kind="exec",le="+Inf"}': 3,
        'rollfarm_workers{state="ready"}': 1,
        "rollfarm_episode_start_seconds_count": 2,
        "rollfarm_queue_wait_seconds_count": 3,
        "rollfarm_queued_episodes": 0,
        "rollfarm_running_episodes": 1,
    }
    metrics = rpc.metrics()
    assert {name: metrics[name] for name in expected} == expected
    assert not any(live in name or "checked" in name for name in metrics)

    def pool_is_reported():
        metrics = rpc.metrics()
        taken = metrics["rollfarm_pool_hits_total"] + metrics["rollfarm_pool_misses_total"]
        return taken == 3 and metrics["rollfarm_slots"] > 0

    eventually(pool_is_reported)


def test_a_client_that_cancels_many_calls_at_once_keeps_its_connection(rpc):
    episode = rpc.open().episode_id
    witness = rpc.sh(episode, "until test -e go; do sleep 0.1; done; echo done", wait=False)
    for _ in range(3000):
        rpc.sh("no such episode", "true", wait=False).cancel()
    rpc.sh(episode, "touch go")
    assert witness.result().observation.stdout == b"done\n"
    rpc.close(episode)
