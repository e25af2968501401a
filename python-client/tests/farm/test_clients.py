"""Tokens: each client has its own episodes, and workers and clients cannot act as each other."""

import socket
import stat
from contextlib import closing

import grpc
import pytest

import rollfarm
from harness import eventually, records
from harness.processes import Server
from harness.rpc import TASK, Rpc, checked_by, ending, refusal, sh
from rollfarm.v1 import episode_pb2, farm_pb2

LOCAL = {"worker": {"runtimes": ["local"]}}


@pytest.fixture(scope="module")
def shared(binary, state_dir, tmp_path_factory):
    """Its token files are missing, so the farm makes them."""
    config = {
        **LOCAL,
        "farm": {"worker_token_file": "workers"},
        "clients": {name: {"token_file": name} for name in ["ann", "bob"]},
    }
    with closing(Server(binary, tmp_path_factory.mktemp("clients"), config)) as server:
        yield server.wait_until_ready()


def token(server, name):
    return server.token if name == "default" else (server.folder / name).read_text().strip()


@pytest.fixture
def client(shared):
    made = []

    def dial(name):
        made.append(Rpc(shared, token=token(shared, name)))
        return made[-1]

    yield dial
    for rpc in made:
        rpc.channel.close()


def streamed(call, request):
    return list(call(iter([request])))


CALLS = {
    "step": lambda rpc, id: rpc.sh(id, "touch stolen"),
    "stream": lambda rpc, id: streamed(
        rpc.StreamStep,
        farm_pb2.StreamStepRequest(start={"episode_id": id, "action": sh("touch stolen")}),
    ),
    "fork": lambda rpc, id: rpc.Fork(farm_pb2.ForkRequest(episode_id=id, count=1)),
    "forward": lambda rpc, id: streamed(
        rpc.Forward, farm_pb2.ForwardRequest(start={"episode_id": id, "port": rpc.port})
    ),
    "attach": lambda rpc, id: rpc.Attach(farm_pb2.AttachRequest(episode_id=id)),
    "verify": lambda rpc, id: rpc.verify(id),
    "close": lambda rpc, id: rpc.close(id, cancel=True),
}


@pytest.mark.parametrize("other", ["bob", "default"])
def test_anothers_episode_looks_like_none_at_all(client, other):
    ann, other = client("ann"), client(other)
    episode = ann.open(checked_by("test ! -e stolen")).episode_id
    unknown = episode[:-1] + ("1" if episode[-1] == "0" else "0")

    def check():
        for name, call in CALLS.items():
            code, message = refusal(call, other, episode)
            assert code == "NOT_FOUND", name
            assert refusal(call, other, unknown) == (code, message.replace(episode, unknown))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        other.port = listener.getsockname()[1]
        check()
        assert ann.sh(episode, "true").observation.index == 0
        assert ending(ann.verify(episode)) == ("scored", "completed", 1)
        check()


def test_a_client_cannot_keep_anothers_episode_alive(own_rpc):
    ann = own_rpc(farm={"lease": "500ms"}, clients={"bob": {"token_file": "bob"}})
    episode = ann.open().episode_id
    bob = Rpc(ann.server, token=token(ann.server, "bob"))

    def abandoned_though_renewed():
        renewed = bob.RenewLeases(farm_pb2.RenewLeasesRequest(episode_ids=[episode]))
        assert renewed.ended_episode_ids == [episode]
        return ann.metrics()['rollfarm_episodes_total{status="abandoned"}']

    with bob.channel:
        eventually(abandoned_though_renewed)


