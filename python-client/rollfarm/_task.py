"""Tasks as frozen values, checked when they are made. An empty field takes the farm's default."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NoReturn

from rollfarm import _units as units
from rollfarm._errors import InvalidInput
from rollfarm._text import raw, text, text_map, texts

_Check = Callable[[str, Any], object]


class _FrozenDict(dict[str, Any]):
    """A task's encoding is cached, so nothing in a task may change."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a task cannot be changed; make a new one with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


def _settle(owner: object, **checks: _Check) -> None:
    """Replaces each named field by its checked, unchangeable form."""
    for name, check in checks.items():
        value = check(f"{type(owner).__name__}.{name}", getattr(owner, name))
        object.__setattr__(owner, name, value)


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _instance(kind: type) -> _Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise InvalidInput(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        return value

    return check


def _content(name: str, value: Any) -> str | bytes:
    return value if isinstance(value, str) else raw(name, value)


def _texts(name: str, values: Sequence[str]) -> tuple[str, ...]:
    return tuple(texts(name, values))


def _text_map(name: str, values: Mapping[str, str]) -> _FrozenDict:
    return _FrozenDict(text_map(name, values))


def _files(name: str, files: Mapping[str, object]) -> _FrozenDict:
    if not isinstance(files, Mapping):
        raise InvalidInput(f"{name} must be a dict from path to content")
    return _FrozenDict(
        (
            text(f"a path in {name}", path),
            file if isinstance(file, File) else _content(f"{name}[{path!r}]", file),
        )
        for path, file in files.items()
    )


def _cases(name: str, cases: Any) -> tuple[tuple[str | bytes, str | bytes], ...]:
    if not all(isinstance(case, tuple | list) and len(case) == 2 for case in cases):
        raise InvalidInput(f"{name} must be a list of (stdin, expected stdout) pairs")
    return tuple((_content(name, given), _content(name, expected)) for given, expected in cases)


def _reward(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise InvalidInput(f"{name} must be a finite number or None, not {value!r}")
    return float(value)


def _network(name: str, value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str) and value != "public":
        raise InvalidInput(f"{name} must be None, 'public' or a list of hosts, not {value!r}")
    return value if isinstance(value, str) else _texts(name, value)


@dataclass(frozen=True)
class File:
    """A file with a mode, a symbolic link or a folder. A plain file needs only its content."""

    content: str | bytes = b""
    _: KW_ONLY
    mode: int | None = None
    link: str | None = None
    folder: bool = False

    def __post_init__(self) -> None:
        _settle(self, content=_content, link=_optional(text), folder=_instance(bool))
        _settle(self, mode=_optional(lambda name, mode: units.whole(name, mode, most=0o7777)))
        if bool(self.content) + (self.link is not None) + self.folder > 1:
            raise InvalidInput("a File takes only one of content, link and folder")


Files = Mapping[str, str | bytes | File]


@dataclass(frozen=True)
class Build:
    """A Docker build. `context` holds its files, the Dockerfile among them, by relative path."""

    context: Files
    _: KW_ONLY
    dockerfile: str = ""
    timeout: units.Duration | None = None

    def __post_init__(self) -> None:
        _settle(self, context=_files, dockerfile=text, timeout=_optional(units.seconds))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one episode may use. Sizes are kept as bytes, and `time` as seconds."""

    memory: units.Size | None = None
    pids: int | None = None
    """Processes and threads at once."""
    disk: units.Size | None = None
    """Written on top of the image."""
    cpus: float | None = None
    time: units.Duration | None = None
    """From the start to the last step. Pauses and the verifier do not count."""
    steps: int | None = None
    output: units.Size | None = None
    """Kept of each of a command's two streams: half from the head, half from the tail."""

    def __post_init__(self) -> None:
        size, count = _optional(units.size), _optional(units.whole)
        _settle(self, memory=size, disk=size, output=size, pids=count, steps=count)
        _settle(self, cpus=_optional(units.positive), time=_optional(units.seconds))


@dataclass(frozen=True)
class Verifier:
    """Turns what the policy left behind into a reward, by `command`, `python` or `cases`."""

    command: str | None = None
    """A shell command."""
    _: KW_ONLY
    reward: Literal["exit_code", "file"] = "exit_code"
    """For `command`. `file` reads /logs/verifier/reward.json, or else reward.txt."""
    python: str | None = None
    """Tests that run after `prefix` and the answer, in one Python process."""
    prefix: str = ""
    entry_point: str = ""
    """If given, `python` defines `check(candidate)`, which is called with this function."""
    cases: Sequence[tuple[str | bytes, str | bytes]] | None = None
    """Pairs of stdin and expected stdout."""
    argv: Sequence[str] = ()
    """The program that `cases` run. Defaults to Python on the answer."""
    files: Files = field(default_factory=dict)
    """They arrive after the policy's last step."""
    timeout: units.Duration | None = None
    """Wall time for `command`. CPU time for `python`, and for each of `cases`."""
    artifacts: Sequence[str] = ()
    """If given, only these paths go to a separate, clean sandbox, which is graded."""
    on_failure: float | None = 0.0
    """The reward if the verifier hangs, dies or writes none. `None` leaves it unscored."""
    runtime: str = ""
    image: str = ""
    build: Build | None = None
    user: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    keep_services: bool = False
    """Leaves the policy's processes running during the tests."""
    policy_user: str = ""
    """Hides the tests from other users, and runs `as-policy COMMAND...` as this one."""

    def __post_init__(self) -> None:
        _settle(self, command=_optional(text), python=_optional(text), cases=_optional(_cases))
        _settle(self, prefix=text, entry_point=text, argv=_texts, files=_files, artifacts=_texts)
        _settle(self, timeout=_optional(units.seconds), on_failure=_optional(_reward))
        _settle(self, runtime=text, image=text, build=_optional(_instance(Build)), user=text)
        _settle(self, env=_text_map, keep_services=_instance(bool), policy_user=text)
        if [self.command, self.python, self.cases].count(None) != 2:
            raise InvalidInput("a Verifier takes exactly one of command, python and cases")
        if self.reward not in ("exit_code", "file"):
            raise InvalidInput(f"Verifier.reward is 'exit_code' or 'file', not {self.reward!r}")
        for name, given, check in (
            ("reward", self.reward == "file", "command"),
            ("prefix", self.prefix, "python"),
            ("entry_point", self.entry_point, "python"),
            ("argv", self.argv, "cases"),
        ):
            if given and getattr(self, check) is None:
                raise InvalidInput(f"Verifier.{name} goes only with Verifier.{check}")


@dataclass(frozen=True)
class Solution:
    """A known good attempt: an `answer` to grade, or `files` to write and a `command` to run."""

    answer: str | None = None
    _: KW_ONLY
    files: Files = field(default_factory=dict)
    command: str = ""
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _settle(self, answer=_optional(text), files=_files, command=text, env=_text_map)


@dataclass(frozen=True)
class Task:
    """An image, files, an instruction, limits and a verifier. Only `id` is required."""

    id: str
    _: KW_ONLY
    instruction: str = ""
    image: str = ""
    build: Build | None = None
    workdir: str = ""
    user: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    """By path. A relative one starts at `workdir`."""
    setup: str = ""
    """A shell command, run as root after `files` arrive."""
    limits: Limits = Limits()
    network: Literal["public"] | Sequence[str] | None = None
    """No network, any public address, or these hosts."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """From a path in the sandbox to the name of a folder in the worker's config."""
    verifier: Verifier | None = None
    solution: Solution | None = None
    answer_path: str = ""
    """Where `Farm.grade` puts the answer. Defaults to solution.py."""

    def __post_init__(self) -> None:
        _settle(self, id=text, instruction=text, image=text, build=_optional(_instance(Build)))
        _settle(self, workdir=text, user=text, env=_text_map, files=_files, setup=text)
        _settle(self, limits=_instance(Limits), network=_optional(_network), mounts=_text_map)
        _settle(self, verifier=_optional(_instance(Verifier)), answer_path=text)
        _settle(self, solution=_optional(_instance(Solution)))
        if not self.id:
            raise InvalidInput("Task.id is empty; give the task a name for the records")
