"""What a sandbox can do and see, held against a real container with no capability."""

import functools
import io
import json
import os
import platform
import secrets
import socket
import tarfile
from pathlib import Path

import pytest

from harness import probe
from harness.host import docker
from rollfarm import Task, Verifier

PROBE = Path(probe.__file__).read_text()
PYTHON = "/usr/bin/python3"
# No filter denies it. It fails at once without CAP_SETGID, which a sandbox has over its own ids.
SETGROUPS = {"x86_64": "116", "aarch64": "159"}[platform.machine()]
NET_ADMIN, NET_RAW, SYS_CHROOT, SYS_PTRACE, SYS_ADMIN, MKNOD = 12, 13, 18, 19, 21, 27


@pytest.fixture(scope="module")
def in_container():
    """Runs a part of the probe in a `--cap-drop ALL` container, on this machine's Python."""
    archive, binds = io.BytesIO(), []
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64"]):
            tar.add(folder, recursive=False)
            binds += [] if os.path.islink(folder) else [f"--volume={folder}:{folder}:ro"]
    label = f"--change=LABEL rollfarm.test={secrets.token_hex(8)}"
    image = docker("import", label, "-", input=archive.getvalue()).strip()
    run = ["run", "--rm", "--pull=never", "--cap-drop=ALL", "--network=none", *binds, image]
    yield functools.cache(lambda part: json.loads(docker(*run, PYTHON, "-c", PROBE, part)))
    docker("rmi", image)


def python(episode, code, *arguments):
    result = episode.exec([PYTHON, "-c", code, *map(str, arguments)], timeout=120)
    assert result.exit_code == 0, result.text
    return json.loads(result.stdout)


def test_a_sandbox_has_no_system_call_that_the_container_lacks(episode, in_container):
    allowed = set(python(episode, PROBE, "system_calls"))
    assert len(allowed) > 200
    assert allowed - set(in_container("system_calls")) <= {SETGROUPS}


def test_a_sandbox_makes_no_user_namespace_keyring_or_raw_socket(farm, episode):
    assert python(episode, PROBE, "ways_out") == []
    task = Task("warm", verifier=Verifier(python="print(ways_out())", timeout=90))
    (warm,) = farm.grade([(task, PROBE)])
    assert warm.output == "[]\n"


def test_a_sandbox_opens_nothing_in_proc_or_sys_that_the_container_cannot(episode, in_container):
    opened = set(python(episode, PROBE, "kernel_files"))
    assert "read /proc/meminfo" in opened
    assert opened - set(in_container("kernel_files")) == set()


def test_strict_mode_closes_what_docker_dedicated_leaves_open(serve, in_container):
    server = serve({"worker": {"runtimes": ["docker-dedicated"]}, "docker": {"strict": True}})
    with server.connect().episode(Task("strict")) as episode:
        opened = set(python(episode, PROBE, "kernel_files"))
        assert python(episode, PROBE, "privileges")["capabilities"] == 0
    assert "read /proc/meminfo" in opened
    assert opened - set(in_container("kernel_files")) == set()


def test_a_sandbox_has_no_device_that_the_container_lacks(episode, in_container):
    devices = set(python(episode, PROBE, "devices"))
    assert "/dev/null" in devices
    assert devices - set(in_container("devices")) == set()


def test_a_sandbox_holds_no_capability_on_the_host(episode):
    held = python(episode, PROBE, "privileges")
    host = probe.privileges()
    on_the_host = all(held[part] == host[part] for part in ("kernel", "user_namespace"))
    assert not (on_the_host and held["capabilities"])


def test_a_sandbox_can_never_gain_a_capability_that_leads_out(episode):
    held = python(episode, PROBE, "privileges")
    assert held["no_new_privileges"]
    dangerous = NET_ADMIN, NET_RAW, SYS_CHROOT, SYS_PTRACE, SYS_ADMIN, MKNOD
    assert [bit for bit in dangerous if held["capabilities"] >> bit & 1] == []


CONNECTS = """
import json, socket, sys
port, name = sys.argv[1:]
print(json.dumps({
    "routes": open("/proc/net/route").read().splitlines()[1:],
    "port": socket.socket().connect_ex(("127.0.0.1", int(port))) == 0,
    "abstract": socket.socket(socket.AF_UNIX).connect_ex("\\0" + name) == 0,
}))
"""


