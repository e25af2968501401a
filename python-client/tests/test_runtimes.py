"""What is particular to one runtime, or to a worker that is not root."""

import grp
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import rollfarm
from harness import NOBODY, eventually
from harness.host import Footprint, docker, kill, processes
from rollfarm import Limits, Task, Verifier


def test_a_slot_is_a_hardened_container(serve):
    server = serve({"worker": {"runtimes": ["docker"]}})
    (container,) = Footprint(*server.worker_pids()).containers()
    (slot,) = json.loads(docker("inspect", container))
    host = slot["HostConfig"]
    assert (host["ReadonlyRootfs"], host["Privileged"], host["NetworkMode"]) == (
        True,
        False,
        "none",
    )
    assert (host["CapDrop"], host["CgroupnsMode"]) == (["ALL"], "private")
    assert "no-new-privileges" in host["SecurityOpt"]
    assert [mount["Destination"] for mount in slot["Mounts"] if mount["RW"]] == ["/scratch"]


def test_strict_mode_has_no_capability_no_root_and_few_places_to_write(serve):
    server = serve({"worker": {"runtimes": ["docker-dedicated"]}, "docker": {"strict": True}})
    task = Task(
        "strict",
        workdir="/app",
        files={"add.sh": "echo $(($1 - $2))\n"},
        limits=Limits(disk="8MiB"),
        verifier=Verifier(
            command="sh /tests/test.sh",
            files={"/tests/test.sh": "sh add.sh 2 -1 > /logs/verifier/reward.txt\n"},
            reward="file",
        ),
    )
    with server.connect().episode(task) as episode:
        assert episode.shell("id -u").text == f"{NOBODY}\n"
        held = episode.shell("grep ^Cap /proc/self/status | cut -f2 | sort -u")
        assert held.text == "0000000000000000\n"
        assert "Read-only file system" in episode.shell("touch /var/tmp/x").text
        assert episode.shell("cp /bin/true /tmp/own && /tmp/own").exit_code == 0
        full = episode.shell("head -c 9M /dev/zero > /tmp/big")
        assert "No space left" in full.text and full.out_of_disk
        assert episode.shell("rm /tmp/big && sed -i s/-/+/ add.sh").exit_code == 0
        assert episode.verify().reward == 1


