"""A Docker daemon of the test's own, which shares nothing with the machine's."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import eventually
from harness.host import alive, descendants

# Runs in new namespaces. With the machine's containerd, plugins and keys out of sight, the daemon
# makes its own.
START = """
for folder in /run /etc/docker /opt/containerd; do
    if [ -d $folder ]; then mount -t tmpfs none $folder || exit; fi
done
dockerd "$@" & wait $!
"""


class Dockerd:
    def __init__(self, runtimes, cap):
        # Short, because it holds sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="rollfarm-dockerd-", dir="/var/tmp"))
        self.host = f"unix://{self.folder}/socket"
        config = {
            "hosts": [self.host],
            "data-root": f"{self.folder}/data",
            "exec-root": f"{self.folder}/exec",
            "pidfile": f"{self.folder}/pid",
            "cgroup-parent": f"/{cap.name}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "storage-driver": "overlay2",
            "bridge": "none",
            **dict.fromkeys(["iptables", "ip-forward", "ip-masq", "userland-proxy"], False),
            "runtimes": runtimes,
        }
        config_file = self.folder / "daemon.json"
        config_file.write_text(json.dumps(config))
        apart = ["--net", "--pid", "--kill-child", "--mount-proc", "--propagation=slave"]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                ["unshare", *apart, "sh", "-c", START, "sh", f"--config-file={config_file}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def docker(self, *args):
        env = {**os.environ, "DOCKER_HOST": self.host}
        return subprocess.run(["docker", *args], env=env, capture_output=True, text=True)

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return self.docker("version").returncode == 0

        eventually(ready, timeout=120)
        return self

    def close(self):
        """Every container and shim ends with the pid namespace."""
        pids = descendants(self.process.pid)
        self.process.kill()
        self.process.wait()
        eventually(lambda: not alive(pids))
        shutil.rmtree(self.folder)
