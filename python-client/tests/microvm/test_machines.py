"""What is particular to `microvm`: its templates, its monitors, and who is blamed for a death."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from harness import NOBODY, eventually, records
from harness.host import alive, monitors, walls
from harness.kernel import KERNELS, SETTINGS
from harness.processes import Server
from rollfarm import Limits, Task, Verifier

pytestmark = pytest.mark.parametrize("runtime", ["microvm"], indirect=True)

TASK = Task("test", verifier=Verifier(command="true"))
# No kernel boots this soon, so these tests are the same on a host that has KVM.
NO_KVM = {"ROLLFARM_MICROVM_KVM_TIMEOUT": "1ms"}


@pytest.fixture(autouse=True)
def chosen(runtime, request):
    if runtime not in (request.config.option.runtime or [runtime]):
        pytest.skip("--runtime leaves it out")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def server(binary, data, tmp_path_factory):
    """It makes no machine ahead, so each monitor is an episode's."""
    config = {
        "worker": {"runtimes": ["local", "microvm"]},
        "pool": {"max_ready": 0},
        "mounts": {"data": data},
    }
    with closing(Server(binary, tmp_path_factory.mktemp("vms"), config, env=NO_KVM)) as own:
        yield own.wait_until_ready()


@pytest.fixture
def machine(farm, server):
    """An episode, and the process id of its monitor."""
    eventually(lambda: not monitors(server.pid))
    with farm.episode(TASK) as episode:
        (monitor,) = monitors(server.pid)
        yield episode, monitor


def verdict(episode):
    outcome = episode.verify()
    return outcome.status, outcome.reward, outcome.end_reason


def test_untrusted_episodes_get_a_machine_and_emulation_is_recorded(server, runtime):
    farm = server.connect()
    with farm.episode(TASK, untrusted=True, run="untrusted") as episode:
        assert episode.exec(["uname", "-r"]).text.strip() != os.uname().release
    farm.flush()
    (row,) = (row for row in records(server.out, "episodes") if row["run"] == "untrusted")
    assert (row["runtime"], row["emulated"]) == (runtime, True)


def test_clones_have_their_own_random_bytes_and_the_present_time(farm):
    script = "od -An -N8 -tx8 /dev/urandom; cat /proc/sys/kernel/random/boot_id; date +%s.%N"
    seen = []
    for _ in range(3):
        with farm.episode(TASK) as episode:
            before = time.time()
            *randoms, clock = episode.exec(["sh", "-c", script]).text.split()
            assert before - 0.5 < float(clock) < time.time() + 0.5
            seen += randoms
    assert len(set(seen)) == 6


def test_a_monitor_is_confined(machine, farm, server):
    _, monitor = machine
    with farm.episode(TASK):
        first, second = map(walls, monitors(server.pid))
    assert first["uid"] != second["uid"] and min(first["uid"], second["uid"]) >= 2**30
    assert (first["capabilities"], first["groups"], first["seccomp"]) == (0, [], True)
    assert first["interfaces"] == ["lo"]
    own = "/firmware/", "/sockets/", "/memory", "/state", "/image", "/added", "/scratch"
    others = [path for path in first["files"] if not path.startswith(own) and ".so" not in path]
    assert others == [os.path.realpath(shutil.which("qemu-system-x86_64"))]

    mounts = map(str.split, Path(f"/proc/{monitor}/mounts").read_text().splitlines())
    assert [mount[1] for mount in mounts if "rw" in mount[3].split(",")] == ["/scratch"]
    arguments = Path(f"/proc/{monitor}/cmdline").read_text().split("\0")
    assert "-nodefaults" in arguments and not [a for a in arguments if "-net" in a or a == "-nic"]
    lines = Path(f"/proc/{monitor}/cgroup").read_text().splitlines()
    groups = {line.split(":", 2)[1]: line.split(":", 2)[2] for line in lines}
    limit = (
        f"/sys/fs/cgroup/memory{groups['memory']}/memory.limit_in_bytes"
        if "memory" in groups
        else f"/sys/fs/cgroup{groups['']}/memory.max"
    )
    assert 2**30 < int(Path(limit).read_text()) < 2**31


def test_a_machine_whose_kernel_crashes_is_scored(machine):
    """Only a flaw in the kernel would let a policy do it, so the test wrecks the memory itself."""
    episode, monitor = machine
    maps = Path(f"/proc/{monitor}/maps").read_text().splitlines()
    (start, end) = next(line for line in maps if line.endswith("/memory")).split()[0].split("-")
    os.kill(monitor, signal.SIGSTOP)
    with open(f"/proc/{monitor}/mem", "r+b", buffering=0) as memory:
        for address in range(int(start, 16), int(end, 16), 2**20):
            memory.seek(address)
            if memory.read(2**20).count(0) < 2**20:
                memory.seek(address)
                memory.write(bytes(2**20))
    os.kill(monitor, signal.SIGCONT)
    eventually(lambda: not alive([monitor]))
    assert verdict(episode) == ("scored", 0, "sandbox_died")


@pytest.mark.slow
def test_a_machine_that_stops_answering_is_scored(machine):
    episode, monitor = machine
    os.kill(monitor, signal.SIGSTOP)
    assert episode.exec(["true"], timeout=1).exit_code != 0
    assert verdict(episode) == ("scored", 0, "sandbox_died")
    eventually(lambda: not alive([monitor]))


