"""HPACK that remembers. Calls repeat the same headers, and coding them is a quarter of a step.

A block that only refers to the table leaves the table as it was, so it means the same until a
block of another kind comes by.
"""

from typing import Any

import hpack

_BLOCKS = 64


def _only_refers(block: bytes) -> bool:
    return all(0x80 < byte < 0xFF for byte in block)


class Encoder(hpack.Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[tuple[Any, ...], bytes] = {}

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        headers = tuple(headers)
        block = self._blocks.get(headers)
        if block is None or self.header_table.resized:
            block = super().encode(headers, huffman)
            if _only_refers(block) and len(self._blocks) < _BLOCKS:
                self._blocks[headers] = block
            else:
                self._blocks.clear()
        return block


class Decoder(hpack.Decoder):
    def __init__(self, max_header_list_size: int) -> None:
        super().__init__(max_header_list_size)
        self._headers: dict[bytes, Any] = {}

    def decode(self, data: bytes, raw: bool = False) -> Any:
        block = bytes(data)
        headers = self._headers.get(block)
        if headers is None:
            headers = super().decode(block, raw)
            if _only_refers(block) and len(self._headers) < _BLOCKS:
                self._headers[block] = headers
            else:
                self._headers.clear()
        return headers
