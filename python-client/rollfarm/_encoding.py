"""From the client's values to rollfarm.v1 messages."""

import json
from typing import Any

from rollfarm import _units as units
from rollfarm._errors import InvalidInput
from rollfarm._task import Build, File, Files, Limits, Solution, Task, Verifier
from rollfarm._text import raw, text
from rollfarm.v1 import farm_pb2, task_pb2

# The attribute in which a Task keeps its bytes. `dataclasses.replace` does not copy it.
ENCODED = "_encoded"


def field(number: int, data: bytes) -> bytes:
    """One length-delimited field. Messages concatenate, so a cached task is not encoded again."""
    head = bytearray([number << 3 | 2])
    length = len(data)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head) + data


def task(value: Task) -> bytes:
    if not isinstance(value, Task):
        raise InvalidInput(f"expected a rollfarm.Task, not {type(value).__name__}")
    encoded: bytes | None = vars(value).get(ENCODED)
    if encoded is None:
        encoded = vars(value)[ENCODED] = _task(value).SerializeToString(deterministic=True)
    return encoded


def options(
    run: str | None,
    runtime: str | None,
    untrusted: bool,
    seed: int | None,
    metadata: object,
    priority: int,
    attempt: int = 0,
    group_id: str = "",
) -> farm_pb2.EpisodeOptions:
    return farm_pb2.EpisodeOptions(
        run=text("run", run or ""),
        runtime=text("runtime", runtime or ""),
        untrusted=bool(untrusted),
        seed=None if seed is None else units.whole("seed", seed, -(2**63), 2**63 - 1),
        metadata="" if metadata is None else json_text(metadata),
        attempt=units.whole("attempt", attempt, least=0),
        group_id=text("group_id", group_id),
        priority=units.whole("priority", priority, -(2**31), 2**31 - 1),
    )


def json_text(value: object, name: str = "metadata") -> str:
    """JSON that every reader of the records accepts: no NaN and no lone surrogate."""
    try:
        plain = json.loads(json.dumps(value, default=_array), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} cannot be written as JSON: {error}") from None
    return text(name, json.dumps(plain, ensure_ascii=False))


def _array(value: Any) -> object:
    """NumPy's and PyTorch's numbers and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _task(task: Task) -> task_pb2.Task:
    message = task_pb2.Task(
        id=task.id,
        instruction=task.instruction,
        image=task.image,
        build=_build(task.build),
        workdir=task.workdir,
        user=task.user,
        env=task.env,
        files=_files(task.files),
        setup=task.setup,
        limits=None if task.limits == Limits() else _limits(task.limits),
        mounts=[task_pb2.Mount(name=name, path=path) for path, name in task.mounts.items()],
        verifier=_verifier(task.verifier) if task.verifier else None,
        solution=_solution(task.solution) if task.solution else None,
        answer_path=task.answer_path,
    )
    if task.network == "public":
        message.network.mode = task_pb2.Network.MODE_PUBLIC
    elif task.network:
        message.network.mode = task_pb2.Network.MODE_ALLOW_LIST
        message.network.allowed_hosts.extend(task.network)
    return message


def _files(files: Files) -> list[task_pb2.File]:
    return [_file(path, f if isinstance(f, File) else File(f)) for path, f in files.items()]


def _file(path: str, file: File) -> task_pb2.File:
    if file.folder:
        return task_pb2.File(path=path, mode=file.mode, folder=True)
    if file.link is not None:
        return task_pb2.File(path=path, mode=file.mode, link_target=file.link)
    return task_pb2.File(path=path, mode=file.mode, content=raw(path, file.content))


def _build(build: Build | None) -> task_pb2.ImageBuild | None:
    if build is None:
        return None
    return task_pb2.ImageBuild(
        context=_files(build.context),
        dockerfile=build.dockerfile,
        timeout_seconds=units.seconds_or_default("timeout", build.timeout),
    )


def _limits(limits: Limits) -> task_pb2.Limits:
    def size(value: units.Size | None) -> int:
        return int(value or 0)

    return task_pb2.Limits(
        memory_bytes=size(limits.memory),
        pids=limits.pids,
        disk_bytes=size(limits.disk),
        cpus=limits.cpus,
        time_seconds=units.seconds_or_default("time", limits.time),
        steps=limits.steps,
        output_bytes=size(limits.output),
    )


def _verifier(verifier: Verifier) -> task_pb2.Verifier:
    message = task_pb2.Verifier(
        files=_files(verifier.files),
        timeout_seconds=units.seconds_or_default("timeout", verifier.timeout),
        artifacts=verifier.artifacts,
        runtime=verifier.runtime,
        image=verifier.image,
        build=_build(verifier.build),
        user=verifier.user,
        env=verifier.env,
        keep_services=verifier.keep_services,
        policy_user=verifier.policy_user,
    )
    if verifier.on_failure is None:
        message.mask_failure = True
    elif verifier.on_failure:
        message.failure_reward = verifier.on_failure
    if verifier.command is not None:
        message.command.command = verifier.command
        if verifier.reward == "file":
            message.command.reward = task_pb2.CommandCheck.REWARD_FILE
    elif verifier.python is not None:
        message.python.tests = verifier.python
        message.python.prefix = verifier.prefix
        message.python.entry_point = verifier.entry_point
    else:
        message.cases.SetInParent()
        message.cases.argv.extend(verifier.argv)
        for given, expected in verifier.cases or ():
            message.cases.cases.add(stdin=raw("", given), expected_stdout=raw("", expected))
    return message


def _solution(solution: Solution) -> task_pb2.Solution:
    return task_pb2.Solution(
        answer=solution.answer,
        files=_files(solution.files),
        command=solution.command,
        env=solution.env,
    )
