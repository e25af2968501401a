"""A small ext4 file system that a test can fill. Docker sees it too."""

import errno
import os
import subprocess


class SmallDisk:
    def __init__(self, path, size="256M"):
        assert os.geteuid() == 0, "mounting a small disk needs root; use scripts/test"
        self.path, self._ballast = path, path / "ballast"
        image = path.with_suffix(".ext4")
        path.mkdir()
        subprocess.check_output(["mke2fs", "-q", "-t", "ext4", "-m0", "-b4096", image, size])
        subprocess.run(["mount", "-o", "loop,noinit_itable", image, path], check=True)
        image.unlink()

    def fill(self, leave=0):
        with open(self._ballast, "ab") as file:
            chunk = 64 << 20
            while chunk >= 4096:
                try:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, chunk)
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    chunk //= 2
            file.truncate(os.fstat(file.fileno()).st_size - leave)

    def make_room(self):
        self._ballast.unlink()

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
