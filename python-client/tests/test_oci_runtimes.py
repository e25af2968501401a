"""`docker-dedicated` on other OCI runtimes, in a Docker daemon of the tests' own."""

import json
import platform
import shutil
import sys
from contextlib import closing

import pytest

from harness.dockerd import Dockerd
from harness.patience import timed_out_after
from harness.processes import Server
from rollfarm import Limits, Task, Verifier

# runc, but it drops the limits that Docker gives it. Docker still reports them as applied.
CARELESS = """#!{python}
import json, os, sys
if "--bundle" in sys.argv:
    path = os.path.join(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    with open(path) as file:
        spec = json.load(file)
    del spec["linux"]["resources"]["memory"], spec["linux"]["resources"]["pids"]
    with open(path, "w") as file:
        json.dump(spec, file)
os.execv({runc!r}, ["runc", *sys.argv[1:]])
"""
SOLVED = Verifier(command="test -e /tmp/solved")


@pytest.fixture(scope="module")
def dockerd(cap, tmp_path_factory):
    runsc = shutil.which("runsc")
    assert runsc, "runsc is missing; scripts/test installs it"
    careless = tmp_path_factory.mktemp("careless") / "careless"
    careless.write_text(CARELESS.format(python=sys.executable, runc=shutil.which("runc")))
    careless.chmod(0o755)
    runtimes = {
        "runsc": {"path": runsc, "runtimeArgs": ["--overlay2=none", "--network=none"]},
        "runsc-as-installed": {"path": runsc},
        "careless": {"path": str(careless)},
    }
    with closing(Dockerd(runtimes, cap)) as daemon:
        yield daemon.wait_until_ready()


@pytest.fixture(scope="module")
def on(dockerd, state_dir):
    """The variables for a worker that uses this OCI runtime."""
    return lambda oci_runtime: {
        "DOCKER_HOST": dockerd.host,
        "ROLLFARM_DOCKER_OCI_RUNTIME": oci_runtime,
        "ROLLFARM_WORKER_RUNTIMES": "docker-dedicated",
        "ROLLFARM_WORKER_STATE_DIR": state_dir / "own-dockerd",
    }


@pytest.fixture(scope="module")
def runsc(binary, on, tmp_path_factory):
    with closing(Server(binary, tmp_path_factory.mktemp("runsc"), env=on("runsc"))) as server:
        yield server.wait_until_ready().connect()


def test_an_episode_on_runsc_has_gvisors_kernel_and_is_forked_and_graded(runsc, dockerd):
    with runsc.episode(Task("runsc", verifier=SOLVED)) as episode:
        assert episode.exec(["uname", "-r"]).text not in ("", f"{platform.release()}\n")
        containers = dockerd.docker("ps", "--quiet").stdout.split()
        found = dockerd.docker("inspect", "--format={{.HostConfig.Runtime}}", *containers)
        assert set(found.stdout.split()) == {"runsc"}

        episode.shell("rm -r /var/lib; mkdir /var/lib; cd /tmp; echo kept > file")
        timed_out_after(b"a", lambda timeout: episode.shell("echo a; sleep 999", timeout=timeout))
        (fork,) = episode.fork(1)
        assert fork.shell("cat file; ls -A /var/lib; touch solved").stdout == b"kept\n"
        assert (fork.verify().reward, episode.verify().reward) == (1, 0)


def test_a_policy_on_runsc_meets_its_own_limits_and_not_those_of_the_kernel(runsc):
    task = Task("limits", verifier=SOLVED, limits=Limits(memory="64MiB", pids=16))
    with runsc.episode(task) as episode:
        assert episode.shell("head -c 200M /dev/zero | tail -n 1 | wc -c").out_of_memory
        forks = episode.exec(["sh", "-c", "for n in $(seq 99); do sleep 999 & echo; done"])
        assert 5 < len(forks.stdout) < 16 and not forks.out_of_memory
        episode.shell("kill -9 -1; : > /tmp/solved")
        assert episode.verify().reward == 1


def test_the_disk_limit_holds_in_tmp_on_runsc(runsc):
    with runsc.episode(Task("disk", verifier=SOLVED, limits=Limits(disk="4MiB"))) as episode:
        fill = "for n in 1 2 3; do head -c 3M /dev/zero > /tmp/$n; done; sleep 120"
        assert episode.shell(fill).out_of_disk
        assert episode.verify().end_reason == "out_of_disk"


def test_python_answers_are_graded_on_runsc(runsc):
    task = Task("answers", verifier=Verifier(python="assert one() == 1"))
    answers = [(task, f"def one(): return {number}") for number in (1, 2)]
    assert [outcome.reward for outcome in runsc.grade(answers)] == [1, 0]


def test_a_runsc_that_hides_its_writes_from_docker_is_refused_with_the_fix(cli, on):
    done = cli("doctor", env=on("runsc-as-installed"))
    assert done.returncode == 1 and "--overlay2=none" in done.stdout


def test_doctor_fails_the_checks_that_a_careless_runtime_does_not_hold(cli, on):
    done = cli("doctor", "--runtime", "docker-dedicated", "--json", env=on("careless"))
    (found,) = json.loads(done.stdout)["runtimes"]
    assert (done.returncode, found["works"], found["error"]) == (1, False, None)
    failed = {check["name"]: check["error"] for check in found["checks"] if check["error"]}
    assert list(failed) == ["the memory limit holds", "the pids limit holds"]
    assert "96 processes started" in failed["the pids limit holds"]
