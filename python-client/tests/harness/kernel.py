"""The guest kernel of the runtime `microvm`. It is fetched once, and kept between runs."""

import fcntl
import os
import shutil
import subprocess

import pytest

from harness import RUNTIMES
from harness.images import CACHE

KERNELS = "microvm/v1/kernels"
# Read now, since the tests run with no such variable.
NAMED = list(filter(None, [os.environ.get("ROLLFARM_TEST_KERNEL")]))
# So that the tests run with or without KVM, and soon learn which.
SETTINGS = {
    "ROLLFARM_MICROVM_ALLOW_EMULATION": "true",
    "ROLLFARM_MICROVM_KVM_TIMEOUT": "2s",
    "ROLLFARM_MICROVM_MAX_CACHE": "4GiB",
}


def give_kernel(binary, state_dir):
    """Debian's cloud kernel, or the package or vmlinuz that ROLLFARM_TEST_KERNEL names."""
    kept = CACHE / "kernel"
    kept.mkdir(parents=True, exist_ok=True)
    with open(kept / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if NAMED or not (kept / KERNELS / "current.json").exists():
            env = {**os.environ, "ROLLFARM_WORKER_STATE_DIR": kept}
            subprocess.run([binary, "kernel", *NAMED], env=env, check=True)
        shutil.copytree(kept / KERNELS, state_dir / KERNELS)


@pytest.fixture(scope="session", autouse=True)
def guest_kernel(binary, state_dir, request):
    chosen = request.config.option.runtime or RUNTIMES
    with pytest.MonkeyPatch.context() as patch:
        if "microvm" in chosen:
            give_kernel(binary, state_dir)
            for name, value in SETTINGS.items():
                patch.setenv(name, value)
        yield
