"""Tasks may mount the folders that the operator names, read-only, and no others."""

import pytest

from rollfarm import EpisodeEnded, Refused, Task, Verifier


def test_a_named_folder_is_read_only_and_only_where_asked_for(serve, runtime, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    data.chmod(0o777)
    (data / "rows").write_text("1,2\n")
    (data / "rows").chmod(0o666)
    (tmp_path / "beside").write_text("not shared")
    (data / "out").symlink_to(tmp_path / "beside")
    with serve({"worker": {"runtimes": [runtime]}, "mounts": {"data": str(data)}}).connect(
        runtime=runtime
    ) as farm:
        with farm.episode(Task(id="mounted", mounts={"/mnt/deep/data": "data"})) as episode:
            assert episode.shell("cd /mnt/deep/data; cat rows").stdout == b"1,2\n"
            for command in ("echo x >> rows", "touch new", "rm rows"):
                assert b"Read-only" in episode.shell(command).stderr
            assert episode.shell("cat out ../beside").stdout == b""
            with episode.fork(1)[0] as fork:
                assert fork.read("/mnt/deep/data/rows") == b"1,2\n"
        with farm.episode(Task(id="plain")) as episode:
            assert episode.exec(["test", "-e", "/mnt/deep/data"]).exit_code == 1
    assert sorted(path.name for path in data.iterdir()) == ["out", "rows"]


def test_a_policy_that_blocks_a_mount_point_cannot_fork_and_is_scored(serve, runtime, tmp_path):
    (tmp_path / "data").mkdir()
    server = serve({"worker": {"runtimes": [runtime]}, "mounts": {"data": str(tmp_path / "data")}})
    task = Task(id="blocked", mounts={"/data/wheels": "data"}, verifier=Verifier(command="false"))
    with server.connect(runtime=runtime) as farm:
        for block in "touch /data", "ln -s /d /data":
            with farm.episode(task) as episode:
                moved = episode.exec(["sh", "-c", f"mv /data /d && {block}"], user="root")
                if moved.exit_code == 0:
                    with pytest.raises(Refused, match=r"cannot take a snapshot: .*/data/wheels"):
                        episode.fork(1)
                else:
                    # Not every overlay can rename the folder.
                    with episode.fork(1)[0] as fork:
                        assert fork.verify().status == "scored"
                outcome = episode.verify()
                assert (outcome.status, outcome.reward) == ("scored", 0)


@pytest.mark.parametrize("name", ["weights", "usr", "/etc"])
def test_an_unknown_name_is_refused_by_name(farm, runtime, name):
    with pytest.raises(EpisodeEnded) as ended:
        farm.episode(Task(id="unknown", mounts={"/data": name}))
    outcome = ended.value.outcome
    assert (outcome.status, outcome.reward) == ("task_error", None) and name in outcome.error
