"""Runs a farm on a Ray cluster, with a worker on each node. Start with `start`."""

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "ray":
        raise
    raise ModuleNotFoundError(
        "rollfarm.ray needs Ray; run `pip install 'rollfarm[ray]'`", name="ray"
    ) from None

from rollfarm.ray._handle import Handle
from rollfarm.ray._start import start

__all__ = ["Handle", "start"]
