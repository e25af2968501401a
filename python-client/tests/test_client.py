"""What the client itself adds to the farm's API: order, errors, text and streams."""

import dataclasses
import errno
import json
import socket
import stat

import numpy
import pytest

import rollfarm
from harness import eventually, records
from rollfarm import Limits, Task, Verifier, _decoding, _encoding

EVEN = Task("even", verifier=Verifier(python="assert x % 2 == 0"))


@pytest.fixture
def episode(farm):
    """On the default runtime alone."""
    with farm.episode(Task("client", workdir="/work")) as opened:
        yield opened


def recorded(server, farm, run):
    farm.flush()
    return {row["episode_id"]: row for row in records(server.out, "episodes") if row["run"] == run}


def test_outcomes_are_in_input_order_and_attempts_are_numbered(server, farm):
    answers = ["import time; time.sleep(0.5); x = 1", *(f"x = {n}" for n in range(9))]
    outcomes = farm.grade(((EVEN, answer) for answer in answers), run="ordered")
    assert [outcome.reward for outcome in outcomes] == [0, 1] * 5
    rows = recorded(server, farm, "ordered")
    assert [rows[outcome.episode_id]["attempt"] for outcome in outcomes] == list(range(10))


def test_a_batch_may_be_empty_or_larger_than_every_window(farm):
    assert farm.grade([]) == []
    answers = [f"x = {n}\n#{'.' * (1 << 20)}" for n in range(40)]
    assert [o.reward for o in farm.grade((EVEN, answer) for answer in answers)] == [1, 0] * 20


def test_a_bad_item_is_named_before_any_is_graded(server, farm):
    with pytest.raises(rollfarm.InvalidInput, match="item 1"):
        farm.grade([(EVEN, "x = 0"), (EVEN, 2)], run="bad-item")
    assert recorded(server, farm, "bad-item") == {}


def test_lone_surrogates_in_commands_answers_and_metadata_crash_nothing(server, farm, episode):
    assert episode.shell("printf '\udcff'").stdout == b"\xff"
    assert episode.shell("printf '\ud800'").stdout == b"\xed\xa0\x80"
    assert episode.exec(["printf", "\ud800"], env={"A": "\udfff"}).text == "\ufffd"
    metadata = {"\ud800": "\udc00", "loss": float("nan"), "step": numpy.int64(3)}
    (outcome,) = farm.grade([(EVEN, "x = '\ud800'")], run="surrogates", metadata=metadata)
    assert outcome.reward == 0
    row = recorded(server, farm, "surrogates")[outcome.episode_id]
    assert json.loads(row["metadata"]) == {"\ufffd": "\ufffd", "loss": None, "step": 3}


def test_a_failing_command_is_a_result(episode):
    result = episode.exec(["sh", "-c", r"printf 'out\377'; printf err >&2; exit 3"])
    assert (result.exit_code, result.stdout, result.text) == (3, b"out\xff", "out\ufffderr")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda episode: episode.exec("ls -l"), "shell"),
        (lambda episode: episode.exec([]), "argv"),
        (lambda episode: episode.exec(["sleep", 1]), "argv"),
        (lambda episode: episode.shell("true", timeout=0), "timeout"),
        (lambda episode: episode.exec(["id"], user=0), "user"),
        (lambda episode: episode.write("a", None), "data"),
        (lambda episode: episode.download("/tmp", None), "local"),
        (lambda episode: episode.fork(0), "count"),
        (lambda episode: episode.forward(70000), "port"),
    ],
)
def test_a_bad_argument_is_refused_and_takes_no_step(episode, call, advice):
    with pytest.raises(rollfarm.InvalidInput, match=advice):
        call(episode)
    assert episode.close().steps == 0


def test_a_missing_file_is_an_error_of_both_kinds(episode, tmp_path):
    for call in (
        lambda: episode.read("absent"),
        lambda: episode.download("absent", tmp_path),
        lambda: episode.upload(tmp_path / "absent", "/work"),
        lambda: rollfarm.load_tasks(tmp_path / "absent"),
    ):
        with pytest.raises(FileNotFoundError, match="absent") as missing:
            call()
        assert isinstance(missing.value, rollfarm.Error)
    with pytest.raises(rollfarm.FileError) as folder:
        episode.read("/work")
    assert folder.value.errno == errno.EISDIR
    assert str(folder.value).count("/work") == 1


def test_an_ended_episode_carries_its_outcome(episode):
    outcome = episode.cancel()
    assert (outcome.episode_id, outcome.status, outcome.reward) == (episode.id, "cancelled", None)
    assert episode.verify() == episode.close() == outcome
    with pytest.raises(rollfarm.EpisodeEnded, match="cancelled") as ended:
        episode.shell("true")
    assert ended.value.outcome == outcome


