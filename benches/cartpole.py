"""CartPole with random actions. Only real transitions count, and not the resets between them."""

import os
import subprocess
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

import gymnasium
import numpy as np

import rollfarm
from benches.contest import CORES, Benchmark, Comparison, Contender, Turn
from benches.rig import Rig

ENV = "CartPole-v1"
ENVS = 256
OPENENV_PACKAGE = "openenv==0.10.0"

OURS = f"rollfarm, {ENVS} environments"
ASYNC = "AsyncVectorEnv"
OPENENV = "OpenEnv"


def benchmark(rig: Rig) -> Benchmark:
    @contextmanager
    def ours(processes: int) -> Iterator[Turn]:
        with rig.farm() as farm:
            with rollfarm.gym.make_vec(ENV, ENVS, processes=processes, farm=farm) as envs:
                envs.reset(seed=0)
                # The time to write Parquet counts.
                yield partial(_vector_rate, envs, farm.flush)

    @contextmanager
    def subprocesses(count: int) -> Iterator[Turn]:
        with closing(gymnasium.make_vec(ENV, count, vectorization_mode="async")) as envs:
            envs.reset(seed=0)
            yield partial(_vector_rate, envs, tuple)

    return Benchmark(
        f"Steps of {ENV}; `at once` is processes, or OpenEnv's connections",
        "steps/s",
        [
            Contender(OURS, ours, concurrencies=[1, CORES]),
            Contender(
                ASYNC, subprocesses, concurrencies=[CORES, 4 * CORES, 16 * CORES, 64 * CORES]
            ),
            Contender(
                OPENENV,
                partial(_openenv, _python_with_openenv()),
                concurrencies=[4 * CORES, 32 * CORES],
            ),
        ],
        [Comparison(OURS, ASYNC, 3), Comparison(OURS, OPENENV, 15)],
    )


def _vector_rate(
    envs: gymnasium.vector.VectorEnv[Any, Any, Any], finish: Callable[[], object], seconds: float
) -> float:
    random, steps, began = np.random.default_rng(0), 0.0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        # Each transition has a reward of 1, and each reset 0.
        steps += envs.step(random.integers(2, size=envs.num_envs))[1].sum()
    finish()
    return steps / (time.perf_counter() - began)


@contextmanager
def _openenv(python: Path, connections: int) -> Iterator[Turn]:
    command: list[str | Path] = [
        python,
        "-I",
        Path(__file__).with_name("openenv_cartpole.py"),
        str(connections),
    ]
    env = {**os.environ, "GRADIO_ANALYTICS_ENABLED": "False"}
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env) as child:

        def turn(seconds: float) -> float:
            assert child.stdin and child.stdout
            print(seconds, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield turn


def _python_with_openenv() -> Path:
    """In a venv of its own, since it brings many packages."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "rollfarm-benches" / OPENENV_PACKAGE.replace("==", "-")
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, with_pip=True)
        packages = OPENENV_PACKAGE, f"gymnasium=={gymnasium.__version__}"
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"
