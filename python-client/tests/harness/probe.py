"""Runs inside a sandbox or a container, and prints as JSON what it can do and see there."""

import ctypes
import errno
import json
import os
import platform
import re
import signal
import socket
import stat
import sys
from contextlib import suppress

LAST_CALL = 480
# These block, flush every disk or share the caller's stack: pause, vfork and sync.
UNSAFE_CALLS = {"x86_64": {34, 58, 162}, "aarch64": {81}}[platform.machine()]
CLONE = {"x86_64": 56, "aarch64": 220}[platform.machine()]
# Filters judge it by its argument, and -1 only asks for the present one.
PERSONALITY = {"x86_64": 135, "aarch64": 92}[platform.machine()]
KEYCTL = {"x86_64": 250, "aarch64": 219}[platform.machine()]
JOIN_KEYRING = 1
NO_RANDOM_ADDRESSES = 0x40000
NEW_USER_NAMESPACE = 0x10000000
GET_NO_NEW_PRIVILEGES = 39
# These come and go with the machine's mounts.
PER_MOUNT = re.compile(r"(?<=/bdi/)[^/]+")
libc = ctypes.CDLL(None, use_errno=True)


def reaches_the_kernel(number, *arguments):
    """In a child, since some calls end the caller."""
    if (child := os.fork()) == 0:
        failed = libc.syscall(number, *map(ctypes.c_long, arguments)) == -1
        os._exit(1 if failed and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS) else 0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) not in (1, -signal.SIGSYS)


def system_calls():
    """Each is made with arguments that no call accepts, so none of them does anything."""
    numbers = set(range(LAST_CALL)) - UNSAFE_CALLS - {PERSONALITY}
    calls = [str(number) for number in numbers if reaches_the_kernel(number, *[-1] * 6)]
    if reaches_the_kernel(PERSONALITY, NO_RANDOM_ADDRESSES):
        calls.append("personality without random addresses")
    return calls


def ways_out():
    calls = []
    if reaches_the_kernel(CLONE, NEW_USER_NAMESPACE | signal.SIGCHLD, 0, 0, 0, 0):
        calls.append("clone with a new user namespace")
    if reaches_the_kernel(KEYCTL, JOIN_KEYRING, 0):
        calls.append("a keyring")
    for name in "AF_PACKET", "AF_INET":
        with suppress(OSError), socket.socket(getattr(socket, name), socket.SOCK_RAW, 1):
            calls.append(f"a raw socket of {name}")
    return calls


def kernel_files():
    """Each is opened, but neither read nor written. A masked file is a device, and is left out."""
    found = []
    for root in "/proc", "/sys":
        for folder, folders, names in os.walk(root):
            if folder == "/proc":
                folders[:] = [name for name in folders if not name.isdigit()]
            for path in (os.path.join(folder, name) for name in names):
                for verb, mode in ("read", os.O_RDONLY), ("write", os.O_WRONLY):
                    with suppress(OSError):
                        if stat.S_ISREG(os.lstat(path).st_mode):
                            os.close(os.open(path, mode | os.O_NONBLOCK))
                            found.append(f"{verb} {PER_MOUNT.sub('*', path)}")
    return found


def devices():
    paths = (os.path.join(folder, name) for folder, _, names in os.walk("/dev") for name in names)
    modes = {path: os.lstat(path).st_mode for path in paths}
    return [path for path, mode in modes.items() if stat.S_ISCHR(mode) or stat.S_ISBLK(mode)]


def privileges():
    with open("/proc/self/status") as lines:
        status = dict(line.rstrip("\n").split(":\t", 1) for line in lines if ":\t" in line)
    return {
        "kernel": platform.version(),
        "user_namespace": os.readlink("/proc/self/ns/user"),
        "capabilities": int(status["CapBnd"], 16) | int(status["CapPrm"], 16),
        "no_new_privileges": libc.prctl(GET_NO_NEW_PRIVILEGES, *[ctypes.c_ulong(0)] * 4) == 1,
    }


if __name__ == "__main__":
    parts = system_calls, ways_out, kernel_files, devices, privileges
    print(json.dumps({part.__name__: part for part in parts}[sys.argv[1]]()))