def test_an_episode_that_cannot_start_raises_its_outcome(farm):
    with pytest.raises(rollfarm.EpisodeEnded) as ended:
        farm.episode(Task("broken", setup="exit 1"))
    assert (ended.value.outcome.status, ended.value.outcome.reward) == ("task_error", None)


def test_an_episode_at_its_limit_raises_and_can_be_verified(farm):
    task = Task("short", limits=Limits(steps=1), verifier=Verifier("test -e /tmp/a"))
    with farm.episode(task) as episode:
        episode.write("/tmp/a", b"")
        with pytest.raises(rollfarm.LimitReached) as reached:
            episode.read("/tmp/a")
        assert (reached.value.end_reason, episode.verify().reward) == ("step_limit", 1)


def test_a_stream_gives_all_output_whatever_the_limit(farm):
    with farm.episode(Task("t", limits=Limits(output=1000))) as episode:
        lines = (b"%07d\n" % number * 1000 for number in range(1000))
        with episode.stream(["sh", "-c", "cat; echo done >&2; exit 4"], stdin=lines) as stream:
            parts = list(stream)
    assert sum(len(data) for name, data in parts if name == "stdout") == 8_000_000
    assert ("stderr", b"done\n") in parts
    assert (stream.result.exit_code, stream.result.output_truncated) == (4, False)


def test_leaving_a_stream_early_ends_its_program(episode):
    with episode.stream(["sh", "-c", "echo $$; exec sleep 1000"]) as stream:
        pid = int(next(stream)[1])
    with pytest.raises(rollfarm.Error, match="its end"):
        _ = stream.result
    eventually(lambda: episode.shell(f"kill -0 {pid}").exit_code != 0)


def test_a_program_may_leave_large_input_unread(episode):
    assert episode.exec(["head", "-c", "2"], stdin=b"x" * (40 << 20)).stdout == b"xx"


def test_a_folder_goes_in_and_out_with_modes_and_links(episode, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "empty").mkdir(parents=True)
    (source / "run").write_text("#!/bin/sh\necho ran\n")
    (source / "run").chmod(0o750)
    (source / "link").symlink_to("run")
    episode.upload(source, "folder")
    assert episode.exec(["folder/link"]).text == "ran\n"
    episode.download("folder", copy)
    assert stat.S_IMODE((copy / "run").stat().st_mode) == 0o750
    assert (str((copy / "link").readlink()), (copy / "empty").is_dir()) == ("run", True)


def test_a_terminal_is_typed_into_and_closed(episode):
    with episode.terminal(["sh", "-c", "stty size; read x; echo got-$x; cat"], rows=7) as terminal:
        assert b"7 80" in terminal.read(until="7 80").stdout
        result = terminal.send("it\n", until="got-it")
        assert (result.exit_code, result.timed_out) == (None, False)
    assert terminal.close().exit_code is not None


def test_a_forwarded_port_carries_both_ways_and_closes_with_its_episode(episode):
    server = (
        "import socket; listener = socket.create_server(('127.0.0.1', 8000)); print('ready');"
        "peer = listener.accept()[0]; peer.sendall(peer.makefile('rb').read().upper())"
    )
    episode.terminal(["python3", "-c", server]).read(until="ready")
    forward = episode.forward(8000)
    with socket.create_connection(("127.0.0.1", forward.port)) as connection:
        connection.sendall(b"abc" * (2 << 20))
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read() == b"ABC" * (2 << 20)
    episode.close()

    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", forward.port)) == errno.ECONNREFUSED

    eventually(refused)


def test_an_episode_continues_from_a_snapshot(farm, episode):
    episode.write("note", "kept")
    with farm.episode(snapshot=episode.snapshot(expires_after="1h")) as later:
        assert later.read("note") == b"kept"


def test_a_loaded_task_can_be_changed_and_graded(farm, humaneval):
    task = rollfarm.load_tasks(humaneval)[0]
    changed = dataclasses.replace(task, id="renamed", limits=Limits(memory="200MiB"))
    outcomes = farm.grade([(task, task.solution.answer), (changed, task.solution.answer)])
    assert [(o.task_id, o.reward) for o in outcomes] == [("HumanEval/0", 1), ("renamed", 1)]


def test_the_samples_load_as_values_that_encode_the_same():
    tasks = rollfarm.load_tasks("samples")
    assert len(tasks) >= 10
    for task in tasks:
        assert _decoding.task(_encoding.task(dataclasses.replace(task))) == task


def test_a_bad_task_file_is_reported_with_its_line(tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n{not json\n")
    with pytest.raises(rollfarm.InvalidInput, match=r"tasks\.jsonl\W+(line )?2"):
        rollfarm.load_tasks(tmp_path / "tasks.jsonl")
