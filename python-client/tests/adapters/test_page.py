"""The examples of docs/integrations.md that only lead to another page."""

import pytest

from harness.manual import example, promised


@pytest.mark.parametrize("heading", ["Gymnasium", "Rollouts"])
def test_the_example_prints_what_it_says(python, heading):
    source = example("integrations.md", heading)
    printed = python.output(source, env={"ROLLFARM_FARM_RUNTIME": "local"})
    assert printed.splitlines() == promised(source) != []
