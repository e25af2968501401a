"""Which tests run, and on which runtimes."""

import functools
import sys

import pytest

from harness import ROOT, RUNTIMES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFORMANCE = ROOT / "python-client/tests/conformance"
# An episode takes a container's start on one, and seconds of emulation on the other.
COSTLIEST = "docker-dedicated", "microvm"
COSTLY = *COSTLIEST, "gvisor"
# What a runtime holds by itself. Most of the rest is the guest's work, which is the same on each.
CHIEF = {CONFORMANCE / f"test_{name}.py" for name in ["files", "isolation", "limits"]}
BROWSER = ROOT / "python-client/tests/browser"
# Chromium takes minutes to start in an emulated machine.
BROWSER_ON_MICROVM = "test_a_click_shows_in_its_own_screenshot"


def pytest_addoption(parser):
    parser.addoption(
        "--runtime",
        action="append",
        choices=[*RUNTIMES, "wasm"],
        help="only this runtime; may be repeated",
    )
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--emulated", action="store_true", help="this host's processor is emulated")


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    own = any("runtime" in str(mark.args[0]).replace(",", " ").split() for mark in marks)
    if "runtime" in metafunc.fixturenames and not own:
        metafunc.parametrize("runtime", runtimes_for(metafunc), indirect=True)


def linux_runtimes(config):
    return [name for name in config.option.runtime or RUNTIMES if name in RUNTIMES]


def runtimes_for(metafunc):
    test, config = metafunc.definition, metafunc.config
    if test.path.parent == BROWSER and test.name != BROWSER_ON_MICROVM:
        return [name for name in linux_runtimes(config) if name != "microvm"]
    applies = f"{test.path.name}::{test.name}" in on_wasm()
    chosen = "wasm" in (config.option.runtime or ["wasm"])
    wasm = [pytest.param("wasm", marks=pytest.mark.slow)] if applies and chosen else []
    return linux_runtimes(config) + wasm


@functools.cache
def listed():
    return tomllib.loads((CONFORMANCE / "differences.toml").read_text())


def differences():
    return listed().get("difference", [])


def on_wasm():
    return listed()["on_wasm"]


def runtime_of(item):
    return item.callspec.params.get("runtime") if hasattr(item, "callspec") else None


def slow_ones(items):
    """Those marked so. On a costly runtime, also those marked heavy, and later cases. On the
    costliest, also all of the conformance suite but its chief files."""
    begun = set()
    for item in items:
        runtime = runtime_of(item)
        test = runtime, item.path, item.originalname
        # Cases that share one episode cost little.
        later = test in begun and "episode_on" not in item.fixturenames
        heavy = item.get_closest_marker("heavy") or later
        lesser = item.path.parent == CONFORMANCE and item.path not in CHIEF
        waits = (runtime in COSTLY and heavy) or (runtime in COSTLIEST and lesser)
        if item.get_closest_marker("slow") or waits:
            yield item
        begun.add(test)


def skip_differences(items):
    reasons = {
        (row["test"], name): row["reason"] for row in differences() for name in row["runtimes"]
    }
    for item in items:
        if item.path.parent == CONFORMANCE and (runtime := runtime_of(item)):
            test = f"{item.path.name}::{item.originalname}"
            case = item.callspec.id.removeprefix(f"{runtime}-").removesuffix(f"-{runtime}")
            if reason := reasons.get((test, runtime)) or reasons.get((f"{test}[{case}]", runtime)):
                item.add_marker(pytest.mark.skip(reason=f"not on {runtime}: {reason}"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    slow = set() if config.option.all else set(slow_ones(items))
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]
    skip_differences(items)
    for item in items:
        # One process takes all of a runtime's tests, so its images and templates are made once.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(runtime_of(item) or item.path.stem))
        # Beside other tests, Chromium is too slow there for its own and Playwright's time limits.
        if item.path.parent == BROWSER and runtime_of(item) in ("gvisor", "microvm"):
            item.add_marker(pytest.mark.alone)
