"""`Annotate`, and the calls that read the records back."""

import pytest

from harness import eventually, records
from harness.rpc import TASK, Rpc, checked_by, ending, refusal
from rollfarm.v1 import farm_pb2

TOKENS = {"token_ids": [5, 2**32 - 1], "logprobs": [0, -0.5], "loss_mask": [False, True]}


def annotate(rpc, episode, request_id="", wait=True, **fields):
    request = farm_pb2.AnnotateRequest(request_id=request_id, episode_id=episode, annotation=fields)
    return rpc.Annotate(request, wait=wait)


def annotations(rpc, episode):
    rpc.flush()
    return [row for row in records(rpc.server.out, "annotations") if row["episode_id"] == episode]


def listed(rpc, run):
    return rpc.ListOutcomes(farm_pb2.ListOutcomesRequest(run=run)).episodes


def test_annotations_are_typed_columns_before_and_after_the_outcome(rpc):
    episode = rpc.open(run="notes/1").episode_id
    call = {"id": "c", "name": "sh", "arguments": "{"}
    messages = [{"role": "user", "content": ""}, {"role": "assistant", "tool_calls": [call]}]
    annotate(rpc, episode, messages=messages)
    rpc.close(episode)
    annotate(rpc, episode, **TOKENS, policy_version="7")
    early, late = annotations(rpc, episode)
    assert [(each["content"], each["tool_calls"]) for each in early["messages"]] == [
        ("", None),
        (None, [call]),
    ]
    assert (early["run"], early["token_ids"], late["messages"]) == ("notes/1", None, None)
    assert late.items() >= {**TOKENS, "policy_version": "7", "run": "notes/1"}.items()


def test_an_annotation_that_is_sent_again_is_recorded_once(rpc):
    episode = rpc.open().episode_id
    for call in [annotate(rpc, episode, "once", wait=False, **TOKENS) for _ in range(8)]:
        call.result()
    rpc.close(episode)
    annotate(rpc, episode, "once", **TOKENS)
    assert len(annotations(rpc, episode)) == 1


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({}, "it is empty"),
        ({**TOKENS, "logprobs": [0]}, "logprobs: it has 1 values for 2 token_ids"),
        ({"loss_mask": [True]}, "loss_mask: it has 1 values for 0 token_ids"),
        ({**TOKENS, "logprobs": [0, float("nan")]}, "logprobs[1]: it is NaN"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"metadata": "{"}, "metadata: it is not JSON"),
    ],
)
def test_an_annotation_that_no_trainer_could_use_is_refused(rpc, fields, problem):
    episode = rpc.open().episode_id
    code, message = refusal(annotate, rpc, episode, **fields)
    rpc.close(episode)
    assert code == "INVALID_ARGUMENT" and problem in message


def test_only_its_client_annotates_or_lists_an_episode_however_old(own_rpc, tmp_path):
    (tmp_path / "token").write_text("other-token")
    clients = {"other": {"token_file": tmp_path / "token"}}
    rpc = own_rpc(farm={"retry_window": "1s"}, clients=clients)
    other = Rpc(rpc.server)
    other.metadata = [("authorization", "Bearer other-token")]
    episode = rpc.open(run="mine").episode_id

    def is_forgotten():
        try:
            return not rpc.close(episode)
        except Exception as error:
            return error.code().name == "NOT_FOUND"

    with other.channel:
        assert refusal(annotate, other, episode, **TOKENS)[0] == "NOT_FOUND"
        eventually(is_forgotten)
        annotate(rpc, episode, **TOKENS)
        assert refusal(annotate, other, episode, **TOKENS)[0] == "NOT_FOUND"
        assert (len(listed(rpc, "mine")), len(listed(other, "mine"))) == (1, 0)
    assert [row["run"] for row in annotations(rpc, episode)] == ["mine"]


def test_an_annotation_outlasts_a_killed_farm_and_is_still_recorded_once(own_rpc):
    rpc = own_rpc()
    episode = rpc.open().episode_id
    rpc.close(episode)
    annotate(rpc, episode, "once", **TOKENS)
    rpc.server.kill()
    rpc = own_rpc(like=rpc.server, args=["--no-worker"])
    assert len(annotations(rpc, episode)) == 1
    annotate(rpc, episode, "once", **TOKENS)
    assert len(annotations(rpc, episode)) == 1


def test_listed_outcomes_are_those_that_were_given(rpc):
    task = checked_by("true")
    given = rpc.verify(rpc.open(task, run="listed", attempt=3, group_id="g").episode_id)
    rpc.close(rpc.open(run="listed").episode_id, cancel=True)
    scored, cancelled = listed(rpc, "listed")
    assert (scored.outcome, scored.attempt, scored.group_id) == (given, 3, "g")
    assert ending(cancelled.outcome) == ("cancelled", "cancelled", None)
    digests = [rpc.DigestTask(farm_pb2.DigestTaskRequest(task=it)) for it in (task, TASK)]
    assert [it.task_digest for it in digests] == [scored.task_digest, cancelled.task_digest]
    assert not listed(rpc, "never run")
