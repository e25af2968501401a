"""Snapshots, forks and pauses."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from harness import eventually, records
from harness.host import Spinner, start_spinner
from harness.patience import with_enough_time
from rollfarm import LimitReached, Limits, Refused, Task, Verifier

TASK = Task(
    id="forked",
    workdir="/app",
    files={"/app/given": "given\n"},
    setup="echo once >> /app/set-up",
    verifier=Verifier(command="test -e /app/solved"),
)


@pytest.fixture
def parent(farm, runtime):
    with farm.episode(TASK) as episode:
        yield episode


def refused(call):
    with pytest.raises(Refused) as caught:
        call()
    return caught.value.code


def test_a_fork_has_the_files_and_the_shell_but_no_process(parent):
    parent.shell("echo changed > given; mkdir sub; cd sub; export A='a\nb'; B=c; f() { echo f; }")
    parent.shell("sleep 1000 &")
    (fork,) = parent.fork(1)
    with fork:
        state = fork.shell('pwd; cat ../given ../set-up; echo "$A" $B; f').stdout
        assert state == b"/app/sub\nchanged\nonce\na\nb c\nf\n"
        sleeping = "cat /proc/[0-9]*/comm | grep -cx sleep"
        assert (parent.shell(sleeping).stdout, fork.shell(sleeping).stdout) == (b"1\n", b"0\n")


def test_forks_go_their_own_ways_and_record_their_parent(parent, farm, server):
    parent.shell("true")
    forks = parent.fork(3)
    forks[1].shell("touch solved")
    assert [episode.verify().reward for episode in [*forks, parent]] == [0, 1, 0, 0]
    farm.flush()
    rows = [row for row in records(server.out, "episodes") if row["parent_id"] == parent.id]
    assert {row["episode_id"] for row in rows} == {fork.id for fork in forks}
    assert {(row["task_id"], row["parent_step"], row["image"]) for row in rows} == {
        ("forked", 1, "host")
    }


def test_every_kind_of_change_is_kept_through_generations(farm, runtime, debian_image):
    changes = [
        "rm -r /usr/bin/make /usr/share/git-core/templates; chmod 700 /etc/skel",
        "mv /etc/skel /etc/moved; echo a > /tmp/a; ln /tmp/a /tmp/b; ln -s a /tmp/c; mkfifo /tmp/d",
        "chown tester /tmp/a; chmod 4755 /tmp/a; touch -d @1000000 /tmp/b; rm /etc/moved/.bashrc",
    ]
    listing = (
        "find /etc/skel /etc/moved /tmp /usr/share/git-core /usr/bin/make"
        r" \( -type d -printf '%p %m %u\n' -o -printf '%p %y %m %u %s %l %Ts\n' \) 2>&1 | sort"
    )
    episode = farm.episode(Task(id="generations", image=debian_image))
    for change in changes:
        assert episode.shell(f"set -e; {change}; set +e").exit_code == 0
        with episode:
            before = episode.shell(listing).text
            (episode,) = episode.fork(1)
        assert episode.shell(listing).text.splitlines() == before.splitlines()
    episode.close()


def test_a_folder_that_was_removed_and_made_again_is_empty_in_a_fork(farm, runtime, debian_image):
    with farm.episode(Task(id="again", image=debian_image)) as episode:
        assert episode.shell("cd /usr/share; rm -r git-core && mkdir git-core").exit_code == 0
        with episode.fork(1)[0] as fork:
            assert fork.shell("find git-core").stdout == b"git-core\n"


def test_a_snapshot_keeps_fractions_of_a_second_in_file_times(parent):
    parent.shell("touch -d @1000000.25 given")
    with parent.fork(1)[0] as fork:
        assert fork.shell("stat -c %.2Y given").stdout == b"1000000.25\n"


def test_a_fork_keeps_a_changed_etc_hosts(farm, runtime, busybox_image):
    with farm.episode(Task(id="hosts", image=busybox_image)) as episode:
        with episode.fork(1)[0] as fork:
            assert b"sandbox" in fork.read("/etc/hosts")
        assert episode.shell("echo '10.0.0.9 db' >/etc/hosts").exit_code == 0
        with episode.fork(1)[0] as child, child.fork(1)[0] as grandchild:
            assert child.read("/etc/hosts") == grandchild.read("/etc/hosts") == b"10.0.0.9 db\n"


def test_a_fork_keeps_extended_attributes(farm, runtime):
    def python(episode, code):
        result = episode.exec(["python3", "-c", f"import os; {code}"])
        assert result.exit_code == 0, result.stderr
        return result.stdout

    # Before Linux 6.6, files in memory have none.
    with farm.episode(replace(TASK, limits=Limits(disk="2GiB"))) as parent:
        python(parent, "os.setxattr('given', 'user.note', b'kept')")
        with parent.fork(1)[0] as fork:
            assert python(fork, "print(os.getxattr('given', 'user.note'))") == b"b'kept'\n"


def test_a_fork_keeps_file_capabilities(parent):
    bind_service = "bytes.fromhex('0100000200040000' + '00' * 12)"
    give = f"import os; os.setxattr('given', 'security.capability', {bind_service})"
    show = "import os; print(os.getxattr('given', 'security.capability')[4:8].hex())"
    assert parent.exec(["python3", "-c", give], user="root").stderr == b""
    with parent.fork(1)[0] as fork:
        assert fork.exec(["python3", "-c", show]).stdout == b"00040000\n"


def test_a_fork_of_an_untouched_fork_keeps_the_shell(parent):
    parent.shell("cd /tmp; export A=1")
    with parent.fork(1)[0] as child, child.fork(1)[0] as grandchild:
        assert grandchild.shell("pwd; echo $A").stdout == b"/tmp\n1\n"


def test_a_snapshot_opens_with_its_own_seed(farm, runtime):
    with farm.episode(TASK, seed=1) as episode:
        episode.shell("true")
        snapshot = episode.snapshot()
    with farm.episode(snapshot=snapshot, seed=2) as episode:
        assert episode.shell("echo $ROLLFARM_SEED").stdout == b"2\n"


def test_a_snapshot_outlives_its_farm(serve, runtime):
    config = {"worker": {"runtimes": [runtime]}}
    first = serve(config)
    with first.connect(runtime=runtime) as farm, farm.episode(TASK) as episode:
        episode.shell("touch solved; cd /tmp")
        snapshot = episode.snapshot()
    first.stop()
    with (
        serve(config, like=first).connect(runtime=runtime) as farm,
        farm.episode(snapshot=snapshot) as episode,
    ):
        assert episode.shell("pwd").stdout == b"/tmp\n"
        assert episode.verify().reward == 1


def test_an_expired_snapshot_is_refused_and_then_removed(parent, farm, serve, state_dir):
    snapshot = parent.snapshot(expires_after=0.001)
    time.sleep(0.01)
    assert refused(lambda: farm.episode(snapshot=snapshot)) == "NOT_FOUND"
    kept = parent.snapshot()
    serve({"worker": {"runtimes": ["local"]}})
    eventually(lambda: not (state_dir / "snapshots" / snapshot).exists())
    assert (state_dir / "snapshots" / kept).exists()


def test_a_snapshot_id_is_not_a_path(parent, farm, state_dir):
    snapshot = parent.snapshot()
    for path in (f"../snapshots/{snapshot}", f"./{snapshot}", f"{state_dir}/snapshots/{snapshot}"):
        assert refused(lambda path=path: farm.episode(snapshot=path)) == "NOT_FOUND"


def test_a_policy_that_spoils_a_snapshot_is_scored_when_the_episode_is_closed(parent):
    parent.shell("big=$(head -c 9M /dev/zero | tr '\\0' x)")
    assert refused(parent.snapshot) == "ABORTED"
    assert parent.shell("echo ok").stdout == b"ok\n"
    outcome = parent.close()
    assert (outcome.status, outcome.reward) == ("scored", 0)


@pytest.mark.parametrize(
    "wreck",
    [
        "cd /; rm -r /app; touch /app",
        "rm -r /etc; ln -s /etc /etc",
        "rm -r /tmp; touch /tmp /.wh.usr",
    ],
)
def test_the_forks_of_a_wrecked_sandbox_are_scored(parent, wreck):
    parent.shell(wreck)
    try:
        episodes = parent.fork(1)
    except Refused:
        episodes = [parent]
    assert [(o.status, o.reward) for o in (e.verify() for e in episodes)] == [("scored", 0)]


def test_a_paused_episode_uses_no_processor_and_resumes_where_it_was(parent, server):
    spinner = Spinner(start_spinner(parent), server)
    eventually(spinner.is_seen)
    parent.pause()
    eventually(spinner.is_still)
    assert refused(lambda: parent.shell("true")) == "FAILED_PRECONDITION"
    parent.resume()
    eventually(spinner.is_seen)
    assert parent.shell("kill $!").exit_code == 0


def test_the_clock_stops_during_a_pause_and_a_pause_is_no_step(farm, runtime):
    def attempt(seconds):
        task = Task(id="clock", limits=Limits(time=seconds, steps=1))
        with farm.episode(task) as episode, suppress(LimitReached):
            episode.pause()
            time.sleep(seconds * 1.1)
            episode.resume()
            return episode.exec(["true"]).exit_code == 0

    with_enough_time(attempt)


def test_a_paused_episode_can_be_forked_and_verified(parent):
    parent.shell("touch solved; cd /tmp")
    parent.pause()
    with parent.fork(1)[0] as fork:
        assert fork.shell("pwd").stdout == b"/tmp\n"
    assert refused(lambda: parent.shell("true")) == "FAILED_PRECONDITION"
    assert parent.verify().reward == 1


def test_a_running_step_goes_on_through_a_snapshot_but_forbids_a_pause(parent):
    parent.shell("B=1; f() { echo f; }")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(parent.shell, "touch began; until [ -e go ]; do sleep 0.02; done")
        eventually(lambda: parent.exec(["test", "-e", "began"]).exit_code == 0)
        assert refused(parent.pause) == "FAILED_PRECONDITION"
        with parent.fork(1)[0] as fork:
            assert fork.read("began") == b""
            assert fork.shell("echo $B; f").stdout == b"1\nf\n"
        parent.write("go", b"")
        assert running.result().exit_code == 0
