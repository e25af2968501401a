"""One value for each of several environments: an array, a list, or a dict or tuple of columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def stack(space: spaces.Space[Any], values: Sequence[Any]) -> Any:
    if isinstance(space, ARRAYS):
        array = np.array(values, space.dtype)
        if array.shape[1:] != space.shape:
            raise ValueError(f"an observation has the shape {array.shape[1:]}, unlike {space}")
        return array
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [it[key] for it in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [it[at] for it in values]) for at, part in enumerate(space))
    return list(values)


def rows(column: Any, count: int) -> list[Any]:
    if isinstance(column, dict):
        parts = {key: rows(part, count) for key, part in column.items()}
        return [{key: part[at] for key, part in parts.items()} for at in range(count)]
    if isinstance(column, tuple):
        items = [rows(part, count) for part in column]
        return [tuple(part[at] for part in items) for at in range(count)]
    return list(column)


def take(column: Any, positions: np.ndarray[Any, Any]) -> Any:
    if isinstance(column, dict):
        return {key: take(part, positions) for key, part in column.items()}
    if isinstance(column, tuple):
        return tuple(take(part, positions) for part in column)
    if isinstance(column, list):
        return [column[at] for at in positions.tolist()]
    return column[positions]


def join(columns: Sequence[Any]) -> Any:
    first = columns[0]
    if len(columns) == 1:
        return first
    if isinstance(first, dict):
        return {key: join([column[key] for column in columns]) for key in first}
    if isinstance(first, tuple):
        return tuple(join(parts) for parts in zip(*columns, strict=True))
    if isinstance(first, list):
        return [value for column in columns for value in column]
    return np.concatenate(columns)


def of_batch(space: spaces.Space[Any], batch: Any, count: int) -> Any:
    """From Gymnasium's batch of `count` values of a space."""
    if isinstance(space, ARRAYS):
        array = np.asarray(batch)
        if array.shape[:1] != (count,) or array.dtype.kind not in "biuf":
            raise ValueError(f"expected {count} of {space}, not {array.dtype} of {array.shape}")
        return array
    if isinstance(space, spaces.Dict):
        return {key: of_batch(part, batch[key], count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        pairs = zip(space, batch, strict=True)
        return tuple(of_batch(part, values, count) for part, values in pairs)
    if len(batch) != count:
        raise ValueError(f"expected {count} of {space}, not {len(batch)}")
    return list(batch)


def to_batch(space: spaces.Space[Any], column: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: to_batch(part, column[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(to_batch(part, values) for part, values in zip(space, column, strict=True))
    return tuple(column) if isinstance(column, list) else column
