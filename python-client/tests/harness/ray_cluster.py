"""A real Ray cluster whose nodes have addresses, host names and process tables of their own.

It is for a process that `sealed` has started. That process is on the head node.
"""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from harness import ROOT, eventually, free_port
from harness.host import descendants
from harness.images import CACHE

HEAD = "10.77.0.1"
MOST_NODES = 16
NAMESPACES = "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"
# The first process of a namespace has to reap its orphans, and `sh` does while it waits.
INIT = "sh", "-c", '"$@"; exit', "init"
# Ray learns its own address by connecting a socket to a public one, unless clusters are off. They
# are on only for the command that joins a node, and that one is told its address.
# A raylet aborts if its agents take 15 s to say that they have no ports, so that is said for them.
START = """
import sys
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = "--head" not in sys.argv
address = sys.argv.pop(1)
services.node_ip_address_from_perspective = lambda _=None: address
start_raylet = Node.start_raylet
def start_raylet_without_waiting(node, *args, **options):
    for name in "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port":
        with open(f"{node._session_dir}/{name}_{node._node_id}", "w") as file:
            file.write("-1")
    return start_raylet(node, *args, **options)
Node.start_raylet = start_raylet_without_waiting
main()
"""


def sealed(command):
    """The command, changed to run with no route out. All that it starts ends with it."""
    return ["setpriv", "--pdeathsig", "KILL", *NAMESPACES, *INIT, *command]


def environment(packages, home):
    """For the sealed process. It keeps Ray from reporting usage and asking for cloud metadata."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": home,
        "PYTHONPATH": os.pathsep.join(map(str, [packages, ROOT / "python-client"])),
        "PYTHONDONTWRITEBYTECODE": None,
        "PYTHONPYCACHEPREFIX": CACHE / "pycache",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray gives up on a busy machine.
        "RAY_agent_register_timeout_ms": "300000",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        **{name: None for name in os.environ if name.lower().endswith("_proxy")},
    }


def sh(script, *args):
    subprocess.run(["sh", "-ec", script, "sh", *map(str, args)], check=True)


def unroutable(pid):
    """How often the process's network namespace was asked for an address that it cannot reach."""
    names, counts = Path(f"/proc/{pid}/net/snmp").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"])


class Node:
    def __init__(self, cluster, number):
        self.name, self.address = f"node{number}", f"10.77.0.{number}"
        self.folder = cluster.folder / self.name
        (self.folder / "tmp").mkdir(parents=True)
        self.env = {**cluster.env, "ROLLFARM_WORKER_STATE_DIR": str(self.folder / "state")}
        command = [
            *(
                sys.executable,
                "-c",
                START,
                self.address,
                "start",
                "--block",
                "--disable-usage-stats",
            ),
            *(f"--node-ip-address={self.address}", "--num-cpus=1"),
            f"--object-store-memory={100 << 20}",
            "--runtime-env-agent-port=7003",
        ]
        if self.address == HEAD:
            command += ["--head", f"--port={cluster.port}", "--include-dashboard=false"]
            command += [f"--temp-dir={cluster.temp}"]
        else:
            set_up = f"""
                hostname {self.name}
                mount --bind "$1" "$2"
                shift 2
                ip link add eth0 type veth peer name {self.name} netns /proc/self/fd/0
                nsenter --net=/proc/self/fd/0 ip link set {self.name} master switch up
                ip address add {self.address}/24 dev eth0
                ip link set eth0 up
                ip link set lo up
                "$@" </dev/null
                exit
            """
            command = [
                *(*NAMESPACES, "sh", "-ec", set_up, "init", self.folder / "tmp", cluster.temp),
                *(*command, f"--address={cluster.address}"),
            ]
        with open(self.folder / "log", "wb") as log, open("/proc/self/ns/net") as network:
            self.process = subprocess.Popen(
                command, env=self.env, stdin=network, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_started(self):
        def started():
            log = (self.folder / "log").read_text()
            assert self.process.poll() is None, log
            return "Ray runtime started" in log

        eventually(started, timeout=300)
        return self

    def processes(self, word):
        """Those that have an argument which starts with `word`."""

        def has_word(pid):
            with suppress(OSError):
                arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                return any(argument.startswith(word) for argument in arguments)

        def is_here(pid):
            with suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/net") == network

        network = os.readlink(f"/proc/{self.process.pid}/ns/net")
        return [pid for pid in descendants(1) if has_word(pid) and is_here(pid)]

    def kill(self):
        """As a power cut: the node falls silent, and then all of its processes die at once."""
        if self.address != HEAD:
            sh('ip link delete "$1"', self.name)
        pids = descendants(self.process.pid)
        for pid in [*pids, self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Cluster:
    """`folder` must have a short path, since Ray keeps sockets in it."""

    def __init__(self, folder, packages):
        interfaces = [line.split(":")[0].strip() for line in open("/proc/net/dev") if ":" in line]  # noqa: SIM115
        assert interfaces == ["lo"], "this process has a network; test_ray.py seals it"
        self.folder, self.temp = folder, folder / "ray"
        self.temp.mkdir()
        hosts = "".join(f"10.77.0.{n} node{n}\n" for n in range(1, MOST_NODES))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        sh(
            f"""
            hostname node1
            mount --bind "$1/hosts" /etc/hosts
            mount --bind "$1/resolv.conf" /etc/resolv.conf
            ip link set lo up
            ip link add switch address 02:00:00:00:00:01 type bridge
            ip address add {HEAD}/24 dev switch
            ip link set switch up
            """,
            folder,
        )
        self.port = free_port()
        self.address = f"{HEAD}:{self.port}"
        path = os.pathsep.join([str(packages), os.environ["PYTHONPATH"]])
        self.env = {**os.environ, "PYTHONPATH": path, "ROLLFARM_WORKER_RUNTIMES": "local"}
        self._all = []

    @property
    def nodes(self):
        return [node for node in self._all if node.process.poll() is None]

    def add_nodes(self, count):
        added = [Node(self, len(self._all) + 1 + number) for number in range(count)]
        self._all += added
        return [node.wait_until_started() for node in added]

    def close(self):
        for node in reversed(self.nodes):
            node.kill()
        # A killed machine would have taken its cgroups with it.
        for node in self._all:
            doctor = [node.env["ROLLFARM_BINARY"], "doctor"]
            subprocess.run(doctor, env=node.env, capture_output=True, check=True)
