"""One farm with 100,000 episodes on 200 simulated workers, beside a bare tonic server.

The client, the farm and the workers share this machine's cores. The programs are in `load/`.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from benches import report
from benches.contest import Benchmark, Comparison, Contender, Turn, expect, hold
from benches.gauges import KIB, MIB, cpu_seconds, heap
from benches.rig import Rig
from benches.server import Server, free_address
from rollfarm import _binary

WORKERS = 200
EPISODES = 100_000
AT_ONCE = 2048
_JOIN_SECONDS = 60

OURS = "rollfarm, recorded"
ECHO = "a bare tonic echo"


def study(rig: Rig, scale: float, concurrency: int | None) -> dict[str, object]:
    episodes, at_once = max(1, round(EPISODES * scale)), concurrency or AT_ONCE
    with ExitStack() as stack:
        # The client starts renewing leases only once it has opened every episode.
        server = stack.enter_context(Server(rig, "--no-worker", farm_lease="10m"))
        address, room = free_address(), -(-episodes // WORKERS)
        echo = stack.enter_context(_load(server, "echo", listen=address))
        expect(_hear(echo), "listening", "the echo server")
        workers = stack.enter_context(
            _load(server, "workers", farm=server.url, count=WORKERS, episodes=room)
        )
        client = stack.enter_context(
            _load(server, "client", farm=server.url, echo=f"http://{address}")
        )

        def order(*words: object) -> int:
            print(*words, at_once, file=client.stdin, flush=True)
            return int(_hear(client))

        def flush() -> None:
            with server.connect() as farm:
                farm.flush()

        _await_workers(server, 0)
        empty, began = heap(server.pid), time.perf_counter()
        expect(order("open", episodes), episodes, "episodes opened")
        opening, held = time.perf_counter() - began, heap(server.pid) - empty
        _await_workers(server, episodes)

        calls = Counter[str]()
        cpu: dict[str, dict[str, float]] = {OURS: {}, ECHO: {}}

        def contender(name: str, word: str, pids: dict[str, int]) -> Contender:
            def turn(seconds: float) -> float:
                before = {part: cpu_seconds(pid) for part, pid in pids.items()}
                began = time.perf_counter()
                taken = order(word, seconds)
                if name == OURS:
                    flush()
                elapsed = time.perf_counter() - began
                calls[name] += taken
                for part, pid in pids.items():
                    cpu[name][part] = cpu[name].get(part, 0) + cpu_seconds(pid) - before[part]
                return taken / elapsed

            def start(_: int) -> nullcontext[Turn]:
                return nullcontext(turn)

            return Contender(name, start, seconds=10, concurrencies=[at_once])

        ours = {"client": client.pid, "server": server.pid, "simulated workers": workers.pid}
        benchmark = Benchmark(
            f"Steps, with {episodes} live episodes on {WORKERS} simulated workers",
            "steps/s",
            [
                contender(OURS, "farm", ours),
                contender(ECHO, "echo", {"client": client.pid, "server": echo.pid}),
            ],
            [Comparison(OURS, ECHO, 0.5)],
            rounds=3,
        )
        standings = hold(benchmark, None, scale, None)
        busy = heap(server.pid)

        # These steps are in the journal alone when the farm dies.
        calls_besides = order("each")
        server.kill()
        began = time.perf_counter()
        server.start()
        _await_workers(server, episodes)
        restart = time.perf_counter() - began
        calls_besides += order("each")
        expect(order("close"), episodes, "episodes closed")
        flush()
        _check_records(server, episodes, calls[OURS] + calls_besides)

    print(file=sys.stderr)
    print(report.table(benchmark, standings))
    micros = {n: {part: 1e6 * s / calls[n] for part, s in cpu[n].items()} for n in cpu}
    for name, parts in micros.items():
        shares = ", ".join(f"{part} {each:.1f}" for part, each in parts.items())
        print(f"  CPU time of a step, in microseconds, for {name}: {shares}")
    print(f"  they opened in {opening:.1f} s, and took {held / episodes / KIB:.1f} KiB each")
    print(f"  after {calls[OURS]} steps, the farm took {busy / MIB:.0f} MiB")
    print(f"  killed and started again, it had all of them back in {restart:.1f} s")
    return {
        "unit": benchmark.unit,
        **{name: vars(standing) for name, standing in standings.items()},
        "cpu_microseconds": micros,
        "opening_seconds": opening,
        "bytes_per_episode": held / episodes,
        "busy_bytes": busy,
        "restart_seconds": restart,
    }


@contextmanager
def _load(server: Server, role: str, **options: object) -> Iterator[subprocess.Popen[str]]:
    program = Path(_binary.find()).parent / "examples" / "load"
    if not program.exists():
        raise SystemExit(f"{program} is missing; `cargo build --release --example load` makes it")
    command = [str(program), role, *(f"--{name}={value}" for name, value in options.items())]
    env = {**os.environ, "ROLLFARM_TOKEN": server.token}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _hear(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    line: str = process.stdout.readline()
    expect(line.endswith("\n"), True, f"an answer from {process.args!r}")
    return line.strip()


def _await_workers(server: Server, episodes: int) -> None:
    """Until all of them are ready, and hold this many episodes."""
    command = [_binary.find(), "status", "--json", f"--url={server.url}"]
    env = {**os.environ, "ROLLFARM_TOKEN": server.token}
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        workers = json.loads(subprocess.check_output(command, env=env))["workers"]
        ready = [worker["episodes"] for worker in workers if worker["state"] == "ready"]
        found, wanted = (len(ready), sum(ready)), (WORKERS, episodes)
        if found == wanted or time.monotonic() > deadline:
            return expect(found, wanted, "workers, and their episodes")
        time.sleep(0.1)


def _check_records(server: Server, episodes: int, steps: int) -> None:
    expect(server.statuses(), Counter(unscored=episodes), "the recorded episodes")
    table = server.table("steps", "episode_id", "index")
    expect(table.num_rows, steps, "the recorded steps")
    expect(table.group_by(table.column_names).aggregate([]).num_rows, steps, "distinct steps")
