"""The tasks that come with rollfarm: those in the program, and those in env-images/samples."""

import json

import pytest

import rollfarm
from harness import ROOT
from harness.images import imported

SAMPLES = ROOT / "env-images/samples"


def check(cli, binary, debian_tar, *flags):
    # The recipe has a test of its own, and this image has all that the one task needs of it.
    imported(binary, "rollfarm-python", debian_tar)
    done = cli("check", SAMPLES, "--json", *flags, timeout=None)
    report = json.loads(done.stdout)
    assert report["problems"] == []
    assert report["sound"] == len(list(SAMPLES.iterdir())) >= 10


@pytest.mark.timeout(900)
def test_each_sample_scores_1_when_solved_and_0_when_not(cli, binary, debian_tar):
    check(cli, binary, debian_tar, "--attempts", 1)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_samples_are_sound_on_every_runtime(cli, binary, debian_tar, runtime):
    # Emulated, each attempt at all of them takes minutes.
    fewer = ["--attempts", 1] if runtime == "microvm" else []
    check(cli, binary, debian_tar, "--runtime", runtime, *fewer)


def test_a_partial_fix_earns_its_named_part(farm):
    [task] = rollfarm.load_tasks(SAMPLES / "python-expiring-cache")
    with farm.episode(task) as episode:
        episode.shell("echo 'Cache.__len__ = lambda self: 1' >> cache.py")
        outcome = episode.verify()
    assert outcome.rewards == {"recency": 0, "overwrite": 0, "length": 1}
    assert outcome.reward == pytest.approx(1 / 3)
