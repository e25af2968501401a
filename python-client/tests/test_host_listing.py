"""The tests look at the host's processes while those come and go."""

import os
import subprocess

import pytest

from harness.host import of_each


def test_a_process_that_ends_while_it_is_listed_is_left_out(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as ended:
        # An open folder stays as it is for a lookup that the process's end overtakes.
        folder = os.open(f"/proc/{ended.pid}", os.O_RDONLY)
    try:
        (tmp_path / "1").symlink_to(f"/proc/self/fd/{folder}")
        (tmp_path / "2").symlink_to("/proc/self")
        with pytest.raises((ProcessLookupError, FileNotFoundError)):
            (tmp_path / "1/cmdline").stat()
        assert [pid for pid, _ in of_each("cmdline", tmp_path)] == [2]
    finally:
        os.close(folder)
