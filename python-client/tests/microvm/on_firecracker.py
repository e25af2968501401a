"""Runs episodes on the monitor that the environment names, and prints as JSON what they showed."""

import json
import os
import sys
import time
from pathlib import Path

import rollfarm
from harness.host import monitors, walls
from rollfarm import Limits, Task, Verifier

TASK = Task(
    "add",
    image="busybox",
    workdir="/app",
    files={"add.sh": "echo $(($1 - $2))\n"},
    limits=Limits(memory="64MiB", disk="128MiB"),
    mounts={"/data": "data"},
    verifier=Verifier(command='test "$(sh add.sh 2 3)" = "$(cat /data/sum)"', timeout=600),
)


def run(episode, script):
    result = episode.exec(["sh", "-c", script], timeout=600)
    assert result.exit_code == 0, result.text
    return result.text.strip()


def main():
    seen = {"random": [], "clock": [], "rewards": []}
    with rollfarm.connect(runtime="microvm", out=sys.argv[1]) as farm:
        # The first starts from the booted template, and the others from a ready one.
        for number in range(3):
            with farm.episode(TASK, untrusted=True) as episode:
                before = time.time()
                random, clock = run(episode, "od -An -N8 -tx8 /dev/urandom; date +%s").split()
                seen["random"].append(random)
                seen["clock"].append(before - 2 <= int(clock) <= time.time() + 2)
                if number == 2:
                    (seen["walls"],) = map(walls, monitors(os.getpid()))
                    run(episode, "sed -i s/-/+/ add.sh")
                    with episode.fork(1)[0] as fork:
                        seen["rewards"].append(fork.verify().reward)
                seen["rewards"].append(episode.verify().reward)
    seen["left"] = [str(path) for path in Path("/var/lib/rollfarm/workers").iterdir()]
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
