"""What tests import: waiting for a condition, reading records, merging settings, a free port."""

import socket
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RUNTIMES = ["docker", "docker-dedicated", "local", "gvisor", "microvm"]
NOBODY = 65534
_RESERVED = []
_MOST_RESERVED = 64


def eventually(condition, timeout=60):
    """Polls until `condition()` is truthy, and returns that value."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(pause)
        pause = min(pause * 2, 0.2)
    return value


def records(out, table):
    """The rows of a table that are in Parquet so far."""
    import pyarrow.parquet

    files = sorted(Path(out, table).glob("*/*.parquet"))
    return [row for file in files for row in pyarrow.parquet.ParquetFile(file).read().to_pylist()]


def merged(first, second):
    """Nested settings, with those of `second` laid over those of `first`."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: merged(first.get(key), value) for key, value in second.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def reserved_port():
    """A free port that the kernel gives to nobody else, until many more have been reserved.

    Connections to it are refused, and a program that sets SO_REUSEADDR can listen on it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _RESERVED.append(holder)
    if len(_RESERVED) > _MOST_RESERVED:
        _RESERVED.pop(0).close()
    return holder.getsockname()[1]
