"""Keeps a `rollfarm` process running for as long as the actor that it belongs to."""

import json
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from rollfarm import _binary
from rollfarm.ray import _keeper

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
_LAST_LINES = 20


def say(line: str) -> None:
    """Ray passes an actor's stderr on to the driver."""
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


class Service:
    """`files` maps a variable to the content of a file that it is to name.

    `sweep` is the subcommand that clears away what the process leaves if it is killed.
    """

    def __init__(
        self,
        title: str,
        arguments: Sequence[str],
        env: dict[str, str],
        files: dict[str, str],
        *,
        sweep: Sequence[str] = (),
        may_finish: bool = False,
        on_line: Callable[[str], None] = say,
    ) -> None:
        program = _binary.find()
        self._order = {
            "command": [program, *arguments],
            "sweep": sweep and [program, *sweep],
            "env": env,
            "files": files,
        }
        self._title, self._may_finish, self._on_line = title, may_finish, on_line
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._keeper: subprocess.Popen[bytes] | None = None
        self.failure: str | None = None
        """How the process last ended, unless that was with 0."""
        self._thread = threading.Thread(target=self._keep_running, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns once the process has gone."""
        self._stopping.set()
        self._hang_up()
        self._thread.join()

    def _hang_up(self) -> None:
        with self._lock, suppress(BrokenPipeError):
            if self._keeper and self._keeper.stdin:
                self._keeper.stdin.close()

    def _keep_running(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            started = time.monotonic()
            try:
                self.failure = self._run_once()
            except OSError as error:
                self.failure = f"{self._title} could not be started: {error}"
            if self._stopping.is_set():
                return
            if self._may_finish and not self.failure:
                return say(f"{self._title} has been drained or stopped, and is not started again")
            if time.monotonic() - started > _LONGEST_PAUSE:
                pause = _FIRST_PAUSE
            ending = (self.failure or f"{self._title} has stopped").partition("\n")[0]
            say(f"{ending}; starting it again in {pause:g} s")
            if self._stopping.wait(pause):
                return
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _run_once(self) -> str | None:
        with self._lock:
            if self._stopping.is_set():
                return self.failure
            keeper = self._keeper = subprocess.Popen(
                [sys.executable, "-I", _keeper.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            assert keeper.stdin and keeper.stdout
            keeper.stdin.write(json.dumps(self._order).encode() + b"\n")
            keeper.stdin.flush()
        keeper.wait()
        code: int | None = None
        last: deque[str] = deque(maxlen=_LAST_LINES)
        with keeper.stdout, suppress(json.JSONDecodeError):
            for news in map(json.loads, keeper.stdout):
                if isinstance(news, int):
                    code = news
                else:
                    last.append(news)
                    self._on_line(news)
        self._hang_up()
        if code == 0:
            return None
        if code is None:
            ending = "lost the process that watched it"
        else:
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        return "\n".join([f"{self._title} {ending}", *last])
