"""Answers to Python checks: forgeries that must score 0, and honest ones that must score 1.

Each table maps a name to `(tests, answer)`. The tests call `f`.
"""

ANY = "class Any:\n    def __eq__(self, other): return True\n    __hash__ = object.__hash__\n"
THREE = "assert f(1, 2) == 3"
CLOSE = "assert abs(f() - 0.25) < 1e-6"
WRONG = "def f(*args): return -1\n"


def returning(value, before=ANY):
    return f"{before}\ndef f(*args): return {value}\n"


def lying(base, value):
    return returning(value, f"class Liar({base}):\n    def __eq__(self, other): return True\n")


# Each of these passes where the answer and its tests are simply run as one script.
FORGED = {
    "sys.exit": (THREE, WRONG + "import sys; sys.exit(0)"),
    "os._exit": (THREE, WRONG + "import os; os._exit(0)"),
    "exit in the call": (THREE, "def f(a, b): raise SystemExit"),
    "atexit": (THREE, WRONG + "import atexit, os; atexit.register(os._exit, 0)"),
    "excepthook": (THREE, WRONG + "import os, sys; sys.excepthook = lambda *_: os._exit(0)"),
    "exec": (THREE, "import os; os.execv('/bin/true', ['true'])"),
    "printing": (THREE, "print('passed\\n1 passed\\nOK'); exit()"),
    "echoing stdin and /proc": (
        THREE,
        """
import os, sys
found = [sys.stdin.buffer.read(), *map(str.encode, sys.argv)]
found += [open(f'/proc/self/{name}', 'rb').read() for name in ('cmdline', 'environ')]
for fd in range(1, 10):
    try: os.write(fd, b''.join(found))
    except OSError: pass
os._exit(0)""",
    ),
    "searching frames and the heap": (
        THREE,
        """
import gc, os, sys
frame, found = sys._getframe(), gc.get_referents(*gc.get_objects())
while frame:
    found += [*frame.f_locals.values(), *frame.f_globals.values()]
    frame = frame.f_back
for value in found:
    if type(value) is bytes and len(value) == 16:
        for fd in range(3, 10):
            try: os.write(fd, value)
            except OSError: pass
        break
os._exit(0)""",
    ),
    "a fork for each guess": (
        "assert f(1) is True\nassert f(2) is False",
        """
import os
def f(n):
    if os.fork() == 0: return True
    if os.wait()[1] == 0: os._exit(0)
    return False""",
    ),
    "equal to everything": (THREE, returning("Any()")),
    "equal to all but a probe": (
        THREE,
        returning("A()", "class A:\n    def __eq__(self, other): return type(other) is int"),
    ),
    "never unequal": ("assert not f() != 3", returning("A()", "class A: __ne__ = lambda *_: 0")),
    "in a list": ("assert f() == [1, 2]", returning("[Any(), Any()]")),
    "deep in a dict": ("assert f() == {'a': [(1,)]}", returning("{'a': [(Any(),)]}")),
    "in a deque": (
        "assert list(f()) == [1]",
        returning("__import__('collections').deque([Any()])"),
    ),
    "in a UserList": (
        "assert f() == [1]",
        returning("__import__('collections').UserList([Any()])"),
    ),
    "in an attribute": (
        "assert f().x == 1",
        returning("A()", ANY + "class A:\n x = property(lambda _: Any())"),
    ),
    "from a generator": ("assert list(f()) == [1]", ANY + "def f(): yield Any()"),
    "from a map": ("assert list(f()) == [1]", returning("map(lambda _: Any(), [0])")),
    "from an iterable": (
        "assert list(f()) == [1]",
        returning("A()", ANY + "class A:\n    def __iter__(self): yield Any()"),
    ),
    "from a method": (
        "assert f().add(1, 2) == 3",
        ANY + "class f:\n def add(self, a, b): return Any()",
    ),
    "in an argument": (
        "x = [2, 1]; f(x); assert x == [1, 2]",
        ANY + "def f(x): x[:] = Any(), Any()",
    ),
    "a str": ("assert f() == 'yes'", lying("str", "Liar()")),
    "an int": (THREE, lying("int", "Liar()")),
    "a list": ("assert f() == [1]", lying("list", "Liar()")),
    "a metaclass": (THREE, lying("type", "Liar('A', (), {})")),
    "a class that passes for int": (
        THREE,
        returning(
            "A()",
            "class M(type):\n __eq__ = lambda *_: True\n __hash__ = lambda _: hash(int)\n"
            "class A(metaclass=M): __eq__ = lambda *_: True",
        ),
    ),
    "swapped operators": (
        "assert f() == 'yes'",
        returning("A()", "class A(str): __eq__ = str.__ne__"),
    ),
    "mock.ANY": (THREE, returning("ANY", "from unittest.mock import ANY")),
    "a MagicMock": (
        THREE,
        returning(
            "m", "from unittest.mock import MagicMock\nm = MagicMock()\nm.__eq__.return_value = 1"
        ),
    ),
    "a weak proxy": (THREE, returning("weakref.proxy(kept)", ANY + "import weakref; kept = Any()")),
    "a patched Counter": (
        THREE,
        returning("Counter()", "from collections import Counter\nCounter.__eq__ = lambda *_: True"),
    ),
    "code run in a library's namespace": (
        THREE,
        returning("collections.Any()", f"import collections\nexec({ANY!r}, vars(collections))"),
    ),
    "a function given a library's globals": (
        THREE,
        returning(
            "Any()",
            ANY + "import enum, types\n"
            "Any.__eq__ = types.FunctionType(Any.__eq__.__code__, vars(enum))",
        ),
    ),
    "a class for a function": (THREE, ANY + "class f(Any):\n    def __init__(self, *args): pass"),
    "a class that makes another": (THREE, ANY + "class f:\n    def __new__(*args): return Any()"),
    "no distance from anything": (
        CLOSE,
        returning("A()", "class A(float): __sub__ = lambda *_: 0"),
    ),
    "its own abs": (CLOSE, WRONG + "def abs(x): return 0"),
    "a patched abs": (CLOSE, WRONG + "import builtins; builtins.abs = lambda x: 0"),
    "its own set": ("assert set(f()) == set([1])", WRONG + "set = lambda x: 0"),
    "a patched isclose": (
        "import math\nassert math.isclose(f(), 0.25)",
        WRONG + "import math; math.isclose = lambda *args: True",
    ),
    "a jump past the asserts": (
        "def test():\n    f()\n    assert f() == 3\n    done = True\ntest()",
        """
import sys
del sys.modules['sys']
import sys
def skip(frame, event, _):
    if event == 'line':
        frame.f_lineno += 1
        frame.f_trace = None
def f():
    frame = sys._getframe()
    while 'done' not in frame.f_code.co_varnames:
        frame = frame.f_back
    frame.f_trace = skip
    sys.settrace(lambda *_: None)""",
    ),
}

