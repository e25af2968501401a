"""The order in which groups of tests are handed to processes: the longest first."""

from collections import Counter

import pytest

# Few tests, but they emulate a server or compile the program. In other groups, size tells time.
LONGEST = "hosts", "test_install"


def group_of(item):
    return item.get_closest_marker("xdist_group").args[0]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        sizes = Counter(map(group_of, items))
        items.sort(key=lambda item: (group_of(item) not in LONGEST, -sizes[group_of(item)]))
