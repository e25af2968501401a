"""Many forks of an episode that has changed a lot, against the start of one container."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import rollfarm
from benches.contest import Benchmark, Comparison, Contender, Turn, expect
from benches.rig import Rig

FORKS = 16
# New random bytes each time, so that no store has seen them.
CHANGE = "head -c 50000000 /dev/urandom | split -b 1000000"
CHECKSUM = "cat x* | cksum"

OURS = f"rollfarm, {FORKS} forks"
CONTAINER = "one container's start"


def benchmark(rig: Rig) -> Benchmark:
    task = rollfarm.Task("fork", image="host", workdir="/data")

    @contextmanager
    def ours(_: int) -> Iterator[Turn]:
        def turn(_: float) -> float:
            with farm.episode(task) as parent:
                checksum = parent.shell(f"{CHANGE} && {CHECKSUM}").text
                expect(checksum.split()[1:], ["50000000"], checksum)
                began = time.perf_counter()
                forks = parent.fork(FORKS)
                elapsed = time.perf_counter() - began
            expect(len(forks), FORKS, "forks")
            for fork in forks:
                with fork:
                    expect(fork.shell(CHECKSUM).text, checksum, "a fork's files")
            return elapsed * 1000

        with rig.farm() as farm:
            yield turn

    @contextmanager
    def container(_: int) -> Iterator[Turn]:
        def turn(_: float) -> float:
            began = time.perf_counter()
            started = rig.start_container(["sleep", "1h"])
            elapsed = time.perf_counter() - began
            expect(rig.docker.inspect_container(started)["State"]["Running"], True, "running")
            rig.docker.remove_container(started, force=True)
            return elapsed * 1000

        yield turn

    return Benchmark(
        f"{FORKS} forks of an episode that changed 50 MB",
        "ms",
        [
            Contender(OURS, ours, concurrencies=[1]),
            Contender(CONTAINER, container, concurrencies=[1]),
        ],
        [Comparison(OURS, CONTAINER, 1)],
    )
