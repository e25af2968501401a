"""A WASI program runs as a command does elsewhere, and what cannot run is refused by name."""

import gzip
import json
import random
import socket

import pytest

from harness import eventually, records
from harness.images import imported
from harness.patience import timed_out_after
from rollfarm import EpisodeEnded, Task, Verifier

pytestmark = pytest.mark.slow


def refusal(farm, task, **options):
    with pytest.raises(EpisodeEnded) as ended:
        farm.episode(task, **options)
    outcome = ended.value.outcome
    assert (outcome.status, outcome.reward) == ("task_error", None)
    return outcome.error


def test_a_program_gets_its_arguments_and_variables_and_none_of_the_workers(farm, probe):
    task = Task("test", image=probe, workdir="/app", env={"A": "a b", "B": "old"})
    names = ["", "é", "A", "B", "PWD", "ROLLFARM_SEED", "ROLLFARM_TOKEN"]
    with farm.episode(task, seed=7) as episode:
        said = episode.exec(["/bin/probe", "say", *names], env={"B": "new"})
    assert said.text == "[][é][a b][new][/app][7][ROLLFARM_TOKEN]"


def test_exit_codes_come_back_and_a_trap_is_an_abort(episode):
    codes = [0, 3, 126, 255]
    assert [episode.exec(["probe", "exit", str(code)]).exit_code for code in codes] == codes
    for how, reason in {"abort": "unreachable", "recurse": "wasm trap"}.items():
        trapped = episode.exec(["probe", how])
        assert trapped.exit_code == 134 and reason in trapped.text


def test_bytes_pass_unchanged_through_each_stream(episode):
    data = random.Random(0).randbytes(5 * 2**20)
    assert episode.exec(["probe", "cat"], stdin=data).stdout == data
    assert episode.exec(["probe", "complain"], stdin=data).stderr == data
    with episode.stream(["probe", "cat"], stdin=data * 10) as stream:
        assert b"".join(part for _, part in stream) == data * 10
    assert episode.exec(["probe"], stdin=data).exit_code == 0


def test_long_output_keeps_its_head_and_tail(probed):
    whole = "".join(f"{n}\n" for n in range(1, 100001)).encode()
    with probed(output=1000) as episode:
        cut = episode.exec(["probe", "count", "100000"])
        assert (cut.stdout, cut.output_truncated) == (whole[:500] + whole[-500:], True)
        endless = timed_out_after(b"y", lambda time: episode.exec(["probe", "yes"], timeout=time))
        assert (endless.stdout, endless.output_truncated) == (b"y" * 1000, True)


def test_a_stream_that_nobody_reads_stalls_no_other_step(episode):
    with episode.stream(["probe", "yes"]) as stream:
        next(iter(stream))
        assert episode.exec(["probe", "say", "ok"]).text == "[ok]"
        assert episode.close().status == "unscored"


def test_a_shell_a_terminal_a_user_and_another_program_are_refused_by_name(episode):
    assert episode.exec(["sh", "-c", "probe say 'a; b'"]).text == "[a; b]"
    for result, code, words in [
        (episode.shell("probe"), 126, "`wasm` has no shell"),
        (episode.exec(["bash", "script"]), 126, "`wasm` has no shell"),
        (episode.exec(["sh", "-c", "probe | probe"]), 126, "no shell for '|'"),
        (episode.exec(["probe"], user="nobody"), 126, "`wasm` has no users"),
        (episode.exec(["probe"], cwd="/absent"), 126, "cannot enter /absent"),
        (episode.exec(["ls"]), 127, 'this image has only "probe"'),
        (episode.terminal(["probe"]).read(wait=60), 126, "`wasm` has no terminals"),
    ]:
        assert result.exit_code == code and words in result.text, result


def test_a_port_is_refused_by_name(episode, caplog):
    caplog.set_level("INFO")
    with episode.forward(80) as forward, socket.create_connection(("127.0.0.1", forward.port)):
        eventually(lambda: "`wasm` has no ports" in caplog.text)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": "host"}, "cannot run the Linux programs of image `host`"),
        ({"network": "public"}, "`wasm` has no network"),
        ({"user": "nobody"}, "`wasm` has no users"),
        ({"setup": "probe && probe"}, "`setup`: runtime `wasm` has no shell"),
        ({"setup": "probe exit 3"}, "exit code 3"),
        ({"verifier": Verifier("probe > log")}, "`verifier.command`: runtime `wasm` has no shell"),
        ({"verifier": Verifier("bash /tests/test.sh")}, "no shell for a script"),
        ({"verifier": Verifier("probe", policy_user="nobody")}, "`wasm` has no users"),
    ],
)
def test_a_task_that_needs_more_ends_before_the_policy_acts(farm, probe, fields, words):
    assert words in refusal(farm, Task("test", **{"image": probe, **fields}))


def test_another_runtime_refuses_a_wasi_image(farm, probe):
    assert "use the runtime `wasm`" in refusal(farm, Task("test", image=probe), runtime="local")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\0asm\1\0\0\0", "exports no `_start`"),
        (b"\0asm\1\0\0\0\xff\xff", "is not a WASI command"),
        (b"\0asm\x0d\0\1\0", "wasi:cli/run"),
    ],
)
def test_a_file_that_is_no_wasi_command_is_the_tasks_error(farm, binary, tmp_path, content, words):
    (tmp_path / "bad.wasm").write_bytes(content)
    image = imported(binary, f"bad-{content.hex()}", tmp_path / "bad.wasm")
    assert words in refusal(farm, Task("test", image=image))


def test_a_program_is_compiled_once_for_all_workers_and_again_if_that_is_damaged(store, probe_file):
    def run():
        command = "exec", "--runtime", "wasm", "--image", "piped", "--", "piped", "say", "ok"
        done = store(*command)
        assert done.stdout == "[ok]", done
        largest = max((store.state / "wasm").iterdir(), key=lambda path: path.stat().st_size)
        return largest, largest.stat().st_mtime_ns

    store.image("import", "piped", "-", input=gzip.compress(probe_file.read_bytes()))
    compiled, _ = first = run()
    assert run() == first
    compiled.write_bytes(b"damaged")
    assert run()[0] == compiled
    assert list(store.images()) == ["piped"]


def test_an_episode_is_recorded_with_its_steps_and_what_it_used(farm, wasm_server, probe):
    with farm.episode(Task("test", image=probe, verifier=Verifier("probe")), run="wasi") as episode:
        episode.exec(["probe", "hog", "40"])
        episode.verify()
    farm.flush()
    [row] = [row for row in records(wasm_server.out, "episodes") if row["run"] == "wasi"]
    assert (row["runtime"], row["image"], row["reward"]) == ("wasm", probe, 1)
    assert row["cpu_seconds"] > 0 and 40 * 2**20 < row["peak_memory_bytes"] < 44 * 2**20
    assert row["memory_byte_seconds"] > 0 and row["cost"] > 0
    steps = [step["kind"] for step in records(wasm_server.out, "steps") if step["run"] == "wasi"]
    assert steps == ["exec", "verify"]


def test_doctor_checks_it(cli):
    done = cli("doctor", "--runtime", "wasm", "--json")
    [found] = json.loads(done.stdout)["runtimes"]
    assert found["works"] and [check["error"] for check in found["checks"]] == [None] * 4, found
    report = cli("doctor", "--runtime", "wasm").stdout
    assert "itself holds their limits" in report
    assert "polling" not in report and "`su`" not in report
