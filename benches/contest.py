"""Finds each contender's best concurrency, then measures them all in turns."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Literal

CORES = len(os.sched_getaffinity(0))
CONCURRENCIES = (CORES, 2 * CORES, 4 * CORES)
WARM_UP_SECONDS = 0.3
TRIAL_SECONDS = 1.5
# For the kernel to finish one contender's teardown before the next starts.
SETTLE_SECONDS = 0.3

# Works for about this many seconds, and returns one sample.
Turn = Callable[[float], float]


@dataclass
class Contender:
    name: str
    start: Callable[[int], AbstractContextManager[Turn]]
    """Sets it up for a concurrency."""
    seconds: float = 2.0
    concurrencies: Sequence[int] = CONCURRENCIES
    ceiling: float | None = None
    """A target for its own median."""


@dataclass
class Comparison:
    ours: str
    baseline: str
    target: float | None = None


@dataclass
class Benchmark:
    title: str
    unit: Literal["episodes/s", "steps/s", "ms", "% of a core"]
    contenders: list[Contender]
    comparisons: list[Comparison]
    rounds: int = 5


@dataclass
class Standing:
    concurrency: int
    samples: list[float] = field(default_factory=list)


def expect(got: object, wanted: object, what: object) -> None:
    """A fast wrong answer is no result, so it ends the run."""
    if got != wanted:
        raise AssertionError(f"expected {wanted!r} but got {got!r}: {what}")


def hold(
    benchmark: Benchmark, rounds: int | None, scale: float, concurrency: int | None
) -> dict[str, Standing]:
    contenders = benchmark.contenders
    standings = {c.name: Standing(_best(c, scale, concurrency)) for c in contenders}
    with ExitStack() as stack:
        turns = [
            (c, stack.enter_context(c.start(standings[c.name].concurrency))) for c in contenders
        ]
        for _, turn in turns:
            _take(turn, WARM_UP_SECONDS * scale)
        for _ in range(rounds or benchmark.rounds):
            for contender, turn in turns:
                standings[contender.name].samples.append(_take(turn, contender.seconds * scale))
            # So that none always follows the same other.
            turns.reverse()
    return standings


def _best(contender: Contender, scale: float, forced: int | None) -> int:
    def trial(concurrency: int) -> float:
        with contender.start(concurrency) as turn:
            turn(WARM_UP_SECONDS * scale)
            return _take(turn, TRIAL_SECONDS * scale)

    if len(contender.concurrencies) == 1:
        return contender.concurrencies[0]
    return forced or max(contender.concurrencies, key=trial)


def _take(turn: Turn, seconds: float) -> float:
    time.sleep(SETTLE_SECONDS)
    print(".", end="", file=sys.stderr, flush=True)
    return turn(seconds)


def rate(
    work: Callable[[int], object],
    threads: int,
    seconds: float,
    *,
    lap: int = 1,
    finish: Callable[[], object] = tuple,
) -> float:
    """Calls of `work(index)` a second. Only whole laps are run, and `finish` is timed too."""
    indexes = itertools.count()
    stop = sys.maxsize
    began = time.perf_counter()

    def keep_working(_: int) -> int:
        nonlocal stop
        done = 0
        while (index := next(indexes)) < stop:
            if index >= threads and index % lap == 0 and time.perf_counter() - began > seconds:
                stop = index
                break
            work(index)
            done += 1
        return done

    with ThreadPoolExecutor(threads) as pool:
        try:
            done = sum(pool.map(keep_working, range(threads)))
        finally:
            stop = 0
    finish()
    return done / (time.perf_counter() - began)


def milliseconds(work: Callable[[], object], seconds: float) -> float:
    """The mean time of one call."""
    return 1000 / rate(lambda _: work(), 1, seconds)
