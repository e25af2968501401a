"""Firecracker runs real episodes, on the KVM of an emulated machine.

No package has Firecracker, so ROLLFARM_TEST_FIRECRACKER must name it. Its jailer lies beside it.
"""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from harness import ROOT
from harness.kernel import KERNELS, give_kernel
from harness.machine import Machine

pytestmark = pytest.mark.slow

# Read now, since the tests run with no such variable.
FIRECRACKER = os.environ.get("ROLLFARM_TEST_FIRECRACKER")
TESTS = ROOT / "python-client/tests"
CONFIG = """
worker.runtimes = ["microvm"]
pool = {start_timeout = "20m", max_ready = 0}
microvm.kvm_timeout = "20m"
mounts.data = "/srv/data"
"""


@pytest.fixture(scope="module")
def machine(binary, busybox_tar, tmp_path_factory):
    if not FIRECRACKER:
        pytest.skip("ROLLFARM_TEST_FIRECRACKER names no binary")
    with closing(Machine(binary, nested=True)) as booted:
        furnish(booted, binary, busybox_tar, tmp_path_factory.mktemp("firecracker"))
        yield booted


def furnish(machine, binary, busybox_tar, scratch):
    firecracker = Path(FIRECRACKER)
    jailer = firecracker.with_name(firecracker.name.replace("firecracker", "jailer"))
    machine.put(firecracker, "/opt/jailed/firecracker")
    machine.put(jailer, "/opt/jailed/jailer")
    machine.check("mkdir /opt/alone && ln /opt/jailed/firecracker /opt/alone && modprobe kvm-amd")

    give_kernel(binary, scratch / "state")
    kernel = shutil.make_archive(scratch / "kernel", "tar", scratch / "state", KERNELS)
    machine.put(kernel, "/tmp/kernel.tar")
    machine.check("mkdir -p /var/lib/rollfarm && tar -xf /tmp/kernel.tar -C /var/lib/rollfarm")
    machine.put(busybox_tar, "/tmp/busybox.tar")
    machine.check(["rollfarm", "image", "import", "busybox", "/tmp/busybox.tar"])
    (scratch / "farm.toml").write_text(CONFIG)
    machine.put(scratch / "farm.toml", "/etc/rollfarm.toml")
    machine.check("mkdir -p /srv/data && echo 5 > /srv/data/sum")


def episodes(machine, folder):
    env = {
        "ROLLFARM_CONFIG": "/etc/rollfarm.toml",
        "ROLLFARM_MICROVM_FIRECRACKER": f"/opt/{folder}/firecracker",
        "PYTHONPATH": f"{TESTS}:{TESTS.parent}",
    }
    script = TESTS / "microvm/on_firecracker.py"
    printed = machine.check(["python", "-B", script, f"/tmp/{folder}"], env=env)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("folder", ["jailed", "alone"])
def test_firecracker_runs_episodes_with_and_without_its_jailer(machine, folder):
    seen = episodes(machine, folder)
    assert seen["rewards"] == [0, 0, 1, 1]
    assert len(set(seen["random"])) == 3 and seen["clock"] == [True] * 3
    assert seen["left"] == []

    walls = seen["walls"]
    assert walls["program"] == "firecracker"
    # The jailer makes this device, whether or not it is wanted.
    assert ("/dev/net/tun" in walls["files"]) == (folder == "jailed")
    assert walls["uid"] >= 2**30 and walls["capabilities"] == 0 and walls["interfaces"] == ["lo"]
    assert not [path for path in walls["files"] if path.startswith(("/etc", "/proc", "/var"))]