@pytest.mark.slow
def test_time_that_the_host_withholds_is_not_the_answers(farm, server):
    busy = "import time\nend = time.monotonic() + 12\nwhile time.monotonic() < end: pass"
    task = Task(
        "starved", files={"solution.py": busy}, verifier=Verifier(python="pass", timeout=2.5)
    )
    eventually(lambda: not monitors(server.pid))
    with farm.episode(task) as episode, ThreadPoolExecutor(1) as threads:
        (monitor,) = monitors(server.pid)
        verifying = threads.submit(episode.verify)
        with suppress(ProcessLookupError):
            while not verifying.done():
                for sign, seconds in (signal.SIGSTOP, 0.6), (signal.SIGCONT, 0.2):
                    os.kill(monitor, sign)
                    time.sleep(seconds)
    assert (verifying.result().reward, verifying.result().end_reason) == (1, "completed")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_monitor_that_is_ended_from_outside_is_the_farms_error(machine, ending):
    episode, monitor = machine
    os.kill(monitor, ending)
    eventually(lambda: not alive([monitor]))
    assert verdict(episode) == ("farm_error", None, "slot_lost")


def test_each_clone_finds_a_mounted_folder_as_it_is_now(farm, data):
    task = Task("mounted", mounts={"/data": "data"})
    names = []
    for count in 1, 2, 300:
        names += [f"{count}-{number:030}" for number in range(count)]
        for name in names:
            (data / name).write_text(name)
        (data / "count").write_text(str(count))
        with farm.episode(task) as episode:
            assert episode.read("/data/count") == str(count).encode()
            listed = episode.exec(["ls", "/data"]).text.split()
            assert sorted(listed) == sorted([*names, "count"])


def test_a_damaged_template_costs_no_episode(farm, state_dir):
    task = Task("damaged", limits=Limits(pids=123))
    templates = "microvm/*/cache/entries/ready-*"
    before = set(state_dir.glob(templates))
    for _ in range(2):
        farm.episode(task).close()
    (template,) = set(state_dir.glob(templates)) - before
    (template / "state").write_bytes(b"damaged")
    with farm.episode(task) as episode:
        assert episode.exec(["true"]).exit_code == 0


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({**NO_KVM, "ROLLFARM_MICROVM_ALLOW_EMULATION": "false"}, "microvm.allow_emulation"),
        ({"ROLLFARM_MICROVM_QEMU": "absent", "ROLLFARM_MICROVM_FIRECRACKER": "absent"}, "install"),
        ({"ROLLFARM_WORKER_STATE_DIR": "empty"}, "run `rollfarm kernel`"),
    ],
    ids=["no KVM", "no monitor", "no kernel"],
)
def test_what_is_missing_is_named_and_nothing_weaker_runs(cli, runtime, env, advice):
    done = cli("exec", "--untrusted", "--", "echo", "ran", env=env)
    assert done.returncode != 0 and done.stdout == ""
    assert advice in done.stderr


def test_a_user_who_is_not_root_gets_machines_with_the_images_owners(
    binary, state_dir, busybox_tar, runtime
):
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        shutil.copytree(state_dir / KERNELS, home / KERNELS)
        program, image = shutil.copy(binary, home), shutil.copy(busybox_tar, home)
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)
        env = {**SETTINGS, "PATH": "/usr/bin:/bin", "ROLLFARM_WORKER_STATE_DIR": home}
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env, "cwd": home}
        subprocess.run([program, "image", "import", "busybox", image], check=True, **user)

        command = [program, "exec", "--untrusted", "--image", "busybox", "--"]
        command += ["sh", "-c", "stat -c %u:%a /home/tester /root; read line"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes, **user))
        assert [process.stdout.readline() for _ in range(2)] == ["1000:755\n", "0:700\n"]
        (confined,) = map(walls, monitors(process.pid))
        assert (confined["capabilities"], confined["interfaces"]) == (0, ["lo"])
        process.communicate("\n")
        assert process.returncode == 0 and list((home / "workers").iterdir()) == []


def test_a_kernel_can_be_given_as_a_file_with_its_modules(cli, state_dir, tmp_path, runtime):
    current = json.loads((state_dir / KERNELS / "current.json").read_text())
    kept, modules = state_dir / KERNELS / current["digest"], tmp_path / "modules"
    shutil.copytree(kept, modules, ignore=shutil.ignore_patterns("elf", "image"))
    env = {"ROLLFARM_WORKER_STATE_DIR": tmp_path / "state"}

    def refusal(*args):
        done = cli("kernel", *args, env=env)
        assert done.returncode == 1 and list((tmp_path / "state" / KERNELS).iterdir()) == []
        return done.stderr

    assert "absent is not a file" in refusal("absent")
    assert "neither a vmlinuz nor a vmlinux" in refusal(__file__)
    (modules / "modules.builtin").write_text("kernel/drivers/block/virtio_blk.ko\n")
    assert "CONFIG_VIRTIO_BLK=m" in refusal(kept / "elf", "--modules", modules)
    (modules / "modules.builtin").write_text("")
    assert "ext4 is neither there nor built in" in refusal(kept / "elf", "--modules", modules)

    (modules / "modules.builtin").write_text("kernel/fs/ext4/ext4.ko\n")
    subprocess.run(["xz", "-0", modules / "fuse.ko"], check=True)
    subprocess.run(["gzip", modules / "overlay.ko"], check=True)
    done = cli("kernel", kept / "image", "--modules", modules, env=env)
    assert current["release"] in done.stdout, done.stderr
    assert json.loads((tmp_path / "state" / KERNELS / "current.json").read_text()) == current
