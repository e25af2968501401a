"""What `start` was asked for, in a form that can travel to any node."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollfarm._errors import InvalidInput
from rollfarm._text import Path, local_path

Config = Path | Mapping[str, Mapping[str, object]]


@dataclass(frozen=True)
class Settings:
    """Those that a farm and its workers share. The token of clients is not among them."""

    config: str | None = field(repr=False)
    worker_token: str = field(repr=False)

    def files(self) -> dict[str, str]:
        return {} if self.config is None else {"ROLLFARM_CONFIG": self.config}


def config_text(config: Config | None) -> str | None:
    """The program checks it: only that knows the keys."""
    if config is None:
        return None
    if isinstance(config, Mapping):
        return "".join(f"{pair}\n" for pair in _pairs("config", config))
    if not isinstance(config, str | os.PathLike):
        raise InvalidInput(f"config must be a path or a dict of sections, not {config!r}")
    try:
        with open(local_path("config", config), encoding="utf-8") as file:
            return file.read()
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidInput(f"cannot read the config file {config}: {error}") from None


def _pairs(name: str, table: Mapping[str, object]) -> list[str]:
    return [
        f"{_toml(f'a key of {name}', str(key))} = {_toml(f'{name}[{key!r}]', value)}"
        for key, value in table.items()
    ]


def _toml(name: str, value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_pairs(name, value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(f"an item of {name}", item) for item in value) + "]"
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, str) and any("\ud800" <= letter <= "\udfff" for letter in value):
        raise InvalidInput(f"{name} must be valid Unicode, not {value!r}")
    if isinstance(value, str | int | float):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    raise InvalidInput(f"{name} must be a string, number, bool, list or dict, not {value!r}")
