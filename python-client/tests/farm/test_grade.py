"""The `Grade` stream."""

import pytest

from harness import eventually, records
from harness.rpc import checked_by, ending, refusal
from rollfarm.v1 import farm_pb2, task_pb2

RUNS_ANSWER = checked_by("sh answer", answer_path="answer")
PASSED, FAILED = ("scored", "completed", 1), ("scored", "completed", 0)


def row(request_id, answer, task=RUNS_ANSWER, **options):
    return farm_pb2.GradeRequest(
        request_id=str(request_id), task=task, answer=answer.encode(), options=options
    )


def grade(rpc, *rows):
    return {response.request_id: response.outcome for response in rpc.Grade(iter(rows))}


def recorded(rpc, run, table="episodes"):
    rpc.flush()
    return [row for row in records(rpc.server.out, table) if row["run"] == run]


def test_an_invalid_row_is_a_task_error_and_the_rest_are_graded(rpc):
    greedy = task_pb2.Task(id="greedy", limits={"pids": 1 << 30})
    outcomes = grade(
        rpc,
        row("no id", "", task_pb2.Task(), run="mixed"),
        row("greedy", "", greedy, run="mixed"),
        row("good", "true", run="mixed"),
    )
    assert ending(outcomes.pop("good")) == PASSED
    assert [ending(one) for one in outcomes.values()] == [
        ("task_error", "invalid_request", None)
    ] * 2
    assert "max_limits.pids" in outcomes["greedy"].error
    assert sorted(one["status"] for one in recorded(rpc, "mixed")) == [
        "scored",
        *["task_error"] * 2,
    ]


@pytest.mark.parametrize(
    ("options", "code"),
    [({"untrusted": True}, "FAILED_PRECONDITION"), ({"run": "\0"}, "INVALID_ARGUMENT")],
)
def test_options_that_are_refused_end_the_stream_after_the_rows_before(rpc, options, code):
    call = rpc.Grade(iter([row(code, "sleep 0.3"), row(1, "true", **options)]))
    assert ending(next(call).outcome) == PASSED
    assert refusal(next, call)[0] == code


def test_a_row_that_is_sent_again_has_one_outcome_and_one_record(rpc):
    again = row("again", "true", run="again")
    first, second = rpc.Grade(iter([again, again]))
    assert first.outcome == second.outcome == grade(rpc, again)["again"]
    assert len(recorded(rpc, "again")) == 1
    steps = sorted(recorded(rpc, "again", "steps"), key=lambda step: step["index"])
    assert [(step["kind"], step["reward"]) for step in steps] == [("answer", None), ("verify", 1)]


def test_another_answer_under_the_same_request_id_is_graded_for_itself(rpc):
    assert ending(grade(rpc, row(0, "true"))["0"]) == PASSED
    assert ending(grade(rpc, row(0, "false"))["0"]) == FAILED


def test_a_broken_stream_cancels_its_rows_and_they_can_be_sent_again(own_rpc):
    rpc = own_rpc(worker={"max_episodes": 2, "max_grades": 1})
    call = rpc.Grade(iter([row("slow", "sleep 1000"), row("queued", "true")]))
    rpc.await_metric("rollfarm_queued_episodes", 1)
    call.cancel()
    eventually(lambda: len(recorded(rpc, "default")) == 2)
    assert [one["status"] for one in recorded(rpc, "default")] == ["cancelled"] * 2
    assert ending(grade(rpc, row("queued", "true"))["queued"]) == PASSED


def test_a_batch_longer_than_the_queue_finishes_in_order(own_rpc):
    rpc = own_rpc(queue={"size": 2}, worker={"max_grades": 1})
    outcomes = grade(
        rpc, *(row(number, f"exit {number % 2}", attempt=number) for number in range(40))
    )
    assert [ending(outcomes[str(number)]) for number in range(40)] == [PASSED, FAILED] * 20
    by_start = sorted(recorded(rpc, "default"), key=lambda one: one["started_at"])
    assert [one["attempt"] for one in by_start] == list(range(40))


def test_waiting_grades_do_not_hold_up_an_episode(own_rpc):
    rpc = own_rpc(worker={"max_grades": 1})
    call = rpc.Grade(iter([row(number, "sleep 1000") for number in range(100)]))
    rpc.await_metric("rollfarm_queued_episodes", 16)
    assert rpc.sh(rpc.open().episode_id, "echo ok").observation.stdout == b"ok\n"
    assert rpc.metrics()["rollfarm_queued_episodes"] == 16
    call.cancel()
