"""The fixtures of the end-to-end tests, which run the real program on real runtimes."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path

import pytest

import rollfarm
from harness import ROOT
from harness.cap import Cap
from harness.processes import Cli, Server

pytest_plugins = [
    "harness.images",
    "harness.kernel",
    "harness.order",
    "harness.scripts",
    "harness.selection",
    "harness.wasi",
]


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("ROLLFARM_BINARY") or ROOT / "target/debug/rollfarm").absolute()
    assert path.exists(), f"{path} is missing; run `cargo build` or scripts/test"
    return path


@pytest.fixture(scope="session", autouse=True)
def state_dir(binary):
    """The run's own state. Every process that a test starts finds it in its environment."""
    # Not /tmp, which may be a small tmpfs.
    state = Path(tempfile.mkdtemp(prefix="rollfarm-test-", dir="/var/tmp"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ROLLFARM_")]:
            patch.delenv(name)
        patch.setenv("ROLLFARM_BINARY", str(binary))
        patch.setenv("ROLLFARM_WORKER_STATE_DIR", str(state))
        patch.setenv("ROLLFARM_IMAGES_PULL", "false")
        patch.setenv("PYTHONPATH", str(ROOT / "python-client"))
        yield state
    if shutil.which("docker"):
        remove_from_docker("container", f"rollfarm.state-dir={state}")
        remove_from_docker("image", f"rollfarm.store={state}/images")
    subprocess.run(["chmod", "-R", "u+rwX", state], capture_output=True)
    subprocess.run(["rm", "-rf", "--one-file-system", state], check=True)


def remove_from_docker(kind, label):
    listing = ["docker", kind, "ls", "--all", "--quiet", "--filter", f"label={label}"]
    if found := subprocess.run(listing, capture_output=True, text=True).stdout.split():
        subprocess.run(["docker", kind, "rm", "--force", *found], capture_output=True)


@pytest.fixture
def runtime(request, monkeypatch):
    """Each runtime in turn."""
    if request.param == "wasm":
        monkeypatch.setenv("ROLLFARM_FARM_IMAGE", request.getfixturevalue("wasm_python"))
    return request.param


@pytest.fixture(scope="session")
def cap(state_dir):
    made = Cap()
    yield made
    made.remove()


@pytest.fixture(scope="session")
def server(binary, state_dir, tmp_path_factory):
    """One `rollfarm serve` for the whole run."""
    with closing(Server(binary, tmp_path_factory.mktemp("server"))) as shared:
        yield shared.wait_until_ready()


@pytest.fixture(scope="session")
def capped_server(binary, cap, tmp_path_factory):
    with closing(Server(binary, tmp_path_factory.mktemp("capped"), cap=cap)) as shared:
        yield shared.wait_until_ready()


def client(server, request):
    runtime = request.getfixturevalue("runtime") if "runtime" in request.fixturenames else None
    if runtime == "wasm":
        server = request.getfixturevalue("wasm_server")
    with rollfarm.connect(server.url, token=server.token, runtime=runtime) as farm:
        yield farm


@pytest.fixture
def farm(server, request):
    """A client of the shared server. If the test takes `runtime`, that is its default."""
    yield from client(server, request)


@pytest.fixture
def capped_farm(capped_server, request):
    """`farm` under an outer cap, for fork bombs and memory hogs."""
    yield from client(capped_server, request)


@pytest.fixture
def episode(farm, runtime):
    with farm.episode(rollfarm.Task("test"), runtime=runtime) as opened:
        yield opened


@pytest.fixture
def serve(binary, tmp_path, request):
    """Starts a `rollfarm serve` of the test's own: see `harness.processes.Server`."""
    numbers = itertools.count()

    def start(config=None, *, capped=False, **options):
        cap = request.getfixturevalue("cap") if capped else None
        started = Server(binary, tmp_path / f"server-{next(numbers)}", config, cap=cap, **options)
        return servers.enter_context(closing(started)).wait_until_ready()

    with ExitStack() as servers:
        yield start


@pytest.fixture
def cli(binary, tmp_path):
    """`cli(*args)` runs `rollfarm` to its end in `tmp_path`; `cli.start(*args)` does not wait."""
    with closing(Cli(binary, tmp_path)) as runner:
        yield runner


@pytest.fixture(scope="session")
def humaneval():
    package = metadata.distribution("human-eval")
    return Path(package.locate_file("human_eval/data/HumanEval.jsonl.gz"))
