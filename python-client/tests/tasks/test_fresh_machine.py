"""`rollfarm run samples` on a freshly installed system, with no Docker or network."""

import json
import shutil
import subprocess

import pytest

ENTER = """
mount --bind "$1" "$1"; cd "$1"
for each in dev proc sys; do mount --rbind /$each $each; done
pivot_root . mnt; /busybox umount -l /mnt
exec env -i /bin/su - "$2" -c "$3"
"""


@pytest.fixture(scope="module")
def fresh(binary, state_dir, debian_tar):
    root = state_dir / "fresh"
    root.mkdir()
    subprocess.run(["tar", "-C", root, "-xf", debian_tar], check=True)
    shutil.copy(binary, root / "usr/local/bin/rollfarm")
    shutil.copy(shutil.which("busybox"), root)

    def run(user, command):
        enter = ["unshare", "--mount", "--net", "sh", "-ec", ENTER, "-", root, user, command]
        done = subprocess.run(enter, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.parametrize("user", ["root", "tester"])
def test_the_samples_pass(fresh, user):
    summary, _ = fresh(user, "rollfarm run samples --json")
    assert (summary["runtime"], summary["passed"], summary["tasks"]) == ("local", 10, 10)


def test_with_no_python_the_samples_that_need_none_pass(fresh):
    hidden = "mv /usr/bin/python3 /; trap 'mv /python3 /usr/bin' EXIT"
    summary, said = fresh("root", f"{hidden}; rollfarm run samples --json")
    assert (summary["passed"], summary["tasks"]) == (2, 2)
    assert "python3" in said
