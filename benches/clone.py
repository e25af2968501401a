"""The first answer of a virtual machine that is cloned from a template, against one that boots."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from statistics import mean

import rollfarm
from benches.contest import Benchmark, Comparison, Contender, Turn, expect
from benches.rig import Rig
from rollfarm._binary import find

TASK = rollfarm.Task("clone", image="host")
# A template is made for the second machine of a kind.
UNTIMED = 2


def benchmark(rig: Rig) -> Benchmark:
    def command(*args: str) -> bytes:
        env = {
            **os.environ,
            "ROLLFARM_WORKER_STATE_DIR": str(rig.folder / "state"),
            "ROLLFARM_WORKER_RUNTIMES": "microvm",
            "ROLLFARM_MICROVM_ALLOW_EMULATION": "true",
        }
        return subprocess.check_output([find(), *args], env=env)

    command("kernel")
    (report,) = json.loads(command("doctor", "--json"))["runtimes"]
    emulated = " (emulated)" if report["isolation"]["emulated"] else ""

    def machines(
        *, templates: bool, with_command: bool
    ) -> Callable[[int], AbstractContextManager[Turn]]:
        @contextmanager
        def start(_: int) -> Iterator[Turn]:
            def first_answer() -> float:
                began = time.perf_counter()
                with farm.episode(TASK, runtime="microvm") as episode:
                    opened = time.perf_counter()
                    expect(episode.exec(["echo", "ok"]).stdout, b"ok\n", "a machine's command")
                    return ((time.perf_counter() if with_command else opened) - began) * 1000

            def turn(seconds: float) -> float:
                deadline, samples = time.perf_counter() + seconds, [first_answer()]
                while time.perf_counter() < deadline:
                    samples.append(first_answer())
                return mean(samples)

            # With none made ahead, each episode waits for the whole of its machine's start.
            with rig.farm(
                microvm_allow_emulation=True, microvm_templates=templates, pool_max_ready=0
            ) as farm:
                for _ in range(UNTIMED):
                    first_answer()
                yield turn

        return start

    contenders, comparisons = [], []
    # An episode is open once its machine has answered the worker, and holds a sandbox.
    for until, with_command, target in ("open", False, 15), ("first command done", True, None):
        clone, boot = (f"{start} to {until}{emulated}" for start in ("a clone", "a cold boot"))
        for name, templates in (clone, True), (boot, False):
            start = machines(templates=templates, with_command=with_command)
            contenders.append(Contender(name, start, concurrencies=[1]))
        comparisons.append(Comparison(clone, boot, target))
    return Benchmark(f"A virtual machine's first answer{emulated}", "ms", contenders, comparisons)
