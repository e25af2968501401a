"""Takes code out of the pages under docs/, so that tests run what a reader would copy."""

import re

from harness import ROOT

_PART = re.compile(r"^```(\w*)\n(.*?)^```$|^(#+) ([^\n]*)", re.DOTALL | re.MULTILINE)


def examples(page, heading, language="python"):
    """The code blocks under that heading of docs/`page`, with those of its subsections."""
    found, depth = [], 0
    for kind, code, marks, title in _PART.findall((ROOT / "docs" / page).read_text()):
        if marks and depth and len(marks) <= depth:
            break
        if marks and title == heading:
            depth = len(marks)
        elif depth and not marks and kind == language:
            found.append(code)
    assert found, f"docs/{page} has no {language} block under {heading!r}"
    return found


def example(page, heading, language="python"):
    """Those blocks as one script."""
    return "\n".join(examples(page, heading, language))


def promised(source):
    """What a script says that it prints: the comment on each line that calls `print`."""
    return re.findall(r"\bprint\(.*\)  # (.*)", source)
