"""A script that runs one program, and stops it cleanly when the actor on its stdin has gone.

Ray kills the children and the process group of an actor that exits. A worker that is killed leaves
its cgroups, and a farm its records unfinished, so both run below this process, which is neither.

The first line of stdin is the order, in JSON. Each line of stdout is JSON too: a string for a line
of the program's output, and at last a number for its exit code.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

STOP_SECONDS = 300
_PR_SET_PDEATHSIG = 1
_LONGEST_LINE = 1 << 16


def _tell(news: str | int) -> None:
    with suppress(BrokenPipeError):
        data = json.dumps(news).encode() + b"\n"
        while data:
            data = data[os.write(1, data) :]


def _run(command: list[str], env: dict[str, str]) -> int:
    keeper = os.getpid()

    def end_with_keeper() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)
        if os.getppid() != keeper:
            os._exit(1)

    output, theirs = os.pipe()
    process = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=end_with_keeper,
    )
    os.close(theirs)
    watched, unfinished, deadline = [0, output], b"", float("inf")
    while True:
        # What the program started may hold its output open after it has died.
        code = process.poll()
        ready = select.select(watched, [], [], 1 if code is None else 0)[0]
        if 0 in ready:
            watched.remove(0)
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGCONT)
            deadline = time.monotonic() + STOP_SECONDS
        if time.monotonic() > deadline:
            process.kill()
        data = os.read(output, _LONGEST_LINE) if output in ready else b""
        *lines, unfinished = (unfinished + data).split(b"\n")
        ended = not data and (output in ready or code is not None)
        if unfinished and (ended or len(unfinished) > _LONGEST_LINE):
            lines, unfinished = [*lines, unfinished], b""
        for line in lines:
            _tell(line.decode(errors="replace"))
        if ended:
            return process.wait()


def _main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    if os.fork():
        os._exit(0)
    os.setsid()
    # Ray blocks SIGINT in its actors, and the program would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    env = {**os.environ, **order["env"]}
    with ExitStack() as files:
        for variable, content in order["files"].items():
            # It has no name, so no way of dying can leave a token on the disk.
            file = files.enter_context(tempfile.TemporaryFile())
            file.write(content.encode())
            file.flush()
            env[variable] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        try:
            code = _run(order["command"], env)
        except OSError as error:
            _tell(str(error))
            code = 127
        if code < 0 and order["sweep"]:
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(order["sweep"], env=env, capture_output=True, timeout=STOP_SECONDS)
    _tell(code)


if __name__ == "__main__":
    _main()
