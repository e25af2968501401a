"""Two network namespaces, joined by a link that a test can cut, and with no way out."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

NEW_NETWORK = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


class TwoNetworks:
    """Nothing names them, so they go with the last process inside."""

    NEAR_ADDRESS, FAR_ADDRESS = "192.0.2.1", "192.0.2.2"

    def __init__(self):
        assert os.geteuid() == 0, "network namespaces need root; use scripts/test"
        self.near, self.far = new_network(), new_network()
        with inside(self.near):
            peer = f"/proc/{os.getpid()}/fd/{self.far}"
            ip("link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", peer)
        for network, address in (self.near, self.NEAR_ADDRESS), (self.far, self.FAR_ADDRESS):
            with inside(network):
                ip("address", "add", f"{address}/24", "dev", "cable")
                ip("link", "set", "cable", "up")
                ip("link", "set", "lo", "up")

    def cut(self):
        """Packets vanish, and neither end's connections are told."""
        with inside(self.far):
            ip("link", "set", "cable", "down")

    def mend(self):
        with inside(self.far):
            ip("link", "set", "cable", "up")

    def close(self):
        os.close(self.near)
        os.close(self.far)


def ip(*args):
    subprocess.run(["ip", *args], check=True)


def checked(result):
    assert result == 0, os.strerror(ctypes.get_errno())


def current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def returning():
    home = current()
    try:
        yield
    finally:
        checked(libc.setns(home, NEW_NETWORK))
        os.close(home)


def new_network():
    with returning():
        checked(libc.unshare(NEW_NETWORK))
        return current()


@contextmanager
def inside(network):
    """Moves this thread there, and so the sockets and the processes that it makes."""
    with returning():
        checked(libc.setns(network, NEW_NETWORK))
        yield
