"""Bytes go in and come out unchanged, and too many of them cost no memory."""

import hashlib
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from harness.patience import timed_out_after, with_enough_time
from rollfarm import Limits, Task

MIB = 2**20
LARGE = random.Random(0).randbytes(50 * MIB)


def digest(data):
    """Keeps a failed comparison from printing 50 MiB."""
    return hashlib.sha256(data).hexdigest()


@pytest.fixture(params=["shell", "exec"])
def run(request):
    if request.param == "shell":
        return lambda episode, script, **options: episode.shell(script, **options)
    return lambda episode, script, **options: episode.exec(["bash", "-c", script], **options)


def test_all_byte_values_come_back_on_each_stream(episode, run):
    escapes = "".join(f"\\{byte:03o}" for byte in range(256))
    result = run(episode, f"printf '{escapes}'; printf '{escapes}' >&2")
    assert result.stdout == result.stderr == bytes(range(256))


def test_no_newline_is_added_or_lost(episode, run):
    assert run(episode, "printf abc").stdout == b"abc"
    assert run(episode, r"printf '\n\r\nabc\n\n'").stdout == b"\n\r\nabc\n\n"


def test_what_was_printed_before_a_hang_comes_back(episode, run):
    hang = "echo line; sleep 1000"
    result = timed_out_after(b"line", lambda timeout: run(episode, hang, timeout=timeout))
    assert result.stdout == b"line\n"


def test_long_output_keeps_its_head_and_tail(farm, runtime, run):
    whole = "".join(f"{n}\n" for n in range(1, 100001)).encode()
    with farm.episode(Task(id="long", limits=Limits(output=1000))) as episode:
        cut = run(episode, "seq 100000")
        assert (cut.stdout, cut.output_truncated) == (whole[:500] + whole[-500:], True)
        fits = run(episode, "seq 100000 | head -c 1000")
        assert (fits.stdout, fits.output_truncated) == (whole[:1000], False)


def test_endless_output_is_cut_and_timed_out(farm, runtime, run):
    def overflows(timeout):
        result = run(episode, "echo head; yes", timeout=timeout)
        assert result.timed_out
        return result.output_truncated and result.stdout

    with farm.episode(Task(id="yes", limits=Limits(output=100_000))) as episode:
        kept = with_enough_time(overflows)
    assert kept.startswith(b"head\ny\n") and len(kept) == 100_000


@pytest.mark.heavy
def test_much_output_takes_little_memory_anywhere(serve, runtime):
    def peak(pid):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024

    server = serve({"worker": {"runtimes": [runtime]}})
    with server.connect(runtime=runtime) as farm, farm.episode(Task(id="yes")) as episode:
        tracemalloc.start()
        result = episode.shell("yes | head -c 256M")
        in_the_client = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert in_the_client < 64 * MIB
        assert result.output_truncated and len(result.stdout) == 8 * MIB
        assert episode.close().peak_memory_bytes < 128 * MIB
    assert max(map(peak, [server.pid, *server.worker_pids()])) < 192 * MIB


def test_fifty_mebibytes_pass_through_stdin_and_stdout(episode):
    assert episode.exec(["sha256sum"], stdin=LARGE).stdout.decode().startswith(digest(LARGE))
    with episode.stream(["cat"], stdin=LARGE) as stream:
        echoed = b"".join(data for _, data in stream)
    assert digest(echoed) == digest(LARGE) and not stream.result.output_truncated


def test_fifty_mebibytes_pass_through_a_file(episode):
    episode.write("/tmp/large", LARGE)
    assert episode.shell("sha256sum /tmp/large").stdout.decode().startswith(digest(LARGE))
    assert digest(episode.read("/tmp/large")) == digest(LARGE)


@pytest.mark.parametrize("size", [500_000, 5 * MIB])
def test_a_program_need_not_read_its_input(episode, size):
    result = episode.exec(["echo", "ok"], stdin=LARGE[:size])
    assert (result.exit_code, result.stdout) == (0, b"ok\n")


def test_a_stream_that_nobody_reads_stalls_no_other_step(episode):
    with episode.stream(["yes"]) as stream:
        next(iter(stream))
        for _ in range(5):
            assert episode.shell("sleep 0.05; echo ok").stdout == b"ok\n"
        assert episode.close().status == "unscored"
