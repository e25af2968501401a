"""An hour of steady, mixed load, and whether anything that the farm holds grows with it."""

import sys
import time
from collections import Counter
from statistics import median

import rollfarm
from benches.contest import expect
from benches.gauges import MIB, descriptors, disk, heap, mounts, need_root
from benches.rig import Rig
from benches.server import Server

SECONDS = 3600
LAP_SECONDS = 2.0
SAMPLES = 120
STANDING = 32
FORKS = 2
# Something is flat if its last quarter is no higher than its second by this share, or by its
# slack. The first quarter is for filling what is bounded: kept results, and the snapshots of forks.
TOLERANCE = 0.05
SLACK = {"MiB": 1.0, "count": 2}

AGENT = rollfarm.Task(
    "add",
    image="host",
    workdir="/app",
    files={"/app/add.sh": "echo $(($1 - $2))\n"},
    verifier=rollfarm.Verifier('test "$(sh add.sh 2 3)" = 5'),
)
IDLE = rollfarm.Task("standing", image="host", limits=rollfarm.Limits(time="100h", steps=10**6))
DOUBLE = rollfarm.Task(
    "double", image="host", verifier=rollfarm.Verifier(python="assert double(4) == 8")
)
ANSWERS = {"def double(x): return 2 * x": 1.0, "def double(x): return x": 0.0}

Sample = dict[tuple[str, str], float]


def study(rig: Rig, scale: float, _: int | None) -> dict[str, object]:
    need_root("soak")
    seconds = SECONDS * scale
    laps = max(SAMPLES, round(seconds / LAP_SECONDS))
    # In a shorter run, what is kept for a time must still fill up in the first quarter.
    shorter = min(scale, 1)
    settings = {
        "farm_retry_window": f"{600_000 * shorter:.0f}ms",
        "records_file_age": f"{60_000 * shorter:.0f}ms",
    }
    samples: list[Sample] = []
    with Server(rig, **settings) as server, server.connect() as farm:
        standing = [farm.episode(IDLE) for _ in range(STANDING)]
        began = time.monotonic()
        for lap in range(laps):
            _lap(farm)
            counted = standing[lap % STANDING].shell("echo $((++count))")
            expect(counted.text, f"{lap // STANDING + 1}\n", "a standing episode's shell")
            time.sleep(max(0, began + (lap + 1) * seconds / laps - time.monotonic()))
            if (lap + 1) * SAMPLES // laps > len(samples):
                samples.append(_sample(server))
                figures = " ".join(f"{value:.1f}" for value in samples[-1].values())
                print(f"\n  {time.monotonic() - began:5.0f} s: {figures}", end="", file=sys.stderr)
        elapsed = time.monotonic() - began
        for episode in standing:
            episode.close()
        farm.flush()
        wanted = Counter(scored=laps * (FORKS + len(ANSWERS)), unscored=laps + STANDING)
        expect(server.statuses(), wanted, "the recorded episodes")
        steps = server.table("steps", "index").num_rows
    print(file=sys.stderr)
    print(f"A soak of {elapsed / 60:.0f} minutes: {wanted.total()} episodes, {steps} steps")
    return _report(samples)


def _lap(farm: rollfarm.Farm) -> None:
    with farm.episode(AGENT) as parent:
        expect(parent.shell("sh add.sh 2 3").text, "-1\n", "the bug")
        parent.write("/app/note", b"a minus for a plus")
        forks = parent.fork(FORKS)
    for index, fork in enumerate(forks):
        with fork:
            expect(fork.exec(["cat", "note"]).text, "a minus for a plus", "a fork's files")
            fixes = index % 2 == 0
            fork.shell("sed -i s/-/+/ add.sh" if fixes else "sleep 1h &")
            expect(fork.verify().reward, float(fixes), "a fork's reward")
    outcomes = farm.grade((DOUBLE, answer) for answer in ANSWERS)
    expect([outcome.reward for outcome in outcomes], list(ANSWERS.values()), outcomes)


def _sample(server: Server) -> Sample:
    farm, worker, slots = server.pid, server.worker_pid, server.slots()
    guests = [pid for slot in slots for pid in slot.guests()]
    charged = sum((Counter(slot.memory()) for slot in slots), Counter[str]())
    on_host = [line for line in mounts(worker) if str(server.state) in line]
    store = [server.state / "images", server.state / "snapshots"]
    rest = [path for path in server.state.iterdir() if path not in store]
    journal = [path for path in server.out.iterdir() if "journal" in path.name]
    sizes = {
        "memory: farm": heap(farm),
        "memory: worker": heap(worker),
        "memory: guests": sum(map(heap, guests)),
        "memory: slots' programs": charged["programs"],
        "memory: slots' kernel": charged["kernel"],
        "disk: journal": disk(*journal),
        "disk: slots": disk(*rest),
        "disk: images and snapshots": disk(*store),
    }
    counts = {
        "descriptors: farm": descriptors(farm),
        "descriptors: worker": descriptors(worker),
        "descriptors: guests": sum(map(descriptors, guests)),
        "mounts": len(on_host) + sum(len(mounts(slot.pid)) for slot in slots),
        "cgroups": sum(slot.cgroups() for slot in slots),
        "slots": len(slots),
    }
    return {(name, "MiB"): size / MIB for name, size in sizes.items()} | {
        (name, "count"): count for name, count in counts.items()
    }


def _report(samples: list[Sample]) -> dict[str, object]:
    series = {key: [sample[key] for sample in samples] for key in samples[0]}
    size = len(samples) // 4
    print(f"  {'the median of each quarter':34}" + "".join(f"{n:>9}" for n in range(1, 5)))
    for (name, unit), values in series.items():
        quarters = [median(values[n * size : (n + 1) * size]) for n in range(4)]
        flat = quarters[3] - quarters[1] <= max(quarters[1] * TOLERANCE, SLACK[unit])
        verdict = "flat" if flat else "GROWS"
        label, digits = (f"{name}, MiB", 1) if unit == "MiB" else (name, 0)
        print(f"  {label:34}" + "".join(f"{q:9.{digits}f}" for q in quarters) + f"  {verdict}")
    return {name: {"unit": unit, "samples": values} for (name, unit), values in series.items()}
