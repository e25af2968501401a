"""Starting and stopping `rollfarm serve`."""

import json
import os
import re
import select
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import rollfarm
from harness import eventually, records
from harness.rpc import checked_by, ending, fetch

LOCAL = {"ROLLFARM_WORKER_RUNTIMES": "local"}
ANY_PORTS = ["--listen", "127.0.0.1:0", "--http", "localhost:0"]


def greeting(process):
    lines = []
    while not lines or "ROLLFARM_TOKEN" not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], process.stderr.read()
    return "".join(lines)


def await_exit(pidfd):
    assert select.select([pidfd], [], [], 60)[0], "the process is still there"
    os.close(pidfd)


def test_what_serve_prints_is_all_that_a_client_needs(cli, binary, tmp_path):
    token_file = tmp_path / "it's here" / "token"
    env = {**LOCAL, "ROLLFARM_FARM_TOKEN_FILE": token_file}
    printed = greeting(cli.start("serve", *ANY_PORTS, env=env))
    token = token_file.read_text().strip()
    assert token not in printed
    assert "runtime  local\n" in printed
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600

    script = "\n".join([*re.findall("export .*", printed), '"$0" exec -- echo ok'])
    assert subprocess.check_output(["sh", "-c", script, binary]) == b"ok\n"
    with fetch(f"http://{re.search(r'HTTP +(.*)', printed)[1]}/healthz") as response:
        assert response.status == 200
    greeting(cli.start("serve", *ANY_PORTS, "--no-worker", env=env))
    assert token_file.read_text().strip() == token


def test_a_flag_beats_a_variable_which_beats_the_file(cli, tmp_path):
    (tmp_path / "my.toml").write_bytes(b'\xef\xbb\xbf[farm]\r\nout = "from-file"\r\n')
    env = {"ROLLFARM_CONFIG": "my.toml", "ROLLFARM_TOKEN": "secret"}

    def out(*args):
        printed = greeting(cli.start("serve", *ANY_PORTS, "--no-worker", *args, env=env))
        return Path(re.search("records +(.*)", printed)[1]).name

    assert out() == "from-file"
    env["ROLLFARM_FARM_OUT"] = "from-variable"
    assert out() == "from-variable"
    assert out("--out", "from-flag") == "from-flag"


@pytest.mark.parametrize(
    ("text", "env", "words"),
    [
        ("[farm]\n\nleese = '1s'", {}, "my.toml, line 3: `leese = '1s'`: unknown field `leese`"),
        ("", {"ROLLFARM_WORKER_MAX_EPISODES": "many"}, 'ROLLFARM_WORKER_MAX_EPISODES="many"'),
        ("", {"ROLLFARM_TOKEN": "two words"}, "ROLLFARM_TOKEN is not a token"),
        ("[worker]\nruntimes = ['dokcer']", {}, "dokcer"),
        ("[farm]\nruntime = 'dokcer'", {}, "dokcer"),
        ("[worker]\nmax_grades = 0", LOCAL, "`worker.max_grades`"),
        (None, {}, "cannot read the config file my.toml"),
    ],
)
def test_a_farm_that_cannot_work_exits_and_says_why(cli, tmp_path, text, env, words):
    if text is not None:
        (tmp_path / "my.toml").write_text(text)
    result = cli("serve", *ANY_PORTS, "--config", "my.toml", env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = cli("serve", "--listen", "127.0.0.1:0", "--http", address)
    assert result.returncode == 1
    assert f"cannot listen on {address}; name another address with --http" in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_stopping_gives_every_episode_one_outcome_in_whole_records(own_rpc, stop):
    rpc = own_rpc(worker={"max_episodes": 2})
    idle, busy = (rpc.open(checked_by("true")).episode_id for _ in range(2))
    step = rpc.sh(busy, "touch begun; sleep 1000", wait=False)
    rpc.await_file(busy, "begun")
    queued = rpc.open(wait=False)
    rpc.await_metric("rollfarm_queued_episodes", 1)
    (worker,) = rpc.server.worker_pids()

    os.killpg(rpc.server.pid, stop)
    assert ending(queued.result().outcome) == ("farm_error", "farm_stopped", None)
    assert rpc.server.process.wait(60) == 0
    assert not Path(f"/proc/{worker}").exists()
    rows = records(rpc.server.out, "episodes")
    assert sorted(row["episode_id"] for row in rows) == [idle, busy, queued.result().episode_id]
    assert {(row["end_reason"], row["reward"]) for row in rows} == {("farm_stopped", None)}
    assert ending(step.result().outcome) == ("farm_error", "farm_stopped", None)
    assert len(records(rpc.server.out, "steps")) == step.result().outcome.steps > 1


def test_the_worker_of_a_killed_farm_ends_after_its_grace_period(own_rpc):
    rpc = own_rpc(worker={"grace": "500ms"})
    rpc.open()
    (worker,) = map(os.pidfd_open, rpc.server.worker_pids())
    rpc.server.kill()
    await_exit(worker)


def test_the_worker_of_a_killed_farm_does_not_stay_on_for_the_next(own_rpc):
    killed = own_rpc(worker={"grace": "1h"}).server
    (worker,) = map(os.pidfd_open, killed.worker_pids())
    killed.kill()
    rpc = own_rpc(like=killed)
    await_exit(worker)
    assert rpc.metrics()['rollfarm_workers{state="ready"}'] == 1


def private(cli):
    process = cli.start("serve", "--private", stdin=subprocess.PIPE, env=LOCAL)
    return process, json.loads(process.stdout.readline())["url"]


def folder_of(url):
    return Path(url.removeprefix("unix:")).parent


def test_a_private_farm_outlives_ctrl_c_and_ends_with_its_stdin(cli, tmp_path):
    process, url = private(cli)
    assert stat.S_IMODE(folder_of(url).stat().st_mode) == 0o700
    with rollfarm.connect(url) as farm:
        episode = farm.episode(rollfarm.Task("left-open"))
        os.killpg(process.pid, signal.SIGINT)
        assert episode.exec(["echo", "ok"]).stdout == b"ok\n"
        assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0
    assert not folder_of(url).exists()
    assert [row["status"] for row in records(tmp_path / "rollouts", "episodes")] == ["cancelled"]


def test_a_private_farm_ends_with_its_parent_though_its_stdin_stays_open(binary, tmp_path):
    script = (
        "import subprocess, sys;"
        "farm = subprocess.Popen([sys.argv[1], 'serve', '--private'], stdout=subprocess.PIPE);"
        "print(farm.stdout.readline().decode())"
    )
    command, env = [sys.executable, "-c", script, binary], {**os.environ, **LOCAL}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as parent:
        url = json.loads(parent.stdout.readline())["url"]
        eventually(lambda: not folder_of(url).exists())


def test_the_socket_of_a_killed_private_farm_is_removed_and_a_live_ones_is_not(cli):
    (killed, killed_url), (_, live_url) = private(cli), private(cli)
    killed.kill()
    killed.wait()
    private(cli)
    assert (folder_of(killed_url).exists(), folder_of(live_url).exists()) == (False, True)
