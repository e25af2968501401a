"""One run, in which everything that can fail does. Each fault goes on until it has hit something.

Every episode plays correctly and every answer is right, so any reward but 1 is the farm's doing.
"""

import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import eventually
from harness.fleet import Fleet
from harness.host import Footprint, alive, kill, processes
from harness.processes import end, environment
from harness.two_networks import TwoNetworks, inside

# The farm notices silence after half a minute.
SECONDS = 180
CONFIG = {
    "farm": {"lease": "10s", "worker_grace": "10s"},
    "records": {"file_age": "2s"},
    # Fewer than the trainers want, so that every worker is always busy.
    "worker": {"max_episodes": 2, "max_grades": 1},
}


class Trainer:
    def __init__(self, name, fleet, job_name, pause=0.3):
        self.name, self._log = name, fleet.folder / f"{name}.jsonl"
        self._log.touch()
        script = Path(__file__).with_name("trainer.py")
        self.process = subprocess.Popen(
            [sys.executable, script, name, self._log, job_name, str(pause)],
            env=environment({**fleet.server.env, "ROLLFARM_URL": fleet.server.url}),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def heard(self, *events):
        notes = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [note for note in notes if note["event"] in events]

    def stop_in_an_episode(self, since):
        """Freezes it, if it has opened an episode since then that it has yet to verify."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        opened = [note for note in self.heard("opened") if note["at"] > since]
        over = self.heard("verifying", "outcome")
        if not (playing := episodes_of(opened) - episodes_of(over)):
            self.process.send_signal(signal.SIGCONT)
        return playing

    def close(self):
        self.process.stdin.close()
        end(self.process)


def episodes_of(notes):
    return {note["episode"] for note in notes}


class Run:
    def __init__(self, fleet, networks, worker_disk, records_disk, stack):
        self.fleet, self.networks = fleet, networks
        self.worker_disk, self.records_disk = worker_disk, records_disk
        self.footprints, self.pids = [], set()
        self.workers = {}
        self.add("slotless")
        self.add("killed")
        self.add("cramped", state=worker_disk.path / "state")
        with inside(networks.far):
            self.add("far")
        self.job_name = secrets.token_hex(8)
        self.trainers = [
            stack.enter_context(closing(Trainer(name, fleet, self.job_name)))
            for name in ("doomed", "first", "second")
        ]
        self.doomed, *self.survivors = self.trainers

    def add(self, name, **options):
        self.workers[name] = self.fleet.add(name, **options)
        self.footprints.append(Footprint(self.workers[name].pid))

    def heard(self, *events):
        return [note for trainer in self.trainers for note in trainer.heard(*events)]

    def wait(self, condition):
        def checked():
            assert all(trainer.process.poll() is None for trainer in self.survivors)
            return condition() or time.sleep(0.5)

        return eventually(checked, SECONDS)

    def await_row(self, **wanted):
        return self.wait(lambda: self.fleet.rows("episodes", **wanted))

    def await_health(self):
        """Until every worker has begun and scored both kinds of work."""
        since = time.time()

        def done():
            rows = self.fleet.rows("episodes", status="scored")
            return {
                (r["worker"], r["task_id"]) for r in rows if r["started_at"].timestamp() > since
            }

        self.wait(lambda: len(done()) == 2 * len(self.workers))
        self.note_processes()

    def note_processes(self):
        self.pids.update(pid for worker in self.footprints for pid in worker.processes())

    def kill_a_client(self):
        since = time.time()
        orphans = self.wait(lambda: self.doomed.stop_in_an_episode(since))
        self.doomed.process.kill()
        for orphan in orphans:
            self.await_row(episode_id=orphan, status="abandoned")

    def kill_a_slot(self):
        def strike():
            kill(Footprint(self.workers["slotless"].pid).processes())
            return self.fleet.rows("episodes", worker="slotless", end_reason="slot_lost")

        self.wait(strike)

    def kill_a_worker(self):
        self.note_processes()
        self.workers["killed"].kill()
        self.await_row(worker="killed", end_reason="worker_lost")
        self.add("killed")

    def fill_a_workers_disk(self):
        self.worker_disk.fill()
        self.await_row(worker="cramped", end_reason="machine_exhausted")
        self.wait(lambda: self.worker_disk.fill() or self.fleet.workers()["cramped"].short_of)
        self.worker_disk.make_room()

    def fill_the_records_disk(self):
        self.wait(lambda: self.records_disk.fill() or len(self.heard("refused")) > 10)
        self.records_disk.make_room()
        since = time.time()
        self.wait(lambda: any(note["sent"] > since for note in self.heard("step")))

    def kill_the_farm(self):
        self.fleet.server.kill()
        killed_at = time.time()
        self.fleet.start_farm()

        def spanning():
            steps = [note for note in self.heard("step") if note["sent"] < killed_at < note["at"]]
            scored = [note for note in self.heard("outcome") if note["status"] == "scored"]
            return episodes_of(steps) & episodes_of(scored)

        self.wait(spanning)
        return killed_at

    def finish(self):
        for trainer in self.survivors:
            trainer.process.stdin.close()
        assert [trainer.process.wait(SECONDS) for trainer in self.survivors] == [0, 0]
        eventually(lambda: not self.fleet.status().runs)


@pytest.fixture
def run(binary, state_dir, tmp_path, small_disk, runtime):
    worker_disk, records_disk = small_disk(), small_disk()
    config = {**CONFIG, "worker": {**CONFIG["worker"], "runtimes": [runtime]}}
    with ExitStack() as stack:
        networks = stack.enter_context(closing(TwoNetworks()))
        stack.enter_context(inside(networks.near))
        place = SimpleNamespace(
            url=f"http://{networks.NEAR_ADDRESS}:7440",
            http="http://127.0.0.1:7441",
            token=secrets.token_hex(16),
            out=records_disk.path / "rollouts",
        )
        fleet = stack.enter_context(closing(Fleet(binary, tmp_path, state_dir, config, like=place)))
        yield Run(fleet, networks, worker_disk, records_disk, stack)


@pytest.mark.parametrize("runtime", ["docker", pytest.param("local", marks=pytest.mark.slow)])
def test_a_run_loses_nothing_repeats_nothing_and_leaks_nothing_whatever_fails(run):
    fleet = run.fleet
    run.await_health()
    # The other faults come while the farm has yet to notice.
    run.networks.cut()
    run.kill_a_slot()
    run.kill_a_worker()
    run.fill_a_workers_disk()
    run.fill_the_records_disk()
    run.kill_a_client()
    run.await_row(worker="far", end_reason="worker_lost")
    run.networks.mend()
    run.await_health()
    killed_at = run.kill_the_farm()
    run.await_health()
    run.finish()

    episodes, steps = fleet.rows("episodes"), fleet.rows("steps")
    print(len(steps), "steps;", Counter(row["end_reason"] for row in episodes))
    check_outcomes(episodes, run.heard("opened"), run.heard("outcome", "graded"))
    check_steps(episodes, steps, run.heard("step"))
    assert {note["reward"] for note in run.heard("graded")} == {1}
    assert any(row["retry_of"] for row in episodes)
    since_the_kill = [row for row in episodes if row["ended_at"].timestamp() > killed_at]
    assert [row for row in since_the_kill if row["status"] == "farm_error"] == []
    check_nothing_is_left(run)


@pytest.mark.parametrize("kills", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_a_farm_killed_at_any_moment_costs_no_step_and_no_reward(fleet, kills):
    fleet = fleet({"farm": {"lease": "1h"}, "records": {"file_age": "500ms"}})
    fleet.add("a", max_grades=4)
    moments = random.Random(kills)
    with closing(Trainer("trainer", fleet, secrets.token_hex(8), pause=0)) as trainer:
        for _ in range(kills):
            await_more(trainer, "step", moments.randint(1, 40))
            fleet.server.kill()
            fleet.start_farm()
        trainer.process.stdin.close()
        assert trainer.process.wait(SECONDS) == 0
    eventually(lambda: not fleet.status().runs)

    episodes, heard = fleet.rows("episodes"), trainer.heard("outcome", "graded")
    check_outcomes(episodes, trainer.heard("opened"), heard)
    check_steps(episodes, fleet.rows("steps"), trainer.heard("step"))
    assert {note["reward"] for note in heard} == {1}
    assert episodes_of(heard) == {row["episode_id"] for row in episodes if row["reward"]}


def await_more(trainer, event, count):
    goal = len(trainer.heard(event)) + count
    eventually(lambda: len(trainer.heard(event)) >= goal or trainer.process.poll() is not None)


def check_outcomes(episodes, opened, outcomes):
    rows = {row["episode_id"]: row for row in episodes}
    assert len(rows) == len(episodes)
    assert episodes_of(opened) <= set(rows)
    for note in outcomes:
        row = rows[note["episode"]]
        assert (row["status"], row["reward"]) == (note["status"], note["reward"])
    for row in episodes:
        assert row["reward"] == (1 if row["status"] == "scored" else None), row
        assert row["status"] != "task_error", row


def check_steps(episodes, steps, acknowledged):
    recorded = defaultdict(list)
    for row in sorted(steps, key=lambda row: row["index"]):
        recorded[row["episode_id"]].append(row)
    assert set(recorded) <= {row["episode_id"] for row in episodes}
    for note in acknowledged:
        rows = [row for row in recorded[note["episode"]] if note["word"] in text(row["action"])]
        assert [text(row["observation"]) for row in rows] == [note["stdout"]]

    for episode in episodes:
        rows = recorded[episode["episode_id"]]
        assert [row["index"] for row in rows] == list(range(episode["steps"])), episode
        said = []
        for row in rows:
            if "/words" in text(row["action"]):
                said.append(re.search(r"echo (\w+)", text(row["action"]))[1])
                found = text(row["observation"]).split()
                assert len(set(found)) == len(found), "a command ran twice"
                # On a full disk, a word may not have been written.
                assert found == said or episode["status"] != "scored", episode


def text(value):
    return value.decode() if isinstance(value, bytes) else value or ""


def check_nothing_is_left(run):
    eventually(lambda: not processes(run.job_name))
    run.note_processes()
    for worker in run.workers.values():
        assert worker.stop() == 0
    assert run.fleet.server.stop() == 0
    assert [thing for worker in run.footprints for thing in worker.everything()] == []
    assert run.pids and not alive(run.pids)
    files = [path for path in run.fleet.server.out.rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix != ".parquet"] == []
