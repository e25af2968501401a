"""Grades a batch of answers in one streamed call."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rollfarm import _decoding, _encoding
from rollfarm._encoding import field
from rollfarm._errors import InvalidInput, Unreachable
from rollfarm._results import Outcome
from rollfarm._task import Task
from rollfarm._text import Data, raw
from rollfarm._transport.call import Dropped, frame
from rollfarm._transport.channel import Channel, request_id
from rollfarm.v1 import farm_pb2

_SEND_BYTES = 64 << 10
_REQUEST = farm_pb2.GradeRequest


class Batch:
    """Checks all the pairs first, so that a bad one is reported before any runs."""

    def __init__(
        self, pairs: Iterable[tuple[Task, Data | None]], options: farm_pb2.EpisodeOptions
    ) -> None:
        # By request id: the task, the answer and the options, as each is sent.
        self._waiting: dict[str, tuple[bytes, bytes, bytes]] = {}
        prefix = request_id()
        attempts = Counter[str]()
        by_attempt: list[bytes] = []
        for index, pair in enumerate(pairs):
            try:
                task, answer = pair
                encoded = _encoding.task(task)
                given = b"" if answer is None else raw("the answer", answer)
            except (TypeError, ValueError) as error:
                raise InvalidInput(f"item {index} is not a (task, answer) pair: {error}") from None
            attempt = attempts[task.id]
            attempts[task.id] += 1
            if attempt == len(by_attempt):
                options.attempt = attempt
                by_attempt.append(field(_REQUEST.OPTIONS_FIELD_NUMBER, options.SerializeToString()))
            if answer is not None:
                given = field(_REQUEST.ANSWER_FIELD_NUMBER, given)
            self._waiting[f"{prefix}{index:x}"] = encoded, given, by_attempt[attempt]
        self._order = list(self._waiting)
        self._outcomes: dict[str, Outcome] = {}

    async def grade(self, channel: Channel) -> list[Outcome]:
        while self._waiting:
            await channel.retry(lambda: self._attempt(channel))
        return [self._outcomes[name] for name in self._order]

    async def _attempt(self, channel: Channel) -> None:
        before = len(self._waiting)
        try:
            with await channel.start("Grade") as call:
                call.send_from(self._frames())
                while (message := await call.receive()) is not None:
                    response = farm_pb2.GradeResponse.FromString(message)
                    if self._waiting.pop(response.request_id, None):
                        self._outcomes[response.request_id] = _decoding.outcome(response.outcome)
        except Dropped:
            # After progress, the rest of the batch starts with all of its retries.
            if len(self._waiting) == before:
                raise
        else:
            if self._waiting:
                raise Unreachable(f"the farm left {len(self._waiting)} answers ungraded")

    def _frames(self) -> Iterator[bytes]:
        frames = bytearray()
        for name, (task, answer, options) in list(self._waiting.items()):
            head = field(_REQUEST.REQUEST_ID_FIELD_NUMBER, name.encode())
            frames += frame(head + field(_REQUEST.TASK_FIELD_NUMBER, task) + answer + options)
            if len(frames) >= _SEND_BYTES:
                yield bytes(frames)
                frames.clear()
        yield bytes(frames)
