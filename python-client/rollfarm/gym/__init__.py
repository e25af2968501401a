"""Gymnasium environments that run in a sandbox, with every transition recorded."""

from collections.abc import Callable
from typing import Any

try:
    import gymnasium
except ImportError as error:
    raise ImportError("rollfarm.gym needs Gymnasium: pip install 'rollfarm[gym]'") from error
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

import rollfarm
from rollfarm._units import Duration
from rollfarm.gym._errors import EnvError
from rollfarm.gym._sandbox import Order
from rollfarm.gym._single import Env
from rollfarm.gym._vector import VecEnv

__all__ = ["Env", "EnvError", "VecEnv", "make", "make_vec"]

_Source = str | EnvSpec | Callable[..., gymnasium.Env[Any, Any]]


def make(
    env: _Source,
    /,
    *,
    farm: rollfarm.Farm | None = None,
    image: str | None = None,
    task: rollfarm.Task | None = None,
    run: str | None = None,
    runtime: str | None = None,
    untrusted: bool = False,
    metadata: object = None,
    timeout: Duration | None = None,
    **kwargs: Any,
) -> Env:
    """Makes an environment in a sandbox: from an id, a class, a function or "module:Class".

    `kwargs` go to the environment. `farm` defaults to `rollfarm.connect()`, and `image` to
    `host-python`. `task` gives the sandbox its files, limits and network. `timeout` is for each
    call to the environment.
    """
    options = {"run": run, "runtime": runtime, "untrusted": untrusted, "metadata": metadata}
    return Env(Order(env, kwargs, farm, image, task, timeout, options))


def make_vec(
    env: _Source,
    /,
    num_envs: int = 1,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    batch_size: int | None = None,
    processes: int | None = None,
    farm: rollfarm.Farm | None = None,
    image: str | None = None,
    task: rollfarm.Task | None = None,
    run: str | None = None,
    runtime: str | None = None,
    untrusted: bool = False,
    metadata: object = None,
    timeout: Duration | None = None,
    **kwargs: Any,
) -> VecEnv:
    """As `make`, for `num_envs` environments in one sandbox, split evenly over `processes`.

    `recv` returns `batch_size` of them at a time. `processes` defaults to 1, or to 8 with a
    `batch_size` below `num_envs`.
    """
    options = {"run": run, "runtime": runtime, "untrusted": untrusted, "metadata": metadata}
    order = Order(env, kwargs, farm, image, task, timeout, options)
    return VecEnv(order, num_envs, autoreset_mode, batch_size, processes)
