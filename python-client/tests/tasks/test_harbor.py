"""Harbor's task folders, from `task.toml` to a reward."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rollfarm
from harness import ROOT
from harness.images import Image, imported, tar
from harness.pypi import installed
from harness.tasks import harbor_task, reward_if

HARBOR = "harbor==0.26.0"


@pytest.fixture(scope="session")
def ubuntu(binary, busybox, tmp_path_factory):
    """BusyBox and bash take the place of the template's base image, which is in a registry."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    bash = {p[1:]: {"data": Path(p).read_bytes(), "mode": 0o755} for p in ["/bin/bash", *libraries]}
    archive = tmp_path_factory.mktemp("ubuntu") / "image.tar"
    archive.write_bytes(Image(busybox, tar(bash)).saved())
    return imported(binary, "ubuntu:24.04", archive)


def append(path, text):
    path.write_text(f"{path.read_text()}\n{text}\n")


def fill_in(task):
    """What the template leaves to a task's author."""
    append(task / "instruction.md", "Write hello to /logs/artifacts/hello.")
    append(task / "solution/solve.sh", "echo hello > /logs/artifacts/hello")
    append(task / "tests/test.sh", reward_if("grep -qx hello /logs/artifacts/hello"))


def assert_sound(cli, tasks, count):
    done = cli("check", tasks, "--attempts", 1, "--json", timeout=None)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["sound"] == count


def test_a_task_from_the_template_in_harbors_package_is_sound(cli, ubuntu, tmp_path):
    package = installed(HARBOR, "--no-deps", "--ignore-requires-python")
    fill_in(shutil.copytree(package / "harbor/cli/template-task", tmp_path / "hello"))
    assert_sound(cli, "hello", 1)


@pytest.fixture(scope="session")
def harbor():
    """Runs Python with Harbor and all that it depends on."""
    names = [shutil.which(f"python3.{minor}") for minor in range(12, 20)]
    found = [sys.executable, *names, *sorted(Path.home().glob(".pyenv/versions/3.*/bin/python"))]
    is_new = "import sys; sys.exit(sys.version_info < (3, 12))"
    usable = (p for p in found if p and not subprocess.run([p, "-c", is_new]).returncode)
    python = next(usable, None)
    assert python, "Harbor needs Python 3.12 or later; put one on PATH"
    env = {**os.environ, "PYTHONPATH": installed(HARBOR, python=python), "HARBOR_TELEMETRY": "0"}

    def run(code, *args):
        command = ["unshare", "--net", python, "-c", code, *args]
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=True)

    return run


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_tasks_that_harbor_init_makes_are_sound(cli, harbor, ubuntu, tmp_path):
    def init(name, *flags):
        main = "from harbor.cli.main import app; app()"
        harbor(main, "init", "--task", f"test/{name}", "--output-dir", tmp_path / "made", *flags)
        return tmp_path / "made" / name

    extras = ["--include-canary-strings", "--include-standard-metadata", "--author=A <a@localhost>"]
    fill_in(init("separate", "--no-pytest", *extras))
    fill_in(init("shared", "--no-pytest", "--verifier-mode=shared", "--no-package"))
    assert_sound(cli, "made", 2)
    separate, shared = rollfarm.load_tasks(tmp_path / "made")
    assert separate.verifier.build and not shared.verifier.build
    assert separate.instruction == shared.instruction

    with pytest.raises(rollfarm.InvalidInput, match="multi-step tasks are not supported"):
        rollfarm.load_tasks(init("steps", "--steps=2"))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_harbor_reads_our_samples(harbor):
    load = "import sys; from harbor.models.task.task import Task; [Task(p) for p in sys.argv[1:]]"
    harbor(load, *(ROOT / "env-images/samples").iterdir())


def test_users_variables_and_time_limits_hold_in_the_episode(farm, tmp_path):
    toml = """
        [agent]
        user = "nobody"
        [verifier]
        timeout_sec = 5
        env = { WORD = "verifier" }
        [metadata.rollfarm]
        steps = 1
        on_failure = -1"""
    test = 'echo "$WORD $(id -un) $(cat /logs/agent/who)"; sleep 999'
    folder = harbor_task(tmp_path / "task", toml=toml, test=test)
    append(folder / "task.toml", 'env = { WORD = "${NOT_SET_HERE:-policy}" }')
    [task] = rollfarm.load_tasks(folder)
    with farm.episode(task) as episode:
        episode.shell('echo "$WORD $(id -un)" > /logs/agent/who')
        with pytest.raises(rollfarm.LimitReached):
            episode.shell("true")
        outcome = episode.verify()
    assert (outcome.reward, outcome.output) == (-1, "verifier root policy nobody\n")


SMALL = "cpus = 0.5\nmemory_mb = 128\nstorage_mb = 64"
LARGE = "cpus = 2\nmemory_mb = 2048\nstorage_mb = 1024"


@pytest.mark.parametrize(
    ("policy", "verifier", "expected"),
    [
        ("", "", {}),
        ("", SMALL, {"cpus": 1, "memory": "1GiB", "disk": "512MiB"}),
        (SMALL, "", {"cpus": 1, "memory": "1GiB", "disk": "512MiB"}),
        (SMALL, SMALL, {"cpus": 0.5, "memory": "128MiB", "disk": "64MiB"}),
        ("", LARGE, {"cpus": 2, "memory": "2GiB", "disk": "1GiB"}),
    ],
)
def test_one_sandboxs_limits_do_not_lower_the_others(binary, tmp_path, policy, verifier, expected):
    folder = harbor_task(tmp_path / "task", toml=f"[verifier.environment]\n{verifier}")
    append(folder / "task.toml", policy)
    [task] = rollfarm.load_tasks(folder)
    assert task.limits == rollfarm.Limits(**expected)


def test_a_task_that_is_not_supported_stops_the_run_by_name(cli, tmp_path):
    harbor_task(tmp_path / "tree/good")
    append(harbor_task(tmp_path / "tree/large") / "task.toml", "gpus = 1")
    done = cli("run", "tree")
    assert (done.returncode, done.stdout) == (1, "")
    assert "tree/large/task.toml: `environment.gpus`: GPUs are not supported" in done.stderr
