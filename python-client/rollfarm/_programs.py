"""Programs that are still running in a sandbox: streamed, or on a terminal."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from rollfarm import _decoding
from rollfarm import _units as units
from rollfarm._errors import Error, InvalidInput, Unreachable
from rollfarm._results import Result
from rollfarm._steps import Steps
from rollfarm._text import Data, Path, raw, text, text_map, texts
from rollfarm._transport.call import Call, Dropped
from rollfarm.v1 import episode_pb2, farm_pb2

_WAIT_SECONDS = 0.1
_WAIT_UNTIL_SECONDS = 30.0


def describe_program(
    action: episode_pb2.Exec | episode_pb2.StartTerminal,
    argv: Sequence[Path],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    user: str | None,
) -> None:
    if isinstance(argv, str):
        raise InvalidInput("argv must be a list of strings; a command line goes to shell()")
    action.argv.extend(texts("argv", argv))
    if not action.argv:
        raise InvalidInput("argv is empty; it needs at least a program")
    if cwd:
        action.cwd = text("cwd", cwd)
    if env:
        action.env.update(text_map("env", env))
    # Not `if user`, which would take uid 0 for the task's own user.
    if user is not None and user != "":
        action.user = text("user", user)


class Stream:
    """Iterates over `("stdout" | "stderr", bytes)`. Closing it early ends the program."""

    def __init__(self, steps: Steps, call: Call) -> None:
        self._steps = steps
        self._call: Call | None = call
        self._result: Result | None = None

    @property
    def result(self) -> Result:
        """How the program ended. Its output is not repeated here."""
        if self._result is None:
            raise Error("a stream has a result only once it has been read to its end")
        return self._result

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> tuple[str, bytes]:
        if self._call is None:
            raise StopAsyncIteration
        try:
            part = await self._steps.part(self._call)
        except Dropped as dropped:
            await self.close()
            raise Unreachable(f"{dropped}; a stream cannot be taken up again") from None
        except Exception:
            await self.close()
            raise
        if isinstance(part, tuple):
            return part
        self._result = _decoding.result(part)
        await self.close()
        raise StopAsyncIteration

    async def close(self) -> None:
        """Ends the program, if it still runs."""
        call, self._call = self._call, None
        if call:
            call.link.release(call)

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Terminal:
    """A program on a pseudo-terminal. Each call is a step, and returns what has been shown since
    the last one, with an `exit_code` of `None` while the program runs."""

    def __init__(self, steps: Steps, started: episode_pb2.Observation) -> None:
        self._steps = steps
        self._number = started.terminal
        self._last = _decoding.result(started)

    async def send(
        self, keys: Data, *, wait: units.Duration | None = None, until: Data = b""
    ) -> Result:
        """Types `keys`, then waits up to `wait` for any output, or for output that holds `until`.

        `wait` defaults to 0.1 s, or to 30 s with `until`.
        """
        if wait is None:
            wait = _WAIT_UNTIL_SECONDS if until else _WAIT_SECONDS
        request = self._request()
        request.input = raw("keys", keys)
        request.action.use_terminal.until = raw("until", until)
        request.action.use_terminal.wait_seconds = 0 if wait == 0 else units.seconds("wait", wait)
        return await self._use(request)

    async def read(self, *, wait: units.Duration | None = None, until: Data = b"") -> Result:
        """`send` with no keys."""
        return await self.send(b"", wait=wait, until=until)

    async def close(self) -> Result:
        """Ends the program."""
        if self._last.exit_code is not None:
            return self._last
        request = self._request()
        request.action.use_terminal.close = True
        return await self._use(request)

    def _request(self) -> farm_pb2.StepRequest:
        request = self._steps.request()
        request.action.use_terminal.terminal = self._number
        return request

    async def _use(self, request: farm_pb2.StepRequest) -> Result:
        if not self._number and self._last.exit_code is not None:
            # The program could not start, and this says why.
            return self._last
        self._last = _decoding.result(await self._steps.whole(request))
        return self._last

    async def __aenter__(self) -> "Terminal":
        return self

    async def __aexit__(self, *exception: object) -> None:
        # An episode that takes no more steps ends its terminals itself.
        with suppress(Error):
            await self.close()
