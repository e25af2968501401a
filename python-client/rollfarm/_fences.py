"""Finds the answer in what a model wrote: code in a Markdown fence, or else all of it."""

import re
from collections.abc import Iterator

from rollfarm._task import Task

_FENCE = re.compile(r"( *)(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")
_NOT_CODE = {"text", "txt", "plaintext", "output", "console"}
_PYTHON = {"", "python", "python3", "py"}


def _blocks(text: str) -> Iterator[tuple[str, str | None]]:
    """The language and code of each block. One that is left open is followed by a code of None."""
    opening = None
    code = ""
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line)
        if opening is None:
            opening, code = fence, ""
        elif fence and fence[2].startswith(opening[2]) and not line[fence.end(2) :].strip():
            yield opening[3].lower(), code
            opening = None
        else:
            indent = min(len(opening[1]), len(line) - len(line.lstrip(" ")))
            code += line[indent:] + "\n"
    if opening:
        yield opening[3].lower(), code
        yield "", None


def answer(task: Task, completion: str, prompt: str = "") -> str:
    """`prompt` is the text that a base model has continued, which may have opened a fence."""
    if any(code is None for _, code in _blocks(prompt)):
        return next(_blocks(f"```\n{completion}"))[1] or ""
    completion = completion.rpartition("</think>")[2]
    blocks = [(language, code) for language, code in _blocks(completion) if code and code.strip()]
    if not blocks:
        return completion
    verifier = task.verifier
    is_python = verifier and verifier.command is None and not verifier.argv
    wanted = re.escape(verifier.entry_point) if verifier and verifier.entry_point else r"\w+"
    definition = re.compile(rf"^(async +)?(def|class) +{wanted}\b", re.MULTILINE)

    def fitness(block: tuple[str, str]) -> tuple[bool, bool, bool]:
        """Models follow a solution with an example of its use, or of its output."""
        language, code = block
        return (
            language in _PYTHON if is_python else language not in _NOT_CODE,
            bool(verifier and verifier.python and definition.search(code)),
            language != "",
        )

    return max(reversed(blocks), key=fitness)[1]
