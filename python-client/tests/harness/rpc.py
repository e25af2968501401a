"""The farm as a stranger's client sees it: through grpcio, with no retries and no leases."""

import urllib.request

import grpc

from harness import eventually
from rollfarm.v1 import episode_pb2, farm_pb2, task_pb2

SERVICE = farm_pb2.DESCRIPTOR.services_by_name["Farm"]
OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
]
TASK = task_pb2.Task(id="test")


class Rpc:
    """`rpc.Step(request)` and so on call the methods; the rest are shorthands."""

    def __init__(self, server, url=None, *, token=None):
        self.server = server
        self.channel = grpc.insecure_channel((url or server.url).removeprefix("http://"), OPTIONS)
        self.metadata = [("authorization", f"Bearer {token or server.token}")]

    def __getattr__(self, name):
        method = SERVICE.methods_by_name[name]
        make = self.channel.stream_stream if method.client_streaming else self.channel.unary_unary
        call = make(
            f"/{SERVICE.full_name}/{name}",
            lambda request: request.SerializeToString(),
            getattr(farm_pb2, method.output_type.name).FromString,
        )

        def invoke(request, *, wait=True):
            return (call if wait else call.future)(request, metadata=self.metadata)

        return invoke

    def open(self, task=TASK, *, request_id="", wait=True, **options):
        request = farm_pb2.OpenEpisodeRequest(request_id=request_id, task=task, options=options)
        return self.OpenEpisode(request, wait=wait)

    def step(self, episode_id, action, *, request_id="", input=b"", wait=True):
        request = farm_pb2.StepRequest(
            request_id=request_id, episode_id=episode_id, action=action, input=input
        )
        return self.Step(request, wait=wait)

    def sh(self, episode_id, script, **options):
        return self.step(episode_id, sh(script), **options)

    def await_file(self, episode_id, path):
        eventually(lambda: self.sh(episode_id, f"test -e {path}").observation.exit_code == 0)

    def verify(self, episode_id):
        return self.Verify(farm_pb2.VerifyRequest(episode_id=episode_id)).outcome

    def close(self, episode_id, cancel=False):
        request = farm_pb2.CloseEpisodeRequest(episode_id=episode_id, cancel=cancel)
        return self.CloseEpisode(request).outcome

    def flush(self):
        self.Flush(farm_pb2.FlushRequest())

    def status(self):
        return self.GetStatus(farm_pb2.GetStatusRequest())

    def metrics(self):
        """Each sample, by its name with its labels."""
        request = urllib.request.Request(f"{self.server.http}/metrics", headers=dict(self.metadata))
        with fetch(request) as response:
            lines = response.read().decode().splitlines()
        samples = (line.rpartition(" ") for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}

    def await_metric(self, name, value):
        eventually(lambda: self.metrics().get(name) == value)


def fetch(request):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)


def sh(script):
    return episode_pb2.Action(exec={"argv": ["sh", "-c", script]})


def checked_by(command, **fields):
    """A task whose verifier is this shell command."""
    return task_pb2.Task(id="checked", verifier={"command": {"command": command}}, **fields)


def refusal(call, *args, **options):
    """The name of the code that a call is refused with, and the message."""
    try:
        result = call(*args, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError(f"not refused: {result}")


def ending(outcome):
    """The status, the end reason and the reward."""
    status = episode_pb2.Status.Name(outcome.status).removeprefix("STATUS_").lower()
    return status, outcome.end_reason, outcome.reward if outcome.HasField("reward") else None