def test_anothers_request_id_replays_nothing(client):
    ann, bob = client("ann"), client("bob")

    def both(call):
        first = call(ann)
        assert call(ann) == first
        return first, call(bob)

    hers, his = both(lambda rpc: rpc.open(request_id="open").episode_id)
    assert hers != his
    group = farm_pb2.OpenGroupRequest(episode={"request_id": "group", "task": TASK}, count=2)
    groups = both(lambda rpc: rpc.OpenGroup(group))
    assert groups[0].group_id != groups[1].group_id
    assert len({opened.episode_id for each in groups for opened in each.episodes}) == 4
    row = farm_pb2.GradeRequest(request_id="row", task=checked_by("true"))
    assert len(set(both(lambda rpc: streamed(rpc.Grade, row)[0].outcome.episode_id))) == 2

    ann.sh(hers, "echo secret", request_id="step")
    fork = farm_pb2.ForkRequest(request_id="fork", episode_id=hers, count=1)
    ann.Fork(fork)
    for _ in "live", "ended":
        assert refusal(bob.sh, hers, "echo secret", request_id="step")[0] == "NOT_FOUND"
        assert refusal(bob.Fork, fork)[0] == "NOT_FOUND"
        ann.close(hers)


def test_anothers_snapshot_is_not_found(client):
    ann, bob = client("ann"), client("bob")
    step = ann.step(ann.open().episode_id, episode_pb2.Action(snapshot={}))
    request = farm_pb2.OpenEpisodeRequest(snapshot_id=step.observation.snapshot_id)
    assert not ann.OpenEpisode(request).HasField("outcome")
    assert refusal(bob.OpenEpisode, request)[0] == "NOT_FOUND"
    group = farm_pb2.OpenGroupRequest(episode=request, count=2)
    assert refusal(bob.OpenGroup, group)[0] == "NOT_FOUND"


def test_only_the_operator_sees_anothers_runs(client):
    ann, bob = client("ann"), client("bob")
    ann.open(run="her-run")
    bob.open(run="his-run")
    assert {run.client for run in bob.status().runs} == {"bob"}
    assert "her-run" not in str(bob.metrics())
    seen = {(run.client, run.name) for run in client("default").status().runs}
    assert {("ann", "her-run"), ("bob", "his-run")} <= seen


def test_only_the_operator_drains(client):
    (worker,) = client("ann").status().workers
    drain = farm_pb2.DrainRequest(worker=worker.name)
    assert refusal(client("ann").Drain, drain)[0] == "PERMISSION_DENIED"
    assert client("ann").status().workers[0].state == "ready"


def test_records_name_the_client_and_never_hold_a_token(shared):
    with shared.connect(token=token(shared, "bob")) as farm:
        outcome = farm.episode(rollfarm.Task("test")).close()
        farm.flush()
    rows = {row["episode_id"]: row for row in records(shared.out, "episodes")}
    assert rows[outcome.episode_id]["client"] == "bob"
    for name in "ann", "bob", "workers":
        assert token(shared, name) not in shared.log() + str(rows)
        assert stat.S_IMODE((shared.folder / name).stat().st_mode) == 0o600


def test_a_workers_token_is_no_clients(client):
    worker = client("workers")
    assert refusal(worker.open)[0] == "UNAUTHENTICATED"
    with pytest.raises(OSError, match="401"):
        worker.metrics()


@pytest.mark.parametrize("name", ["ann", "default"])
@pytest.mark.parametrize("method", ["Join", "Pipe"])
def test_a_clients_token_is_no_workers(client, name, method):
    rpc = client(name)
    call = rpc.channel.stream_stream(f"/rollfarm.worker.Dispatch/{method}")
    responses = call(iter([b""]), metadata=rpc.metadata)
    assert responses.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_worker_joins_with_the_workers_token(own_rpc):
    rpc = own_rpc(args=["--no-worker"], farm={"worker_token_file": "workers"})
    rpc.server.start_worker(LOCAL, env={"ROLLFARM_TOKEN": token(rpc.server, "workers")})
    assert rpc.open().runtime == "local"


def test_two_holders_of_one_token_are_refused_at_the_start(cli, tmp_path):
    (tmp_path / "farm.toml").write_text('clients.ann.token_file = "ann"')
    (tmp_path / "ann").write_text("same")
    ports = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    result = cli("serve", *ports, "--config", "farm.toml", env={"ROLLFARM_TOKEN": "same"})
    assert result.returncode != 0 and "clients.ann.token_file" in result.stderr