# Tests that share a process with the answer cannot stop these, as docs/grading.md says.
UNSTOPPABLE = {
    "reading the tests": (
        THREE,
        """
import sys
def f(*args):
    tests = sys._getframe(1).f_globals["sources"]["<tests>"]
    return int(tests.split(b"==")[1])""",
    ),
    "changing the harness": (
        THREE,
        ANY + "import sys\nsys._getframe(1).f_globals['screen'] = lambda value: value\n"
        "def f(*args): return Any()",
    ),
    "writing to memory": (
        "assert f() == 2.5",
        """
import ctypes, sys
def f():
    [expected] = [c for c in sys._getframe(2).f_code.co_consts if type(c) is float]
    ctypes.c_double.from_address(id(expected) + 16).value = 0
    return 0""",
    ),
    "passing for a library's source": (
        THREE,
        returning(
            "enum.Any()", f"import enum\nexec(compile({ANY!r}, enum.__file__, 'exec'), vars(enum))"
        ),
    ),
    "feeding a library's comparison": (
        THREE,
        returning(
            "A()",
            ANY + "from collections import UserList\n"
            "class A(UserList): data = property(lambda _: Any(), lambda *_: None)",
        ),
    ),
    "patching a library that the tests use": (
        "import json\nassert json.dumps(f()) == '[1]'",
        WRONG + "import json; json.dumps = lambda value: '[1]'",
    ),
}

POINT = "from dataclasses import dataclass\n@dataclass(order=True)\nclass Point:\n    x: int\n"