def test_strict_mode_passes_the_doctors_checks(cli):
    done = cli("doctor", "--runtime", "docker-dedicated", env={"ROLLFARM_DOCKER_STRICT": "true"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      the disk limit holds" in done.stdout and "snapshot" not in done.stdout


def test_strict_mode_grades_python_answers(serve):
    server = serve({"worker": {"runtimes": ["docker-dedicated"]}, "docker": {"strict": True}})
    task = Task("strict", verifier=Verifier(python="assert one() == 1"))
    answers = [(task, f"def one(): return {number}") for number in (1, 2)]
    assert [outcome.reward for outcome in server.connect().grade(answers)] == [1, 0]


def test_a_container_that_keeps_writing_is_ended_at_its_disk_limit_and_scored(farm):
    task = Task("test", limits=Limits(disk="4MiB"), verifier=Verifier(command="true"))
    with farm.episode(task, runtime="docker-dedicated") as episode:
        step = episode.shell("for n in 1 2 3; do head -c 3M /dev/zero > /$n; done; sleep 120")
        assert (step.exit_code, step.out_of_disk) == (137, True)
        outcome = episode.verify()
    assert (outcome.status, outcome.reward, outcome.end_reason) == ("scored", 0, "out_of_disk")


def test_a_snapshot_of_a_container_has_every_kind_of_change(farm):
    change = """
        mkdir -p /new/deep && echo data >/new/deep/file && ln /new/deep/file /new/hard &&
        ln -s ../nowhere /new/soft && chown 7:8 /new/hard && chmod 4711 /new/hard &&
        touch /new/$(printf 'x%.0s' $(seq 200)) "/new/$(printf '\\377')" /tmp/one &&
        for n in $(seq 50); do echo $n >/etc/many-$n; done && rm /etc/group
    """
    listing = (
        "find /new /tmp /etc ! -name mtab -printf '%p %y %m %U:%G %l\\n' | sort; cat /new/hard"
    )
    with farm.episode(Task("test"), runtime="docker-dedicated") as episode:
        assert episode.shell(change).exit_code == 0
        before = episode.shell(listing).stdout
        (fork,) = episode.fork(1)
        with fork:
            assert fork.shell(listing).stdout == before
            assert fork.shell("test /new/hard -ef /new/deep/file").exit_code == 0


def test_a_runtime_that_cannot_start_is_refused_with_the_reason(serve, tmp_path):
    server = serve(env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"})
    farm = server.connect()
    with farm.episode(Task("test")) as episode:
        assert episode.runtime == "local"
    with pytest.raises(rollfarm.Refused, match="DOCKER_HOST"):
        farm.episode(Task("test"), runtime="docker")


def test_a_state_folder_may_have_a_long_and_odd_path(cli, state_dir):
    long = state_dir / ("a b,c:d" + "x" * 150)
    done = cli("doctor", "--json", env={"ROLLFARM_WORKER_STATE_DIR": long})
    label = f"--filter=label=rollfarm.store={long}/images"
    for image in docker("images", "--quiet", label).split():
        docker("rmi", "--force", image)
    errors = {runtime["name"]: runtime["error"] for runtime in json.loads(done.stdout)["runtimes"]}
    assert [errors[name] for name in ("docker", "docker-dedicated", "local")] == [None] * 3


class OrdinaryUser:
    """Runs `rollfarm` as `nobody`, from a folder that `nobody` can reach."""

    def __init__(self, binary, home):
        self.home, self.state = home, home / "state"
        self.binary = shutil.copy(binary, home)
        os.chown(home, NOBODY, NOBODY)

    def start(self, *args, groups=()):
        env = {"PATH": "/usr/bin:/bin", "ROLLFARM_WORKER_STATE_DIR": self.state}
        return subprocess.Popen(
            [self.binary, *args],
            user=NOBODY,
            group=NOBODY,
            extra_groups=[grp.getgrnam(name).gr_gid for name in groups],
            cwd=self.home,
            env={**env, "ROLLFARM_IMAGES_PULL": "false"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *args, groups=()):
        with self.start(*args, groups=groups) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output


@pytest.fixture
def nobody(binary):
    with tempfile.TemporaryDirectory(prefix="rollfarm-test-", dir="/var/tmp") as home:
        user = OrdinaryUser(binary, Path(home))
        yield user
        label = f"--filter=label=rollfarm.state-dir={user.state}"
        left = docker("ps", "--all", "--quiet", label).split()
        for container in left:
            docker("rm", "--force", container)
        assert left == []


def test_local_works_for_a_user_who_is_not_root(nobody):
    script = "echo x >/usr/new && mkdir /shut && chmod 0 /shut && id -u && cat /proc/self/uid_map"
    output = nobody.run("exec", "--", "sh", "-c", script)
    user, _, _, count = output.splitlines()[-2], *output.splitlines()[-1].split()
    assert (user, count) == ("0", "1")
    assert not Path("/usr/new").exists()
    assert list((nobody.state / "workers").iterdir()) == []

    report = json.loads(nobody.run("doctor", "--json"))
    assert report["default"] == "local"
    (local,) = (runtime for runtime in report["runtimes"] if runtime["name"] == "local")
    assert not local["isolation"]["many_users"]


def test_a_user_who_is_not_root_has_limits_and_snapshots_with_no_cgroup(nobody):
    report = nobody.run("doctor", "--runtime", "local")
    assert "limits are held by polling" in report and report.count("\n  ok  ") == 11


def test_a_user_who_is_not_root_grades_the_samples_on_local(nobody):
    nobody.run("run", "samples", "--agent", "oracle", "--runtime", "local", "--out", "out")
    assert list((nobody.state / "workers").iterdir()) == []


def test_an_image_keeps_its_owners_for_a_member_of_the_docker_group(nobody, busybox_tar):
    nobody.run("image", "import", "own", shutil.copy(busybox_tar, nobody.home))
    for runtime in "docker", "docker-dedicated":
        command = ["exec", "--runtime", runtime, "--image=own", "--", "stat", "-c%u:%g:%a"]
        output = nobody.run(*command, "/home/tester", "/root", groups=["docker"])
        assert output.split()[-2:] == ["1000:1000:755", "0:0:700"], runtime
    nobody.run("image", "remove", "own", "host", groups=["docker"])
    assert list((nobody.state / "images/v1/layers").iterdir()) == []


def test_a_member_of_the_docker_group_sweeps_files_that_belong_to_root(nobody):
    word = f"9999.{os.getpid()}"
    (nobody.home / "farm.toml").write_text('[limits]\nmemory = "256MiB"\ndisk = "2GiB"\n')
    script = f"mkdir /shut && touch /shut/file && exec sleep {word}"
    command = ["exec", "--config", "farm.toml", "--runtime", "docker", "--", "sh", "-c", script]
    with nobody.start(*command, groups=["docker"]) as process:
        try:
            eventually(lambda: processes(word))
            worker = Footprint(process.pid)
            # Stopped first, so that neither it nor the guest has a chance to clean up.
            subprocess.run(["kill", "-STOP", str(process.pid)], check=True)
            kill(worker.processes())
        finally:
            process.kill()
    assert [path for path in worker.folder.rglob("file") if path.stat().st_uid != NOBODY]

    nobody.run("doctor", "--runtime", "docker", groups=["docker"])
    assert worker.everything() == []


def test_gvisor_works_for_a_user_who_is_not_root(nobody):
    output = nobody.run("exec", "--runtime", "gvisor", "--", "cat", "/proc/cmdline")
    assert "gvisor" in output.splitlines()[-1]
    assert list((nobody.state / "workers").iterdir()) == []
