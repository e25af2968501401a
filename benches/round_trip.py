"""One command, from the call to its result, in a sandbox that is already running."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import rollfarm
from benches.contest import Benchmark, Comparison, Contender, Turn, expect, milliseconds
from benches.rig import ENV, Rig

# A program, not a builtin, so that a shell has to start a process too.
ARGV = ["/bin/echo", "ok"]

SHELL = "rollfarm shell"
EXEC = "rollfarm exec"
CLI = "docker exec"
API = "Docker's exec API"


def benchmark(rig: Rig) -> Benchmark:
    task = rollfarm.Task(
        "round-trip", image="host", env=ENV, limits=rollfarm.Limits(steps=1_000_000)
    )

    @contextmanager
    def ours(run: Callable[[rollfarm.Episode], rollfarm.Result], _: int) -> Iterator[Turn]:
        with rig.farm() as farm, farm.episode(task) as episode:
            yield partial(milliseconds, lambda: expect(run(episode).stdout, b"ok\n", ARGV))

    @contextmanager
    def docker(run: Callable[[str], bytes], _: int) -> Iterator[Turn]:
        container = rig.start_container(["sleep", "1h"])
        yield partial(milliseconds, lambda: expect(run(container), b"ok\n", ARGV))
        rig.docker.remove_container(container, force=True)

    def by_cli(container: str) -> bytes:
        return subprocess.check_output(["docker", "exec", container, *ARGV])

    def by_api(container: str) -> bytes:
        return bytes(rig.docker.exec_start(rig.docker.exec_create(container, ARGV)))

    starts = {
        SHELL: partial(ours, lambda episode: episode.shell(" ".join(ARGV))),
        CLI: partial(docker, by_cli),
        EXEC: partial(ours, lambda episode: episode.exec(ARGV)),
        API: partial(docker, by_api),
    }
    return Benchmark(
        f"The round trip of `{' '.join(ARGV)}`",
        "ms",
        [Contender(name, start, seconds=1, concurrencies=[1]) for name, start in starts.items()],
        [Comparison(SHELL, CLI, 30), Comparison(EXEC, CLI, 30), Comparison(SHELL, API)],
    )
