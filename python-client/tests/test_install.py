"""Each way to install gives a working `rollfarm` outside the checkout. Each is a release build."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from harness import ROOT
from harness.processes import environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

CLIENT = """
import rollfarm
task = rollfarm.Task("t", verifier=rollfarm.Verifier(python="assert x == 1"))
with rollfarm.connect() as farm:
    print([outcome.reward for outcome in farm.grade([(task, "x = 1"), (task, "x = 2")])])
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command with nothing that leads back to the checkout, but for cargo's cache."""
    cache = os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    env = environment({"ROLLFARM_BINARY": None, "PYTHONPATH": None, "CARGO_TARGET_DIR": cache})

    def output(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return output


@pytest.fixture
def venv(run, tmp_path):
    run(sys.executable, "-m", "venv", "venv")
    return tmp_path / "venv/bin"


def check_program(run, program):
    assert run(program, "exec", "--", "echo", "ok") == "ok\n"
    assert json.loads(run(program, "run", "samples", "--agent", "oracle", "--json"))


def check_package(run, venv):
    check_program(run, venv / "rollfarm")
    assert run(venv / "rollfarm", "doctor", "--runtime", "wasm").startswith("wasm: works")
    assert run(venv / "python", "-c", CLIENT) == "[1.0, 0.0]\n"


def test_the_wheel_has_the_client_and_the_program_and_no_tests(run, venv, tmp_path):
    run(sys.executable, "-m", "maturin", "build", "--release", "--out", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"rollfarm/py.typed", "rollfarm/v1/task_pb2.pyi"} <= set(names)
    assert [name for name in names if not name.startswith("rollfarm") or "pycache" in name] == []
    run(venv / "pip", "install", wheel)
    check_package(run, venv)


def test_pip_installs_from_git(run, venv):
    run(venv / "pip", "install", f"git+{ROOT.as_uri()}")
    check_package(run, venv)


def test_cargo_installs_from_git(run, tmp_path):
    # With the wheel's features, so that the libraries are not compiled a second time.
    options = "--locked", "--features", "wasm", "--root", tmp_path
    run("cargo", "install", "--git", ROOT.as_uri(), *options)
    check_program(run, tmp_path / "bin/rollfarm")


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="protobuf 4.21 does not load there")
def test_the_client_works_on_the_oldest_libraries_that_it_allows(run, venv, binary):
    run(venv / "pip", "install", "protobuf==4.21.1", "hpack==4.0.0")
    env = [f"PYTHONPATH={ROOT}/python-client", f"ROLLFARM_BINARY={binary}"]
    assert run("env", *env, venv / "python", "-c", CLIENT) == "[1.0, 0.0]\n"
