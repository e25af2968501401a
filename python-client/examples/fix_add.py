"""One episode by hand, its forks, and a batch of graded answers.

Usage: python fix_add.py HumanEval.jsonl.gz
"""

import sys

import rollfarm

task = rollfarm.Task(
    id="fix-add",
    instruction="Make add.sh add.",
    image="host",
    workdir="/app",
    files={"/app/add.sh": "echo $(($1 - $2))\n"},
    limits=rollfarm.Limits(memory="512MiB", pids=256, disk="256MiB", cpus=1, time="30m", steps=100),
    verifier=rollfarm.Verifier(
        command='test "$(sh add.sh 2 3)" = 5',
        artifacts=["/app/add.sh"],
        reward="exit_code",
        on_failure=0.0,
    ),
)

with rollfarm.connect(out="rollouts") as farm:
    with farm.episode(task, run="grpo-1") as episode:
        episode.shell("sed -i s/-/+/ add.sh", timeout=30)
        result = episode.exec(["sh", "add.sh", "1", "1"], stdin=b"", timeout=5)
        print("1 + 1 =", result.text.strip())
        episode.write("/app/note", b"fixed the sign")
        print("note:", episode.read("/app/note").decode())
        forks = episode.fork(8)
        print("reward:", episode.verify().reward)

    forks[0].shell("sed -i s/+/*/ add.sh")
    print("forks:", [fork.verify().reward for fork in forks])

    tasks = rollfarm.load_tasks(sys.argv[1])
    outcomes = farm.grade([(t, "    pass\n") for t in tasks], run="eval")
    print("failed:", sum(outcome.reward == 0 for outcome in outcomes), "of", len(outcomes))
