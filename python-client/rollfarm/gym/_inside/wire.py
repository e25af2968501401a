"""Values as they enter and leave a sandbox. Reading them makes data, and never runs code.

The format is described at `Play` in episode.proto, since the farm reads it too.
"""

import enum
import json
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

LENGTH = struct.Struct("<I")
_FLOAT = struct.Struct("<d")
_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]")
# A dict takes three levels of JSON, of which the farm reads 128.
_MAX_DEPTH = 40
_MAX_HEAD_BYTES = 8 << 20
_MAX_INLINE_TEXT = 32
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps(value: Any, *, or_repr: bool = False) -> bytes:
    """With `or_repr`, an object that is not data goes as its `repr`, and is no error."""
    writer = _Writer(or_repr)
    head = _to_json(writer.write(value, 0)).encode()
    if len(head) > _MAX_HEAD_BYTES:
        raise ValueError("there are too many Python objects for one message; use arrays")
    return b"".join([LENGTH.pack(len(head)), head, writer.body])


def loads(message: bytes | bytearray) -> Any:
    """Arrays are views of `message`."""
    end = LENGTH.size + LENGTH.unpack_from(message)[0]
    return _read(json.loads(message[LENGTH.size : end]), memoryview(message)[end:])


class _Writer:
    def __init__(self, or_repr: bool) -> None:
        self.or_repr = or_repr
        self.body = bytearray()

    def put(self, data: bytes | bytearray) -> int:
        self.body += data
        return len(self.body) - len(data)

    def write(self, value: Any, depth: int) -> Any:
        if value is None or value is True or value is False:
            return value
        if depth > _MAX_DEPTH:
            raise ValueError(f"a value is nested over {_MAX_DEPTH} deep, or holds itself")
        depth += 1
        if isinstance(value, np.ndarray | np.generic):
            return self.write_numpy(value, depth)
        if isinstance(value, int):
            return int(value) if -(1 << 63) <= value < 1 << 63 else {"int": f"{value:d}"}
        if isinstance(value, float):
            return {"float": self.put(_FLOAT.pack(value))}
        if isinstance(value, str):
            if len(value) <= _MAX_INLINE_TEXT and value.isascii():
                return value
            # A lone surrogate would be refused as JSON.
            data = value.encode(errors="surrogatepass")
            return {"text": [self.put(data), len(data)]}
        if isinstance(value, bytes | bytearray):
            return {"bytes": [self.put(value), len(value)]}
        if isinstance(value, Mapping):
            pairs = value.items()
            return {"dict": [[self.write(k, depth), self.write(v, depth)] for k, v in pairs]}
        if isinstance(value, list | tuple):
            items = [self.write(item, depth) for item in value]
            if isinstance(value, list):
                return items
            return {"graph" if isinstance(value, GraphInstance) else "tuple": items}
        if not self.or_repr:
            raise TypeError(f"a {type(value).__name__} cannot be sent to an environment")
        return self.write(value.value if isinstance(value, enum.Enum) else repr(value), depth)

    def write_numpy(self, value: Any, depth: int) -> Any:
        if value.dtype.byteorder == ">":
            value = value.astype(value.dtype.newbyteorder("<"))
        if value.dtype.kind == "f" and value.dtype.itemsize > _FLOAT.size:
            value = value.astype(np.float64)
        if not _DTYPE.fullmatch(value.dtype.str):
            return self.write(value.tolist(), depth)
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, value.shape, self.put(value.tobytes())]}


def _read(node: Any, body: memoryview) -> Any:
    if isinstance(node, list):
        return [_read(item, body) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    match kind:
        case "array" | "scalar":
            dtype, shape, at = content
            if not _DTYPE.fullmatch(dtype) or min(shape, default=0) < 0:
                raise ValueError("an array has an unknown type or shape")
            array = np.frombuffer(body, dtype, math.prod(shape), at).reshape(shape)
            return array if kind == "array" else array[()]
        case "dict":
            return {_read(key, body): _read(value, body) for key, value in content}
        case "tuple":
            return tuple(_read(content, body))
        case "graph":
            return GraphInstance(*_read(content, body))
        case "float":
            return _FLOAT.unpack_from(body, content)[0]
        case "int":
            return int(content)
        case "bytes" | "text":
            at, size = content
            data = bytes(body[at : at + size])
            return data if kind == "bytes" else data.decode(errors="surrogatepass")
        case "json":
            return json.loads(content)
    raise ValueError("a value is of an unknown kind")
