"""`rollfarm.ray`. The tests that need a cluster are in on_ray.py, and run from here."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, ray_cluster
from harness.processes import environment
from harness.pypi import installed


def test_without_ray_the_import_names_the_extra(python):
    done = python("import sys; sys.modules['ray'] = None; import rollfarm.ray")
    assert "pip install 'rollfarm[ray]'" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_on_a_real_cluster_with_no_route_out(tmp_path):
    """`RAY_PYTEST_OPTIONS` picks a part, such as `-k humaneval`."""
    env = environment(ray_cluster.environment(installed("ray==2.61.0"), tmp_path))
    env["PYTEST_ADDOPTS"] = env.pop("RAY_PYTEST_OPTIONS", "")
    tests = Path(__file__).with_name("on_ray.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", tests]
    command += ["--runtime=local", f"--basetemp={tmp_path / 'tests'}"]
    assert subprocess.run(ray_cluster.sealed(command), env=env, cwd=ROOT).returncode == 0
