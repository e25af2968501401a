"""A bad request is refused by name, and nothing happens."""

import math

import pytest

from harness import records
from harness.rpc import TASK, ending, refusal, sh
from rollfarm.v1 import farm_pb2, task_pb2
from rollfarm.v1.episode_pb2 import Action

TRUE = ["true"]


@pytest.fixture
def episode_id(rpc):
    opened = rpc.open().episode_id
    yield opened
    rpc.close(opened)


@pytest.mark.parametrize(
    ("action", "field"),
    [
        ({}, "action:"),
        ({"exec": {}}, "action.exec.argv:"),
        ({"exec": {"argv": ["echo", "a\0b"]}}, "action.exec.argv[1]:"),
        ({"exec": {"argv": TRUE, "env": {"A=B": ""}}}, "action.exec.env:"),
        ({"exec": {"argv": TRUE, "env": {"A": "\0"}}}, "action.exec.env:"),
        ({"exec": {"argv": TRUE, "cwd": "/" * 5000}}, "action.exec.cwd:"),
        ({"exec": {"argv": TRUE, "timeout_seconds": math.nan}}, "action.exec.timeout_seconds:"),
        ({"exec": {"argv": TRUE, "unlimited_output": True}}, "action.exec.unlimited_output:"),
        ({"shell": {"timeout_seconds": -1}}, "action.shell.timeout_seconds:"),
        ({"shell": {"timeout_seconds": 1e300}}, "action.shell.timeout_seconds:"),
        ({"read": {}}, "action.read.path:"),
        ({"write": {"path": "a", "mode": 0o10000}}, "action.write.mode:"),
        ({"download": {"path": "a", "user": "\0"}}, "action.download.user:"),
        ({"start_terminal": {"argv": TRUE, "rows": 1 << 16}}, "action.start_terminal.rows:"),
        ({"use_terminal": {"wait_seconds": math.inf}}, "action.use_terminal.wait_seconds:"),
        ({"snapshot": {"expires_after_seconds": -1}}, "action.snapshot.expires_after_seconds:"),
    ],
)
def test_a_malformed_step_is_refused_by_field(rpc, episode_id, action, field):
    code, message = refusal(rpc.step, episode_id, Action(**action))
    assert (code, message[: len(field)]) == ("INVALID_ARGUMENT", field)


def test_input_that_a_step_would_drop_is_refused(rpc, episode_id):
    refused = refusal(rpc.step, episode_id, Action(shell={"command": b"cat"}), input=b"lost")
    assert refused == ("INVALID_ARGUMENT", "input: `shell` takes none")


def test_a_step_that_the_worker_refuses_leaves_no_gap(rpc, episode_id):
    assert rpc.step(episode_id, Action(pause={})).observation.index == 0
    assert refusal(rpc.sh, episode_id, "true")[0] == "FAILED_PRECONDITION"
    assert rpc.step(episode_id, Action(resume={})).observation.index == 1
    assert refusal(rpc.step, episode_id, Action(use_terminal={"terminal": 9}))[0] == "NOT_FOUND"
    assert rpc.sh(episode_id, "true").observation.index == 2
    assert rpc.close(episode_id).steps == 3


@pytest.mark.parametrize(
    ("request_fields", "field"),
    [
        ({}, "source"),
        ({"task": {}}, "`id`"),
        ({"task": {"id": "t", "limits": {"memory_bytes": 1 << 60}}}, "`max_limits.memory`"),
        ({"task": {"id": "t", "limits": {"memory_bytes": 512}}}, "`limits.memory` is 512 bytes"),
        ({"task": {"id": "t", "limits": {"output_bytes": 65 << 20}}}, "`max_limits.output`"),
        ({"task": {"id": "t", "limits": {"cpus": math.nan}}}, "`limits.cpus`"),
        ({"task": {"id": "t", "limits": {"time_seconds": -1}}}, "`limits.time_seconds`"),
        ({"task": TASK, "options": {"run": "a\nb"}}, "options.run"),
        ({"task": TASK, "options": {"run": "r" * 257}}, "options.run"),
        ({"task": TASK, "options": {"metadata": " " * (1 << 20) + "1"}}, "options.metadata"),
        ({"task": TASK, "options": {"metadata": "{'a': 1}"}}, "options.metadata"),
        ({"task": {"id": "t", "env": {"=" * 100_000: ""}}}, "`env`"),
    ],
)
def test_a_malformed_open_is_refused_by_field(rpc, request_fields, field):
    code, message = refusal(rpc.OpenEpisode, farm_pb2.OpenEpisodeRequest(**request_fields))
    assert code == "INVALID_ARGUMENT"
    assert field in message


@pytest.mark.parametrize(
    ("options", "verifier_runtime", "words"),
    [
        ({"untrusted": True}, "", '"microvm"'),
        ({"untrusted": True, "runtime": "local"}, "", "demands `microvm`"),
        ({"runtime": "dokcer"}, "", '"dokcer"; there is local'),
        ({"runtime": "docker"}, "", '"docker"; there is local'),
        ({}, "docker", "task.verifier.runtime"),
    ],
)
def test_isolation_that_cannot_be_had_is_refused(rpc, options, verifier_runtime, words):
    verifier = {"command": {"command": "true"}, "runtime": verifier_runtime}
    code, message = refusal(rpc.open, task_pb2.Task(id="t", verifier=verifier), **options)
    assert code == "FAILED_PRECONDITION"
    assert words in message


def test_what_does_not_exist_is_not_found_and_not_recorded(rpc):
    for unknown in ["", "x" * 100_000, "0" * 32]:
        assert refusal(rpc.step, unknown, sh("true"))[0] == "NOT_FOUND"
        assert refusal(rpc.verify, unknown)[0] == "NOT_FOUND"
    request = farm_pb2.OpenEpisodeRequest(snapshot_id="../nope", options={"run": "no-snapshot"})
    assert refusal(rpc.OpenEpisode, request)[0] == "NOT_FOUND"
    rpc.flush()
    assert "no-snapshot" not in {row["run"] for row in records(rpc.server.out, "episodes")}


def test_counts_and_ports_out_of_range_are_refused(rpc, episode_id):
    for count in [0, 1 << 31]:
        request = farm_pb2.ForkRequest(episode_id=episode_id, count=count)
        assert refusal(rpc.Fork, request)[0] == "INVALID_ARGUMENT"
    for port in [0, 1 << 16]:
        request = farm_pb2.ForwardRequest(start={"episode_id": episode_id, "port": port})
        assert refusal(list, rpc.Forward(iter([request])))[0] == "INVALID_ARGUMENT"


def test_a_stream_must_begin_with_its_start(rpc):
    for requests in [[], [farm_pb2.StreamStepRequest(input=b"x")]]:
        assert refusal(list, rpc.StreamStep(iter(requests)))[0] == "INVALID_ARGUMENT"


def test_the_operators_defaults_fill_in_what_a_task_leaves_out(own_rpc):
    rpc = own_rpc(limits={"steps": 1})
    episode = rpc.open().episode_id
    assert rpc.sh(episode, "true").HasField("observation")
    assert rpc.sh(episode, "true").limit_reached == "step_limit"
    assert ending(rpc.close(episode, cancel=True)) == ("cancelled", "cancelled", None)
