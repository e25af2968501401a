"""Writes the table of differences in docs/runtimes.md, from the conformance suite's own list."""

import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "python-client/tests/conformance/differences.toml"
PAGE = ROOT / "docs/runtimes.md"
TABLE = re.compile(r"(<!-- Written by scripts/differences\.py\. -->\n)(?:\|.*\n)*")


def promise(test: str) -> str:
    """`test_a.py::test_it_works[pty]` promises "it works (pty)"."""
    name, _, case = test.partition("::test_")[2].removesuffix("]").partition("[")
    return (f"{name} ({case})" if case else name).replace("_", " ")


def table(source: str) -> str:
    """One line for all the tests that the same runtimes fail for the same reason."""
    promises: dict[tuple[str, str], list[str]] = {}
    for row in tomllib.loads(source)["difference"]:
        runtimes = ", ".join(f"`{name}`" for name in row["runtimes"])
        promises.setdefault((runtimes, row["reason"]), []).append(promise(row["test"]))
    rows = [("On", "This does not hold", "Why"), ("---",) * 3]
    rows += [(on, "; ".join(each), why) for (on, why), each in sorted(promises.items())]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def updated(page: str, source: str) -> str:
    page, count = TABLE.subn(lambda found: found[1] + table(source), page)
    if count != 1:
        raise SystemExit(f"{PAGE} must have one line that matches {TABLE.pattern}")
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(), SOURCE.read_text()))
