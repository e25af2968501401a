"""Packs what makes an environment. Pickles go into a sandbox, and none comes out."""

import dataclasses
import os
import site
import sys
import sysconfig
import threading
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rollfarm._errors import InvalidInput

_INSTALLED = tuple(
    folder + os.sep for folder in [sysconfig.get_path("stdlib"), *site.getsitepackages()]
)
# cloudpickle's list of modules to send whole is global.
_lock = threading.Lock()


def name(source: object) -> str:
    if isinstance(source, str | EnvSpec):
        return source if isinstance(source, str) else source.id
    return getattr(source, "__name__", None) or name(getattr(source, "func", type(source)))


def pack(source: object, arguments: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(source, str | EnvSpec) or callable(source)):
        raise InvalidInput(
            f"an environment is an id, a class or a function, not a {type(source).__name__}"
        )
    source = _with_own_code(source)
    with _lock:
        modules = [module for module in list(sys.modules.values()) if _is_own(module)]
        listed = cloudpickle.list_registry_pickle_by_value()
        added = {it.__name__: it for it in modules if it.__name__ not in listed}
        for module in added.values():
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = cloudpickle.dumps((source, arguments))
        except Exception as error:
            raise InvalidInput(f"{name(source)} cannot be sent to a sandbox: {error}") from error
        finally:
            for module in added.values():
                cloudpickle.unregister_pickle_by_value(module)
    has_bytecode = b"cloudpickle" in pickled
    return {"pickled": pickled, "python": sys.version_info[:2] if has_bytecode else None}


def _with_own_code(source: object) -> object:
    """A sandbox lacks what was registered here, and can import only what is installed."""
    spec = gymnasium.registry.get(source) if isinstance(source, str) else source
    if not isinstance(spec, EnvSpec):
        return source
    if not isinstance(spec.entry_point, str):
        return spec
    module = spec.entry_point.partition(":")[0]
    if module.startswith("gymnasium."):
        return spec
    try:
        creator: Any = load_env_creator(spec.entry_point)
    except ImportError:
        return spec
    is_own = module == "__main__" or _is_own(sys.modules[module])
    return dataclasses.replace(spec, entry_point=creator) if is_own else spec


def _is_own(module: object) -> bool:
    """Whether it is Python source from outside of the standard library and the packages."""
    fields = vars(module) if type(module) is ModuleType else {}
    path, module_name = fields.get("__file__"), fields.get("__name__", "")
    if not isinstance(path, str) or sys.modules.get(module_name) is not module:
        return False
    if module_name.partition(".")[0] in ("gymnasium", "numpy", "cloudpickle", "rollfarm"):
        return False
    is_installed = path.startswith(_INSTALLED) or "-packages" + os.sep in path
    return path.endswith(".py") and not is_installed
