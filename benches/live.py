"""5,000 live episodes, each with a shell: their memory, how soon they are ready, and their speed.

Memory is that of the whole machine, so nothing else should run on it meanwhile. A smaller
run understates it: Linux gives each memory cgroup a table of all the file systems that are mounted.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from statistics import median
from typing import TypeVar

import rollfarm
from benches.contest import CONCURRENCIES, CORES, expect
from benches.gauges import KIB, MIB, fields, heap, need_root
from benches.rig import ENV, Rig
from benches.server import Server

EPISODES = 5000
FEW = 10
# For each concurrency. Containers only get slower as there are more of them.
CONTAINERS = 8 * CORES
# For the kernel to free what it has been asked to.
SETTLE_SECONDS = 2

MAX_BYTES = MIB
MIN_SPEED_UP = 25
MAX_SLOWDOWN = 2

T = TypeVar("T")
R = TypeVar("R")


def study(rig: Rig, scale: float, concurrency: int | None) -> dict[str, object]:
    need_root("live")
    count = max(2 * FEW, round(EPISODES * scale))
    task = rollfarm.Task("live", image="host", env=ENV, limits=rollfarm.Limits(steps=10**6))

    def ready(number: int) -> rollfarm.Episode:
        episode = farm.episode(task)
        expect(episode.shell(f"echo $((number = {number}))").text, f"{number}\n", "a new shell")
        return episode

    containers = max(_containers_a_second(rig, threads) for threads in CONCURRENCIES)
    threads = concurrency or max(CONCURRENCIES)
    with Server(rig, worker_max_episodes=count) as server, server.connect() as farm:
        few = _at_once(ready, range(FEW), threads)
        with_few = _latency(few, count // 2)
        _at_once(rollfarm.Episode.close, few, threads)
        before = _memory(server)

        began = time.perf_counter()
        episodes = _at_once(ready, range(count), threads)
        ours = count / (time.perf_counter() - began)
        with_all = _latency(episodes, count)
        after = _memory(server)

        _at_once(rollfarm.Episode.close, episodes, threads)
        farm.flush()
        expect(server.statuses(), Counter(unscored=FEW + count), "the recorded episodes")
        expect(server.table("steps", "index").num_rows, FEW + count // 2 + 2 * count, "steps")

    each = {part: (after[part] - before[part]) / count for part in before}
    total = each.pop("total")
    each["other"] = total - sum(each.values())
    print(file=sys.stderr)
    print(f"{count} live episodes, each with a shell")
    print(f"  memory: {total / KIB:.0f} KiB each; {_verdict('1024 KiB', total <= MAX_BYTES)}")
    for part, size in each.items():
        print(f"    {part:32}{size / KIB:6.0f}")
    print(
        f"  ready in {count / ours:.1f} s: {ours:.0f} a second, against {containers:.1f} containers"
        f" ({ours / containers:.1f}x);"
        f" {_verdict(f'{MIN_SPEED_UP}x', ours >= MIN_SPEED_UP * containers)}"
    )
    print(
        f"  a command's median time: {with_all:.2f} ms, against {with_few:.2f} ms with {FEW} live"
        f" ({with_all / with_few:.2f}x);"
        f" {_verdict(f'{MAX_SLOWDOWN}x', with_all <= MAX_SLOWDOWN * with_few)}"
    )
    return {
        "bytes_each": {"total": total, **each},
        "ready_a_second": {"rollfarm": ours, "containers": containers},
        "median_ms": {str(FEW): with_few, str(count): with_all},
    }


def _verdict(target: str, met: bool) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


def _at_once(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def _containers_a_second(rig: Rig, threads: int) -> float:
    """Ready as an episode is: started, and with one shell command answered."""

    def ready(number: int) -> str:
        container = rig.start_container(["sleep", "1h"])
        command = rig.docker.exec_create(container, ["bash", "-c", f"echo $(({number}))"])
        expect(rig.docker.exec_start(command), b"%d\n" % number, "a container's shell")
        return container

    rig.run_container(["/bin/true"])
    began = time.perf_counter()
    containers = _at_once(ready, range(CONTAINERS), threads)
    elapsed = time.perf_counter() - began
    _at_once(lambda each: rig.docker.remove_container(each, force=True), containers, threads)
    return CONTAINERS / elapsed


def _latency(episodes: Sequence[rollfarm.Episode], commands: int) -> float:
    """In milliseconds. The episodes take turns, and each shell must remember its own number."""
    times = []
    for number, episode in islice(cycle(enumerate(episodes)), commands):
        began = time.perf_counter()
        result = episode.shell("/bin/echo $number")
        times.append(time.perf_counter() - began)
        expect(result.text, f"{number}\n", "a lasting shell")
    return median(times) * 1000


def _memory(server: Server) -> dict[str, int]:
    """The total is all that is neither free nor a cached file, with the kernel's caches."""
    time.sleep(SETTLE_SECONDS)
    slots = server.slots()
    guests = sum(heap(pid) for slot in slots for pid in slot.guests())
    machine = fields("/proc/meminfo")
    cached = machine["Cached"] + machine["Buffers"] - machine["Shmem"]
    return {
        "total": machine["MemTotal"] - machine["MemFree"] - cached,
        "sandboxes' inits and shells": sum(slot.memory()["programs"] for slot in slots) - guests,
        "guests": guests,
        "worker": heap(server.worker_pid),
        "farm": heap(server.pid),
        "Python client": heap(os.getpid()),
        "files in memory": machine["Shmem"],
        "kernel: page tables": machine["PageTables"],
        "kernel: stacks": machine["KernelStack"],
        "kernel: per-CPU data": machine["Percpu"],
        "kernel: slab": machine["SUnreclaim"],
        "kernel: reclaimable slab": machine["SReclaimable"],
    }
