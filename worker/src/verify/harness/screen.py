"""Keeps the objects that an answer hands to its tests from lying about what they equal.

Only compiled for an answer that hands over more than plain data. The tests get the objects
themselves; it is their classes that are changed, and the answer's own code sees no change.
"""

from __future__ import annotations

import gc
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

# Subtraction is how tests compare floats.
COMPARING = {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "sub", "rsub")}
PRODUCING = {
    *("__init__", "__new__", "__call__", "__iter__", "__next__", "__getitem__", "__getattr__"),
    *("__str__", "__repr__", "__round__", "__abs__", "__neg__", "__add__", "__radd__"),
    *("__mul__", "__rmul__", "__truediv__"),
}
# Packages whose comparisons, though written in Python, are honest.
HONEST = {
    *("collections", "_collections_abc", "fractions", "numbers", "enum", "typing", "abc"),
    *("pathlib", "ipaddress", "uuid", "numpy", "pandas", "scipy", "sympy", "sortedcontainers"),
}
NATIVE = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
OPAQUE = (types.FunctionType, types.ModuleType, types.CodeType, types.FrameType)
HEAP_TYPE = 1 << 9
# Of objects that equal only themselves, so that returning a growing tree is not quadratic.
MAX_OBJECTS_ENTERED = 64

# A metaclass can answer for its classes' attributes, but not for these.
mro = vars(type)["__mro__"].__get__
members = vars(type)["__dict__"].__get__
flags = vars(type)["__flags__"].__get__
caller, referents = sys._getframe, gc.get_referents


def derives(kind: type, base: type) -> bool:
    return type.__subclasscheck__(base, kind)


def bind(member: Any, instance: Any, owner: Any) -> Any:
    get = getattr(type(member), "__get__", None)
    return get(member, instance, owner) if get else member


class Watched:
    """Stands in for a method, and screens what it gives to the tests."""

    def __init__(self, screen: Screen, name: str, member: Any) -> None:
        self.screen, self.name, self.member = screen, name, member

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound, screen = bind(self.member, instance, owner), self.screen
        if caller(1).f_globals is not screen.tests:
            return bound
        if self.name == "__init__" and instance is not None:
            return lambda *args, **kwargs: (bound(*args, **kwargs), screen(instance))[0]
        return screen.guarded(bound) if callable(bound) else screen(bound)


class Screen:
    def __init__(
        self,
        answer: dict[str, Any],
        tests: dict[str, Any],
        names: set[str],
        guarded: Callable[[Any], Any],
    ) -> None:
        self.answer, self.tests, self.guarded = answer, tests, guarded
        self.watched = PRODUCING | {name for name in names if not name.startswith("__")}

    def __call__(self, value: Any) -> Any:
        self.walk(value)
        kind = type(value)
        if kind is types.GeneratorType:
            return self.generate(value)
        if hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
            return map(self, value)
        return value

    def generate(self, source: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        sent = None
        while True:
            try:
                item = self.guarded(source.send)(sent)
            except StopIteration as stop:
                return self(stop.value)
            sent = yield item

    def walk(self, value: Any) -> None:
        pending, seen, entered = [value], {id(self.answer), id(self.tests)}, 0
        kinds: dict[int, bool] = {}
        for item in pending:
            kind = type(item)
            if kind is int or kind is str or kind is float or id(item) in seen:
                continue
            seen.add(id(item))
            if id(kind) not in kinds:
                kinds[id(kind)] = self.secure(kind)
            if derives(kind, type):
                self.secure(item)
            elif kinds[id(kind)] or entered < MAX_OBJECTS_ENTERED:
                entered += not kinds[id(kind)]
                pending += contents(item)

    def secure(self, kind: type) -> bool:
        """Returns whether its instances compare by what they hold."""
        for base in mro(kind):
            if base.__name__ in (
                "weakproxy",
                "weakcallableproxy",
                "ProxyType",
                "CallableProxyType",
            ):
                raise AssertionError("a weak proxy cannot be compared with an expected value")
            if not flags(base) & HEAP_TYPE:
                continue
            for name in (COMPARING | self.watched) & members(base).keys():
                member = members(base)[name]
                if not self.is_honest(name, member):
                    type.__setattr__(base, name, self.replacement(base, name, member))
        return any("__eq__" in members(base) for base in mro(kind)[:-1])

    def is_honest(self, name: str, member: Any) -> bool:
        kind = type(member)
        if kind is property:
            return self.is_honest(name, member.fget)
        if kind is types.FunctionType:
            home = member.__globals__
            module = str(home.get("__name__"))
            loaded = getattr(sys.modules.get(module), "__dict__", None)
            packaged = module.partition(".")[0] in HONEST and loaded is home
            # `exec` can give any code a module's globals.
            frozen = f"<frozen {getattr(home.get('__spec__'), 'name', '')}>"
            packaged = packaged and member.__code__.co_filename in (home.get("__file__"), frozen)
            return home is globals() or home is self.tests or (packaged and member.__name__ == name)
        if any(kind is native for native in NATIVE):
            return bool(member.__name__ == name)
        if name in COMPARING or name in PRODUCING:
            return member is None or kind is Watched
        return kind is Watched or hasattr(kind, "__set__") or not hasattr(kind, "__get__")

    def replacement(self, base: type, name: str, member: Any) -> Any:
        if type(member) is property and name not in COMPARING:

            def read(instance: Any) -> Any:
                value = member.__get__(instance)
                return self(value) if caller(1).f_globals is self.tests else value

            return member.getter(read)
        if name not in COMPARING:
            return Watched(self, name, member)

        def compare(left: Any, right: Any) -> Any:
            if derives(type(right), base) or caller(1).f_globals is self.answer:
                return bind(member, left, type(left))(right)
            # Against a value of the tests', it is what its base classes make it.
            inherited = getattr(super(base, left), name, None)  # type: ignore[arg-type]
            return inherited(right) if inherited else NotImplemented

        return compare


def contents(item: Any) -> list[Any]:
    kind = type(item)
    if any(kind is opaque for opaque in OPAQUE):
        return []
    numpy = sys.modules.get("numpy")
    # The garbage collector cannot see into arrays.
    if numpy and derives(kind, numpy.ndarray) and numpy.asarray(item).dtype.hasobject:
        return [numpy.ndarray.tolist(item)]
    return [part for part in referents(item) if part is not kind]
