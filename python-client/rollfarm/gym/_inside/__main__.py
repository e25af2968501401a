"""Answers requests on stdin and stdout, which the environments themselves cannot use."""

import os
import sys
import traceback
from typing import Any


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Only now, since packages print as they are imported.
    from . import wire
    from .host import Host

    host = Host()
    while length := requests.read(wire.LENGTH.size):
        reply: dict[str, Any] = {}
        try:
            request = wire.loads(bytearray(requests.read(*wire.LENGTH.unpack(length))))
            getattr(host, request["op"])(request, reply)
        except Exception:
            reply["error"] = traceback.format_exc()
        try:
            message = wire.dumps(reply, or_repr=True)
        except Exception:
            message = wire.dumps({"error": traceback.format_exc()})
        sys.stdout.flush()
        replies.write(wire.LENGTH.pack(len(message)) + message)
        replies.flush()


if __name__ == "__main__":
    main()
