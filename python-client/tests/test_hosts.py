"""The runtimes on a host like our users': an emulated one with cgroup v2, systemd and AppArmor."""

import json
import os
import re
from contextlib import closing
from typing import NamedTuple

import pytest

from harness.machine import Machine

HOURS = 3600
PROFILE = "configs/rollfarm-slot.apparmor"
# Starts a sandbox, and looks at its process from the host.
LOOK = """
rollfarm exec --runtime "$1" -- sleep 4321 >~/look.log 2>&1 &
until pid=$(pgrep -xf 'sleep 4321'); do kill -0 $! || { cat ~/look.log; exit 1; }; sleep 1; done
cgroup=$(cut -d: -f3 /proc/$pid/cgroup)
cat /proc/$pid/attr/current
echo "$cgroup"
cat "/sys/fs/cgroup${cgroup%/*}/pids.max"
kill $!
wait
! test -e "/sys/fs/cgroup$cgroup"
"""

# One process takes them all, so the machine boots once.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(6 * HOURS), pytest.mark.xdist_group("hosts")]


@pytest.fixture(scope="module")
def machine(binary):
    with closing(Machine(binary)) as booted:
        yield booted


class Sandbox(NamedTuple):
    profile: str
    cgroup: str
    slot_pids: str


def look_at_a_sandbox(machine, runtime, user=None):
    return Sandbox(*machine.check(["bash", "-c", LOOK, "look", runtime], user=user).splitlines())


def isolation(machine, runtime, *, inside=(), user=None):
    """What `doctor` says of a runtime, once it has passed all of its checks."""
    printed = machine.check(
        [*inside, "rollfarm", "doctor", "--runtime", runtime, "--json"], user=user
    )
    (found,) = json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]["runtimes"]
    return found["isolation"]


def test_the_machine_has_linux_6_1_cgroup_v2_apparmor_and_no_network_device(machine):
    assert machine.check("uname -r").startswith("6.1.")
    assert machine.check("stat -fc %T /sys/fs/cgroup") == "cgroup2fs\n"
    assert machine.check("aa-enabled") == "Yes\n"
    assert machine.check("docker info --format {{.CgroupDriver}}") == "systemd\n"
    assert set(machine.check("ls /sys/class/net").split()) <= {"lo", "docker0"}


# Not last: a process is handed its next group two tests ahead, which would then wait for this one.
def test_the_conformance_suite_passes_on_docker_and_local(machine, debian_tar):
    """`MACHINE_PYTEST_OPTIONS` picks a part of it, such as `-k test_limits`."""
    env = {"PYTEST_ADDOPTS": os.environ.get("MACHINE_PYTEST_OPTIONS", "")}
    machine.put(debian_tar, f"/root/.cache/rollfarm-tests/{debian_tar.name}")
    pytest_there = "python", "-m", "pytest", "-p", "no:cacheprovider", "-v", "--timeout=1800"
    suite = "python-client/tests/conformance", "--runtime=docker", "--runtime=local"
    done = machine.run([*pytest_there, *suite, "--emulated"], env=env, timeout=5 * HOURS)
    assert done.returncode == 0, done.stdout.splitlines()[-1]


def test_root_loads_the_profile_and_it_confines_sandboxes(machine):
    machine.run(["apparmor_parser", "--remove", PROFILE])
    assert look_at_a_sandbox(machine, "docker").profile == "rollfarm-slot (enforce)"


def test_a_user_gets_the_profile_if_it_is_loaded_and_is_told_if_not(machine):
    machine.check(["apparmor_parser", "--replace", PROFILE])
    assert look_at_a_sandbox(machine, "docker", "tester").profile == "rollfarm-slot (enforce)"
    machine.check(["apparmor_parser", "--remove", PROFILE])
    notes = isolation(machine, "docker", user="tester")["notes"]
    assert any("AppArmor does not confine slots" in note for note in notes)


@pytest.mark.parametrize("runtime, user", [("docker", None), ("local", "tester")])
def test_the_sandboxes_of_a_slot_do_not_share_systemds_default_task_limit(machine, runtime, user):
    sandbox = look_at_a_sandbox(machine, runtime, user)
    assert re.search(r"\.scope/sandbox-\d+$", sandbox.cgroup)
    assert sandbox.slot_pids in ("max", str(2**22))


def test_docker_dedicated_holds_its_limits_under_dockers_own_profile(machine):
    found = isolation(machine, "docker-dedicated")
    assert found["cgroup_version"] == 2 and "AppArmor profile docker-default" in found["notes"]


def test_local_gets_cgroups_from_a_users_systemd_session(machine):
    found = isolation(machine, "local", user="tester")
    assert (found["cgroup_version"], found["many_users"]) == (2, False)
    assert any("scope" in note for note in found["notes"])


@pytest.mark.parametrize(("delegate", "cgroup_version"), [("yes", 2), ("no", None)])
def test_local_works_in_a_service_that_is_not_root(machine, delegate, cgroup_version):
    service = ["systemd-run", "--quiet", "--wait", "--pipe", "--uid=tester"]
    found = isolation(machine, "local", inside=[*service, f"--property=Delegate={delegate}"])
    assert found["cgroup_version"] == cgroup_version
