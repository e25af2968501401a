"""The `gvisor` runtime: grading, small files, and the cost of episodes that do nothing."""

import itertools
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

import rollfarm
from benches.contest import CORES, Benchmark, Comparison, Contender, Turn, expect, milliseconds
from benches.humaneval import PYTHON, Problems
from benches.rig import ENV, SYSTEM, Rig

OURS = "rollfarm on gvisor"
DOCKER = "rollfarm on docker"
RUNSC = "one runsc run per episode"
FILES = 5000
SMALL_FILES = f"""
import os
os.mkdir("/tmp/files")
for n in range({FILES}):
    with open(f"/tmp/files/{{n}}", "w") as file:
        file.write("x" * 100)
total = 0
for name in os.listdir("/tmp/files"):
    with open(f"/tmp/files/{{name}}") as file:
        total += len(file.read())
    os.remove(f"/tmp/files/{{name}}")
os.rmdir("/tmp/files")
print(total)
"""
LIVE = 500
PLAIN = 4
_numbers = itertools.count()


@contextmanager
def runsc(rig: Rig, argv: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Plain gVisor on this machine's /usr, with no cgroup."""
    bundle = rig.folder / f"runsc-{next(_numbers)}"
    (bundle / "root").mkdir(parents=True)
    mounts = [{"type": "tmpfs", "destination": "/tmp"}]
    for path in [Path("/usr"), *SYSTEM]:
        if path.is_symlink():
            (bundle / "root" / path.name).symlink_to(path.readlink())
        else:
            mounts.append({"type": "bind", "source": str(path), "destination": str(path)})
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": True},
        "process": {"args": argv, "cwd": "/", "env": [f"{k}={v}" for k, v in ENV.items()]},
        "mounts": [{**m, "options": ["ro"] if "source" in m else []} for m in mounts],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "mount")]},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    command = ["runsc", f"--root={bundle}", "--network=none", "--ignore-cgroups"]
    command += ["--rootless"] if os.geteuid() else []
    command += ["--file-access-mounts=exclusive", "run", f"--bundle={bundle}", bundle.name]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
        yield process


def humaneval(rig: Rig) -> Benchmark:
    problems = Problems()

    @contextmanager
    def plain(threads: int) -> Iterator[Turn]:
        def passes(source: str) -> bool:
            with runsc(rig, [PYTHON, "-c", source]) as process:
                process.communicate()
                return process.returncode == 0

        yield problems.baseline(passes, threads, lap=1)

    return Benchmark(
        "HumanEval, graded on gVisor",
        "episodes/s",
        [
            Contender(OURS, partial(problems.ours, rig, "gvisor", True), seconds=3),
            Contender(RUNSC, plain, seconds=3),
        ],
        [Comparison(OURS, RUNSC, 6)],
    )


def files(rig: Rig) -> Benchmark:
    @contextmanager
    def ours(runtime: str, _: int) -> Iterator[Turn]:
        def work() -> None:
            expect(episode.exec([PYTHON, "-c", SMALL_FILES]).text, f"{100 * FILES}\n", "bytes")

        with rig.farm(runtime) as farm, farm.episode(rollfarm.Task("files")) as episode:
            yield partial(milliseconds, work)

    return Benchmark(
        f"{FILES:,} small files: write, read, delete",
        "ms",
        [
            Contender(OURS, partial(ours, "gvisor"), concurrencies=[1]),
            Contender(DOCKER, partial(ours, "docker"), concurrencies=[1]),
        ],
        [Comparison(OURS, DOCKER, 1 / 4)],
    )


def idle(rig: Rig) -> Benchmark:
    others: set[int] = set()

    @contextmanager
    def ours(count: int) -> Iterator[Turn]:
        def use(episode: rollfarm.Episode) -> None:
            expect(episode.shell("echo $MARK").text, f"{episode.id}\n", "its own shell")

        def start(_: int) -> rollfarm.Episode:
            episode = episodes.enter_context(farm.episode(rollfarm.Task("idle")))
            episode.shell(f"MARK={episode.id}")
            return episode

        with rig.farm("gvisor", worker_max_episodes=count) as farm, ExitStack() as episodes:
            with ThreadPoolExecutor(2 * CORES) as threads:
                live = list(threads.map(start, range(count)))
                # This process is the client, and the farm and all its slots descend from it.
                yield partial(_load, {os.getpid()}, others)
                list(threads.map(use, live))

    @contextmanager
    def plain(count: int) -> Iterator[Turn]:
        with ExitStack() as stack:
            for _ in range(count):
                process = stack.enter_context(runsc(rig, ["/bin/sh", "-c", "echo; read end"]))
                expect(process.stdout and process.stdout.readline(), b"\n", "runsc started")
                others.add(process.pid)
            yield partial(_load, others, set())

    name = f"{OURS}, {LIVE} live episodes"
    return Benchmark(
        "Idle sandboxes, each with a shell",
        "% of a core",
        [
            Contender(name, ours, seconds=10, concurrencies=[LIVE], ceiling=10),
            Contender(f"{PLAIN} plain runsc instances", plain, concurrencies=[PLAIN]),
        ],
        [],
        rounds=3,
    )


def _load(roots: set[int], skipped: set[int], seconds: float) -> float:
    """The share of a core that these processes and their descendants use, in percent."""
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(process.name))
    pids = list(roots)
    for pid in pids:
        pids += [child for child in children.get(pid, []) if child not in skipped]

    def ticks(pid: int) -> int:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return int(fields[11]) + int(fields[12])
        return 0

    # In this order, so that the work of looking at the others is not counted as the client's.
    before = {pid: ticks(pid) for pid in reversed(pids)}
    time.sleep(seconds)
    used = sum(max(0, ticks(pid) - before[pid]) for pid in pids)
    return 100 * used / os.sysconf("SC_CLK_TCK") / seconds
