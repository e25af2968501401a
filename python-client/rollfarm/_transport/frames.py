"""The frames of HTTP/2 (RFC 9113) that a gRPC client sends and hears.

The `h2` package would do this, but its state machines take most of a call's time in the client.
"""

import struct
from collections.abc import Iterator

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

DATA, HEADERS, RST_STREAM, SETTINGS = 0, 1, 3, 4
PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 6, 7, 8, 9

END_STREAM = ACK = 0x01
END_HEADERS, PADDED, PRIORITY = 0x04, 0x08, 0x20

HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_STREAMS, INITIAL_WINDOW, MAX_FRAME_SIZE = range(1, 6)
DEFAULT_WINDOW, DEFAULT_FRAME_SIZE = 65535, 16384

CANCEL = 8
# The largest stream id and window. The bit above is reserved.
MAX_NUMBER = 2**31 - 1

_HEAD = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
_PRIORITY_BYTES = 5


class Malformed(Exception):
    """What came is not HTTP/2."""


def pack(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def pack_number(kind: int, stream: int, value: int) -> bytes:
    return pack(kind, 0, stream, value.to_bytes(4, "big"))


def pack_settings(values: dict[int, int]) -> bytes:
    return pack(SETTINGS, 0, 0, b"".join(_SETTING.pack(*pair) for pair in values.items()))


def pack_headers(stream: int, block: bytes) -> bytes:
    packed, kind = b"", HEADERS
    while len(block) > DEFAULT_FRAME_SIZE:
        packed += pack(kind, 0, stream, block[:DEFAULT_FRAME_SIZE])
        block, kind = block[DEFAULT_FRAME_SIZE:], CONTINUATION
    return packed + pack(kind, END_HEADERS, stream, block)


def take(unread: bytearray, max_size: int) -> Iterator[tuple[int, int, int, bytearray]]:
    """Removes each whole frame from the front, and yields its kind, flags, stream and payload."""
    while len(unread) >= _HEAD.size:
        first, flags, stream = _HEAD.unpack_from(unread)
        if first >> 8 > max_size:
            raise Malformed("a frame is too large")
        end = _HEAD.size + (first >> 8)
        if len(unread) < end:
            return
        payload = unread[_HEAD.size : end]
        del unread[:end]
        yield first & 0xFF, flags, stream & MAX_NUMBER, payload


def content(kind: int, flags: int, payload: bytearray) -> bytearray:
    """The payload of DATA or HEADERS, less its padding and priority."""
    if not flags & (PADDED | PRIORITY):
        return payload
    start, end = 0, len(payload)
    if flags & PADDED:
        start, end = 1, end - int.from_bytes(payload[:1], "big")
    if kind == HEADERS and flags & PRIORITY:
        start += _PRIORITY_BYTES
    if start > end:
        raise Malformed("a frame is shorter than its padding")
    return payload[start:end]


def number(payload: bytearray) -> int:
    """What opens RST_STREAM, GOAWAY and WINDOW_UPDATE."""
    if len(payload) < 4:
        raise Malformed("a frame is cut short")
    return int.from_bytes(payload[:4], "big") & MAX_NUMBER


def settings(payload: bytearray) -> dict[int, int]:
    if len(payload) % _SETTING.size:
        raise Malformed("a setting is cut short")
    return dict(_SETTING.iter_unpack(payload))
