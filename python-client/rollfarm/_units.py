"""Reads sizes, durations and counts.

The protocol takes zero for "the default", so a zero from the caller is refused: `timeout=0` must
not mean "no timeout".
"""

import math
import re
from contextlib import suppress
from datetime import timedelta
from numbers import Real

from rollfarm._errors import InvalidInput

Size = int | float | str
Duration = float | str | timedelta

_NUMBER = r"(\d+(?:\.\d+)?)"
_SIZE = rf"{_NUMBER}\s*(?:([kmgt])(i?))?b?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = rf"{_NUMBER}\s*({'|'.join(_SECONDS)})\s*"


def positive(name: str, value: object, wanted: str = "a number above zero") -> float:
    if isinstance(value, float | int | Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if 0 < (number := float(value)) < math.inf:
                return number
    raise InvalidInput(f"{name} must be {wanted}, not {value!r}")


def whole(name: str, value: object, least: int = 1, most: int = 2**32 - 1) -> int:
    if hasattr(value, "__index__") and not isinstance(value, bool):
        number: int = value.__index__()
        if least <= number <= most:
            return number
    raise InvalidInput(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def size(name: str, value: Size) -> int:
    """Bytes. As in the farm's config, `MB` is a million and `MiB` is 2**20."""
    if isinstance(value, str) and (match := re.fullmatch(_SIZE, value.strip().lower())):
        number, prefix, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    number = positive(name, value, "a size above zero, in bytes or like '512MiB'")
    return whole(name, math.ceil(number), most=2**63 - 1)


def seconds(name: str, value: Duration) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and re.fullmatch(f"(?:{_SPAN})+", value.strip()):
        value = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_SPAN, value))
    return positive(name, value, "a time above zero, in seconds or like '1h30m'")


def seconds_or_default(name: str, value: Duration | None) -> float:
    return 0.0 if value is None else seconds(name, value)
