"""Files and folders go in and out, and no path or archive reaches outside its place."""

import errno
import inspect
import os
import stat

import pytest

from rollfarm import FileError, Task


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    (root / "deep/empty").mkdir(parents=True)
    (root / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (root / "run.sh").chmod(0o751)
    (root / "deep" / ("é $(name)\n" + "x" * 150)).write_bytes(bytes(range(256)))
    (root / "deep").chmod(0o750)
    (root / "link").symlink_to("run.sh")
    (root / "dangling").symlink_to("deep/nothing")
    return root


def describe(root):
    def entry(path):
        if path.is_symlink():
            return os.readlink(path)
        return stat.S_IMODE(path.stat().st_mode), path.is_file() and path.read_bytes()

    return {str(path.relative_to(root)): entry(path) for path in root.rglob("*")}


def test_a_folder_goes_in_and_out_with_its_modes_and_links(episode, tree, tmp_path):
    episode.upload(tree, "/new/place")
    assert episode.shell("/new/place/link; stat -c %a /new/place/deep").stdout == b"ran\n750\n"
    episode.download("/new/place", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(tree)


def test_an_upload_does_not_follow_a_link_out_of_its_folder(episode, tree):
    episode.shell("mkdir /target /elsewhere; echo kept > /elsewhere/f; cd /target")
    episode.shell("ln -s /elsewhere deep; ln -s /elsewhere/f run.sh")
    episode.upload(tree, "/target")
    assert episode.shell("ls -A /elsewhere; cat /elsewhere/f").stdout == b"f\nkept\n"
    assert episode.exec(["/target/run.sh"]).stdout == b"ran\n"


def test_a_download_stores_links_and_leaves_out_special_files(episode, tmp_path):
    episode.shell("mkdir /out; cd /out; echo a > file; ln -s file link; mkfifo pipe")
    episode.download("/out", tmp_path / "out")
    assert describe(tmp_path / "out") == {"file": (0o644, b"a\n"), "link": "file"}


def test_an_upload_leaves_out_special_files(episode, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    os.mknod(tmp_path / "socket", stat.S_IFSOCK)
    (tmp_path / "the file").touch()
    episode.upload(tmp_path, "/in")
    assert episode.shell("ls -A /in").stdout == b"the file\n"


def test_a_read_or_a_download_stops_at_max_bytes_and_the_episode_goes_on(episode, tmp_path):
    made = episode.shell("mkdir /out; cd /out; printf abc > a; truncate -s 200M hole")
    assert made.exit_code == 0, made.text
    for fetch in (
        lambda: episode.read("/out/a", max_bytes=2),
        lambda: episode.read("/out/hole", max_bytes="1MiB"),
        lambda: episode.download("/out", tmp_path / "out", max_bytes="1MiB"),
    ):
        with pytest.raises(FileError, match="max_bytes") as refused:
            fetch()
        assert refused.value.errno == errno.EFBIG
    assert not (tmp_path / "out").exists()
    assert episode.read("/out/a", max_bytes=3) == episode.read("/out/a", max_bytes=None) == b"abc"
    with pytest.raises(FileNotFoundError):
        episode.read("/out/absent", max_bytes=1)
    for method in (episode.read, episode.download):
        assert inspect.signature(method).parameters["max_bytes"].default == 2**30


def test_no_path_or_link_reaches_a_file_of_the_host(episode, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("of the host")
    episode.shell(f"ln -s {secret} /tmp/absolute; ln -s ../../../../..{secret} /tmp/relative")
    for path in (
        "/tmp/absolute",
        "/tmp/relative",
        f"/../../..{secret}",
        f"/proc/self/root{secret}",
    ):
        with pytest.raises(FileNotFoundError):
            episode.read(path)
    episode.write(secret, "of the sandbox")
    episode.write("/tmp/absolute", "through a link")
    assert secret.read_text() == "of the host"


def test_a_relative_path_starts_at_the_workdir(farm, runtime):
    with farm.episode(Task(id="relative", workdir="/app")) as episode:
        episode.shell("cd /tmp")
        episode.write("a/b", b"here")
        assert episode.read("/app/a/b") == episode.read("a/b") == b"here"


def test_a_write_keeps_the_old_mode_unless_given_one(episode):
    modes = []
    for mode in (None, 0o777, None):
        episode.write("/tmp/f", b"", mode=mode)
        modes.append(episode.shell("stat -c %a /tmp/f").stdout)
    assert modes == [b"644\n", b"777\n", b"777\n"]


def test_what_is_not_a_regular_file_fails_without_hanging(episode):
    episode.shell("mkfifo /tmp/pipe")
    with pytest.raises(IsADirectoryError):
        episode.read("/tmp")
    for path in ("/tmp/pipe", "/dev/zero"):
        with pytest.raises(FileError):
            episode.read(path)
    with pytest.raises(FileError):
        episode.write("/tmp/pipe", b"x")
    assert episode.shell("echo ok").stdout == b"ok\n"


def test_files_are_read_and_written_with_the_users_own_rights(farm, runtime, debian_image):
    with farm.episode(Task(id="rights", image=debian_image)) as episode:
        episode.write("/tmp/private", b"x", mode=0o600)
        with pytest.raises(FileError) as denied:
            episode.read("/tmp/private", user="tester")
        assert denied.value.errno == errno.EACCES
        episode.write("/tmp/own/f", b"x", user="tester")
        assert episode.shell("stat -c %U /tmp/own /tmp/own/f").stdout == b"tester\ntester\n"
