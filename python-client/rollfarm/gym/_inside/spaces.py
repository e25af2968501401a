"""Gymnasium's spaces as plain data, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces

from .columns import ARRAYS


def describe(space: spaces.Space[Any] | None) -> Any:
    match space:
        case None:
            return None
        case spaces.Box():
            return ["Box", space.low, space.high]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start), str(space.dtype)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec, space.start]
        case spaces.MultiBinary():
            return ["MultiBinary", space.n]
        case spaces.Text():
            return ["Text", space.min_length, space.max_length, "".join(space.character_list)]
        case spaces.Dict():
            return ["Dict", [(key, describe(part)) for key, part in space.items()]]
        case spaces.Tuple():
            return ["Tuple", [describe(part) for part in space]]
        case spaces.OneOf():
            return ["OneOf", [describe(part) for part in space.spaces]]
        case spaces.Sequence():
            return ["Sequence", describe(space.feature_space), space.stack]
        case spaces.Graph():
            return ["Graph", describe(space.node_space), describe(space.edge_space)]
    raise TypeError(
        f"the space {type(space).__name__} is none of Gymnasium's, and only those leave a sandbox"
    )


def build(description: Any) -> Any:
    match description:
        case None:
            return None
        case ["Box", low, high]:
            return spaces.Box(np.array(low), np.array(high), low.shape, low.dtype)
        case ["Discrete", n, start, dtype]:
            # Before Gymnasium 1.2 there is no other type, and no argument for it.
            options = {} if dtype == "int64" else {"dtype": dtype}
            return spaces.Discrete(n, start=start, **options)
        case ["MultiDiscrete", nvec, start]:
            return spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
        case ["MultiBinary", n]:
            return spaces.MultiBinary(n)
        case ["Text", least, most, characters]:
            return spaces.Text(most, min_length=least, charset=characters)
        case ["Dict", parts]:
            return spaces.Dict([(key, build(part)) for key, part in parts])
        case ["Tuple", parts]:
            return spaces.Tuple(map(build, parts))
        case ["OneOf", parts]:
            return spaces.OneOf(map(build, parts))
        case ["Sequence", feature, stack]:
            return spaces.Sequence(build(feature), stack=stack)
        case ["Graph", nodes, edges]:
            return spaces.Graph(build(nodes), build(edges))
    raise ValueError("a space is of an unknown kind")


def from_json(space: spaces.Space[Any], value: Any) -> Any:
    """Gives a value back the types that JSON has none for."""
    if isinstance(space, spaces.Dict):
        return {key: from_json(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(from_json(part, item) for part, item in zip(space, value, strict=True))
    if isinstance(space, spaces.OneOf):
        return np.int64(value[0]), from_json(space.spaces[value[0]], value[1])
    if isinstance(space, spaces.Sequence) and space.stack:
        return from_json(space.stacked_feature_space, value)
    if isinstance(space, spaces.Sequence):
        return tuple(from_json(space.feature_space, item) for item in value)
    if isinstance(space, spaces.Graph):
        nodes, edges, links = value
        if edges is None or space.edge_space is None:
            return spaces.GraphInstance(from_json(space.node_space, nodes), None, None)
        parts = from_json(space.node_space, nodes), from_json(space.edge_space, edges)
        return spaces.GraphInstance(*parts, np.array(links, np.int32))
    if isinstance(space, ARRAYS):
        array = np.array(value, space.dtype)
        if array.dtype.kind != "f" and not np.array_equal(array, value):
            raise ValueError(f"{value!r} is not in {space}")
        return array[()] if isinstance(space, spaces.Discrete) else array
    return value
