"""Which tests run, and on which runtimes."""

import sys

import pytest

from harness import ROOT, RUNTIMES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFORMANCE = ROOT / "python-client/tests/conformance"


def pytest_addoption(parser):
    parser.addoption(
        "--runtime",
        action="append",
        choices=RUNTIMES,
        help="only this runtime; may be repeated",
    )
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    own = any("runtime" in str(mark.args[0]).replace(",", " ").split() for mark in marks)
    if "runtime" in metafunc.fixturenames and not own:
        metafunc.parametrize("runtime", metafunc.config.option.runtime or RUNTIMES, indirect=True)


def differences():
    return tomllib.loads((CONFORMANCE / "differences.toml").read_text()).get("difference", [])


def pytest_collection_modifyitems(config, items):
    reasons = {
        (row["test"], name): row["reason"] for row in differences() for name in row["runtimes"]
    }
    slow = [] if config.option.all else [i for i in items if i.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]
    for item in items:
        if item.path.parent != CONFORMANCE or not hasattr(item, "callspec"):
            continue
        runtime = item.callspec.params.get("runtime")
        test = f"{item.path.name}::{item.originalname}"
        case = item.callspec.id.removeprefix(f"{runtime}-").removesuffix(f"-{runtime}")
        if reason := reasons.get((test, runtime)) or reasons.get((f"{test}[{case}]", runtime)):
            item.add_marker(pytest.mark.skip(reason=f"not on {runtime}: {reason}"))
