"""A client for `test_under_load.py`. It works until its input closes, and logs all that it hears.

No step is sent twice from here: each adds a word of its own to a file, and prints the file.
"""

import json
import os
import secrets
import sys
import threading
import time

import rollfarm
from rollfarm import Limits, Task, Verifier

name, log_path, job_name, pause = sys.argv[1:]

PLAYERS, GRADERS, STEPS = 5, 2, 4
# Too much for memory, so that its files are on the worker's disk.
LIMITS = Limits(memory="256MiB", disk="2GiB")
PLAYED = Task("played", limits=LIMITS, verifier=Verifier("grep -q right /answer"))
GRADED = Task(
    "graded", limits=LIMITS, verifier=Verifier(f"sleep {pause}; grep -q right solution.py")
)

log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
farm, stopping = rollfarm.connect(), threading.Event()


def note(event, **fields):
    os.write(log, json.dumps({"event": event, "at": time.time(), **fields}).encode() + b"\n")


def note_outcome(outcome):
    note("outcome", episode=outcome.episode_id, status=outcome.status, reward=outcome.reward)


def insist(call, *args, **options):
    """Calls until the farm has room for its records again."""
    while True:
        try:
            return call(*args, **options)
        except rollfarm.Refused as refused:
            if "the disk is full" not in str(refused):
                raise
            note("refused")
            time.sleep(0.2)


def step(episode):
    word, sent = secrets.token_hex(6), time.time()
    result = episode.shell(f"echo {word} >>/words; sleep {pause}; cat /words")
    note("step", episode=episode.id, word=word, sent=sent, stdout=result.stdout.decode())


def play():
    try:
        episode = insist(farm.episode, PLAYED, run=name)
        note("opened", episode=episode.id)
        insist(episode.shell, f"sh -c 'sleep 1000; :' {job_name} &")
        for _ in range(STEPS):
            insist(step, episode)
        insist(episode.shell, "echo right >/answer")
        note("verifying", episode=episode.id)
        note_outcome(insist(episode.verify))
    except rollfarm.EpisodeEnded as ended:
        note_outcome(ended.outcome)
    except rollfarm.LimitReached:
        note_outcome(insist(episode.verify))


def grade():
    for outcome in insist(farm.grade, [(GRADED, "right")] * 3, run=name):
        note("graded", episode=outcome.episode_id, status=outcome.status, reward=outcome.reward)


def repeat(work):
    while not stopping.is_set():
        work()


def die(failure):
    threading.__excepthook__(failure)
    os._exit(1)


threading.excepthook = die
for work in [play] * PLAYERS + [grade] * GRADERS:
    threading.Thread(target=repeat, args=[work]).start()
sys.stdin.read()
stopping.set()
