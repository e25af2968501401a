"""`rollfarm doctor` says which runtimes work, and how to fix the others."""

import json

import pytest

from harness import RUNTIMES


@pytest.fixture
def no_docker(tmp_path):
    return {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}


def findings(done):
    return {runtime["name"]: runtime for runtime in json.loads(done.stdout)["runtimes"]}


def test_doctor_finds_that_every_runtime_works_and_leaves_nothing(cli, state_dir):
    before = set(state_dir.glob("workers/*"))
    done = cli("doctor", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["default"] == "docker"
    found = findings(done)
    assert {name: found[name]["error"] for name in RUNTIMES} == dict.fromkeys(RUNTIMES)
    isolation = found["docker"]["isolation"]
    assert isolation["shifted_ids"] and isolation["cgroup_version"] in (1, 2)
    assert set(state_dir.glob("workers/*")) <= before


@pytest.mark.heavy
def test_doctor_checks_a_named_runtime(cli, runtime):
    done = cli("doctor", "--runtime", runtime)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\n  ok  ") == 11 and "FAILED" not in done.stdout


def test_without_docker_doctor_falls_back_to_local_and_says_what_to_do(cli, no_docker):
    done = cli("doctor", env=no_docker)
    assert done.returncode == 0, done.stderr
    assert "local: works, and is the default" in done.stdout
    assert "docker: does not work" in done.stdout
    assert "DOCKER_HOST" in done.stdout


def test_doctor_fails_if_the_named_runtime_does_not_work(cli, no_docker):
    done = cli("doctor", "--runtime", "docker", "--json", env=no_docker)
    assert done.returncode == 1
    assert [(name, found["works"]) for name, found in findings(done).items()] == [("docker", False)]


def test_doctor_names_an_oci_runtime_that_docker_lacks(cli):
    env = {"ROLLFARM_DOCKER_OCI_RUNTIME": "absent"}
    done = cli("doctor", "--runtime", "docker-dedicated", env=env)
    assert done.returncode == 1
    assert '"absent"' in done.stdout and "docker.oci_runtime" in done.stdout


def test_doctor_lists_the_runtimes_when_given_an_unknown_one(cli):
    done = cli("doctor", "--runtime", "dokcer")
    assert done.returncode == 1
    assert '"dokcer"' in done.stderr and "docker-dedicated" in done.stderr


def test_doctor_says_when_the_state_folder_cannot_be_used(cli, tmp_path):
    (tmp_path / "file").touch()
    done = cli("doctor", env={"ROLLFARM_WORKER_STATE_DIR": tmp_path / "file"})
    assert done.returncode == 1
    assert str(tmp_path / "file") in done.stderr