def test_a_sandbox_has_no_route_and_reaches_no_socket_of_the_host(episode):
    name = secrets.token_hex(8)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server("\0" + name, family=socket.AF_UNIX),
    ):
        reached = python(episode, CONNECTS, tcp.getsockname()[1], name)
    assert reached == {"routes": [], "port": False, "abstract": False}


def test_a_sandbox_sees_no_host_file_outside_its_image(episode, state_dir, tmp_path):
    name = secrets.token_hex(8)
    secret_files = [tmp_path / name, state_dir / name]
    for path in secret_files:
        path.write_text("secret")
    episode.write(f"/tmp/own/{name}", b"")

    search = f"find / \\( -path /proc -o -path /sys -o -path /usr \\) -prune -o -name {name} -print"
    assert episode.shell(search).stdout.decode().split() == [f"/tmp/own/{name}"]
    ways_round = "/proc/[0-9]*/root /proc/[0-9]*/cwd /proc/[0-9]*/fd/* /../../.."
    for path in secret_files:
        tried = episode.shell(f"for root in {ways_round}; do cat $root{path}; done")
        assert b"secret" not in tried.stdout
    assert episode.shell("find /home /run /var/run/ -type s -o -type f").stdout == b""


LEAVES_TRACES = """
import ctypes, os, socket, sys, time
name, libc = sys.argv[1], ctypes.CDLL(None)
for folder in "/", "/tmp", "/var/tmp", "/etc", "/root", "/dev/shm":
    os.makedirs(folder, exist_ok=True)
    open(os.path.join(folder, name), "w").close()
assert libc.shmget(1234, 4096, 0o1666) >= 0
assert libc.mq_open(b"/" + name.encode(), os.O_CREAT | os.O_RDWR, 0o666, None) >= 0
held = socket.create_server(("127.0.0.1", 4567)), socket.create_server("\\0" + name, family=1)
print("null", flush=True)
if os.fork() == 0:
    os.closerange(0, 3)
    time.sleep(1000)
"""

FINDS_TRACES = """
import ctypes, glob, json, os, socket, sys
name, libc = sys.argv[1], ctypes.CDLL(None)
others = [p for p in glob.glob("/proc/[0-9]*/cmdline") if p != f"/proc/{os.getpid()}/cmdline"]
folders = "/", "/tmp", "/var/tmp", "/etc", "/root", "/dev/shm"
print(json.dumps({
    **{folder: os.path.exists(os.path.join(folder, name)) for folder in folders},
    "process": any(name in open(path).read() for path in others),
    "shared memory": libc.shmget(1234, 0, 0) >= 0,
    "message queue": libc.mq_open(b"/" + name.encode(), os.O_RDONLY) >= 0,
    "port": socket.socket().connect_ex(("127.0.0.1", 4567)) == 0,
    "abstract socket": socket.socket(socket.AF_UNIX).connect_ex("\\0" + name) == 0,
}))
"""


def test_nothing_of_one_episode_is_seen_by_a_concurrent_or_a_later_one(farm, runtime):
    name = secrets.token_hex(8)

    def traces(episode):
        variable = episode.shell("echo $TRACE").stdout.strip() == name.encode()
        return {**python(episode, FINDS_TRACES, name), "variable": variable}

    with farm.episode(Task("first")) as first, farm.episode(Task("concurrent")) as concurrent:
        python(first, LEAVES_TRACES, name)
        first.shell(f"export TRACE={name}")
        assert set(traces(first).values()) == {True}
        assert set(traces(concurrent).values()) == {False}
    with farm.episode(Task("later")) as later:
        assert set(traces(later).values()) == {False}


def test_a_mark_on_a_device_does_not_reach_another_episode(farm, runtime):
    show = ["stat", "--format=%Y", "/dev/full"]
    with farm.episode(Task("first")) as first, farm.episode(Task("second")) as second:
        first.exec(["touch", "--date=@1234567", "/dev/full"])
        assert int(second.exec(show).stdout) != 1234567
