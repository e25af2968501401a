"""The limit for any sandbox: a warm interpreter that forks for each program, with no isolation.

It reads a line of JSON with a program's source, and answers with a line with its exit status.
"""

import gc
import importlib
import json
import os
import sys

MODULES = "collections copy functools hashlib heapq itertools math random re string typing"


def main() -> None:
    for module in MODULES.split():
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            status = 1
            try:
                os.close(1)
                exec(json.loads(line), {"__name__": "__main__"})
                status = 0
            finally:
                os._exit(status)
        os.write(1, b"%d\n" % os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main()
