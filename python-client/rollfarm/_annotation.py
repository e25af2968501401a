"""From chat messages and arrays of tokens to a rollfarm.v1 annotation."""

from collections.abc import Iterable, Mapping
from typing import Any

from rollfarm._encoding import json_text
from rollfarm._errors import InvalidInput
from rollfarm._text import text
from rollfarm._transport.channel import Channel, request_id
from rollfarm.v1 import annotation_pb2, farm_pb2


async def send(channel: Channel, episode_id: str, made: annotation_pb2.Annotation) -> None:
    request = farm_pb2.AnnotateRequest(
        request_id=request_id(), episode_id=text("episode_id", episode_id), annotation=made
    )
    await channel.unary("Annotate", request.SerializeToString())


def annotation(
    messages: Iterable[object] | None,
    token_ids: Iterable[int] | None,
    logprobs: Iterable[float] | None,
    loss_mask: Iterable[int] | None,
    policy_version: str | int | None,
    metadata: object,
) -> annotation_pb2.Annotation:
    made = annotation_pb2.Annotation(
        messages=[
            _message(f"messages[{n}]", it) for n, it in enumerate(_list("messages", messages))
        ],
        policy_version=""
        if policy_version is None
        else text("policy_version", str(policy_version)),
        metadata="" if metadata is None else json_text(metadata),
    )
    mask = _list("loss_mask", loss_mask)
    if any(value not in (0, 1) for value in mask):
        raise InvalidInput("loss_mask must hold only 0 and 1, or booleans")
    made.loss_mask.extend(map(bool, mask))
    _fill("token_ids", made.token_ids, token_ids, f"whole numbers from 0 to {2**32 - 1}")
    _fill("logprobs", made.logprobs, logprobs, "numbers")
    tokens = len(made.token_ids)
    for name, given, count in [
        ("logprobs", logprobs, len(made.logprobs)),
        ("loss_mask", loss_mask, len(mask)),
    ]:
        if given is not None and count != tokens:
            raise InvalidInput(
                f"{name} has {count} values for {tokens} token_ids; give one for each"
            )
    if not made.ListFields():
        raise InvalidInput("there is nothing to annotate the episode with")
    return made


def _list(name: str, values: Any) -> list[Any]:
    """Also from NumPy's and PyTorch's arrays."""
    if values is None:
        return []
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidInput(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def _fill(name: str, field: Any, values: object, wanted: str) -> None:
    items = _list(name, values)
    try:
        field.extend(items)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{name} must be a flat list of {wanted}: {error}") from None


def _fields(name: str, value: Any) -> dict[str, Any]:
    """Also from the objects of OpenAI's client."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{name} must be a dict, not {type(value).__name__}")
    return {key: item for key, item in value.items() if item is not None}


def _message(name: str, value: object) -> annotation_pb2.ChatMessage:
    rest = _fields(name, value)
    message = annotation_pb2.ChatMessage(
        role=text(f"{name}['role']", rest.pop("role", None)),
        tool_call_id=text(f"{name}['tool_call_id']", rest.pop("tool_call_id", "")),
    )
    if isinstance(rest.get("content"), str):
        message.content = text(name, rest.pop("content"))
    where = f"{name}['tool_calls']"
    for each in _list(where, rest.pop("tool_calls", None)):
        call = _fields(f"each of {where}", each)
        function = _fields(f"a function of {where}", call.get("function", call))
        arguments = function.get("arguments", "")
        message.tool_calls.add(
            id=text(f"an id in {where}", call.get("id", "")),
            name=text(f"a name in {where}", function.get("name", "")),
            arguments=text(
                where, arguments if isinstance(arguments, str) else json_text(arguments)
            ),
        )
    if rest:
        message.extra = json_text(rest, name)
    return message
