"""Runs a client in a Python process of its own, for tests that fork, signal or exit it."""

import sys
import textwrap
from contextlib import closing

import pytest

from harness.processes import Cli


class Python(Cli):
    def start(self, source, *args, **options):
        script = self.cwd / f"script_{len(self.started)}.py"
        script.write_text(textwrap.dedent(source))
        return super().start(script, *args, **options)

    def output(self, source, *args, **options):
        done = self(source, *args, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def python(tmp_path):
    """As `cli`, but the first argument is a script's source."""
    with closing(Python(sys.executable, tmp_path)) as runner:
        yield runner