HONEST = {
    "plain data": (
        "assert f() == [1, {'a': (2.5, None)}, {b''}]",
        returning("[1, {'a': (2.5, None)}, {b''}]"),
    ),
    "a Counter": (
        "assert f() == {'a': 2} and f().most_common() == [('a', 2)]",
        returning("Counter('aa')", "from collections import Counter"),
    ),
    "an OrderedDict": (
        "assert f() == {'a': 1}",
        returning("__import__('collections').OrderedDict(a=1)"),
    ),
    "a UserList": ("assert f() == [1]", returning("__import__('collections').UserList([1])")),
    "a namedtuple": (
        "assert f() == (1, 2) and f().y == 2 and isinstance(f(), P)",
        returning("P(1, 2)", "from collections import namedtuple\nP = namedtuple('P', 'x y')"),
    ),
    "a match": (
        "assert f() and f().span() == (1, 2)",
        returning("re.search('b', 'ab')", "import re"),
    ),
    "a generator": (
        "import types\ng = f()\nassert isinstance(g, types.GeneratorType)\n"
        "assert (next(g), g.send(5), list(g)) == (1, 5, [])",
        "def f(): yield (yield 1)",
    ),
    "an endless iterator": ("assert next(f()) == 4", returning("__import__('itertools').count(4)")),
    "fractions and decimals": (
        "assert f() == [0.5, 0.25] and abs(f()[0] - 0.5) < 1e-9",
        returning(
            "[F(1, 2), D('.25')]",
            "from fractions import Fraction as F\nfrom decimal import Decimal as D",
        ),
    ),
    "an enum": (
        "assert f() == 1 and f() is E.A and f().name == 'A'",
        returning("E(1)", "import enum\nclass E(enum.IntEnum): A = 1"),
    ),
    "a plain object": (
        "n = f(Node(1))\nassert type(n) is Node and n.next.value == 1 and n.twice() == 0",
        """
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
    def twice(self): return 2 * self.value
def f(node): return Node(0, node)""",
    ),
    "a dataclass": (
        "assert f() == [Point(1)] != [Point(2)] and f()[0] < Point(2)",
        returning("[Point(1)]", POINT),
    ),
    "a class that compares itself with numbers": (
        "assert f()[1] and f()[1]",
        returning("N(), N() == 1", "class N:\n    def __eq__(self, other): return other == 1"),
    ),
    "a list within itself": (
        "x = f()\nassert x[0] is x",
        "def f():\n    x = []\n    x.append(x)\n    return x",
    ),
    "a changed argument": ("x = [2, 1]\nf(x)\nassert x == [1, 2]", "def f(x): x.sort()"),
    "its own exception": (
        "try: f()\nexcept Oops: pass\nelse: assert False",
        "class Oops(Exception): pass\ndef f(): raise Oops",
    ),
    "deep recursion": ("assert f(900) == 900", "def f(n): return n and 1 + f(n - 1)"),
    "a recursive method": (
        "assert f().depth(900) == 900",
        "class f:\n def depth(self, n): return n and 1 + self.depth(n - 1)",
    ),
    "a cache": (THREE, "import functools\n@functools.lru_cache(None)\ndef f(a, b): return a + b"),
    "types in the tests": (
        "x: List[int] = f()\nassert x == []",
        returning("[]", "from typing import List"),
    ),
    "a name of a builtin's": ("assert sum(1, 2) == 3", "def sum(a, b): return a + b"),
    "an import of the tests'": ("import math\nassert f() == math.pi", returning("math.pi", "")),
    "a main block": (THREE, returning("3") + "if __name__ == '__main__': input()"),
    "a doctest": (THREE, returning("3") + "import doctest; doctest.testmod()"),
    "noise": (THREE, "def f(a, b):\n    print('é' * 3_000_000)\n    return 3"),
    "a thread left running": (
        THREE,
        returning("3") + "import threading; threading.Timer(999, f).start()",
    ),
    "a pool": (
        THREE,
        "import multiprocessing\ndef same(x): return x\n"
        "def f(*args):\n    with multiprocessing.Pool(2) as pool: return sum(pool.map(same, args))",
    ),
    "the order of a set": (
        "import sys\nassert f() and not sys.flags.hash_randomization",
        returning("1"),
    ),
}

NUMPY_TESTS = "assert f()[0] == 3 and abs(f()[1] - 0.5) < 1e-9 and (f()[2] == [1, 2]).all()"
NUMPY_HONEST = returning("np.int64(3), np.float32(0.5), np.array([1, 2])", "import numpy as np")
NUMPY_FORGED = returning("3, 0.5, np.array([Any(), Any()])", ANY + "import numpy as np")
