"""A real model server: llama.cpp from conda-forge, with SmolLM2-135M-Instruct."""

import fcntl
import subprocess
import sys
from contextlib import contextmanager, suppress

from harness import ROOT, eventually, free_port
from harness.images import CACHE
from harness.processes import end, environment
from harness.pypi import installed
from harness.rpc import fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGE = "llama.cpp=9222=cpu*"


def _install():
    folder = CACHE / "llama.cpp-9222"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "bin/llama-server").exists():
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge"]
            subprocess.run([*create, "--prefix", folder, PACKAGE], check=True)
        if not (folder / "model.gguf").exists():
            path = f"{installed('gguf==0.17.1')}:{installed('huggingface-hub==0.36.0')}"
            script = ROOT / "python-client/tests/harness/to_gguf.py"
            command = [sys.executable, script, MODEL, folder / "draft.gguf"]
            subprocess.run(command, env=environment({"PYTHONPATH": path}), check=True)
            (folder / "draft.gguf").rename(folder / "model.gguf")
    return folder


@contextmanager
def serve(log, *args):
    """Gives the URL of the API."""
    folder, port = _install(), free_port()
    command = [folder / "bin/llama-server", "--offline", "--model", folder / "model.gguf"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", *args]
    with open(log, "wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(OSError), fetch(f"http://127.0.0.1:{port}/health"):
            return True

    try:
        eventually(ready, timeout=300)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        end(process)
