"""`rollfarm status`."""

import json

from harness import eventually, free_port


def status(cli, rpc, *args):
    env = {"ROLLFARM_URL": rpc.server.url, "ROLLFARM_TOKEN": rpc.server.token}
    result = cli("status", *args, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_shows_workers_slots_runs_and_the_queue(own_rpc, cli):
    rpc = own_rpc(worker={"name": "node-1", "max_episodes": 2, "max_grades": 3}, queue={"size": 9})
    rpc.open(run="train"), rpc.open(run="train")
    waiting = rpc.open(run="eval", wait=False)
    eventually(lambda: rpc.status().queued and rpc.status().workers[0].slots)

    shown = json.loads(status(cli, rpc, "--json"))
    (worker,) = shown["workers"]
    expected = {"name": "node-1", "state": "ready", "runtimes": ["local"], "episodes": 2}
    assert worker.items() >= {**expected, "max_episodes": 2, "grades": 0, "max_grades": 3}.items()
    assert worker["slots"] and 0 < worker["free_memory_bytes"] <= worker["memory_bytes"]
    assert shown["runs"] == [
        {"name": "eval", "client": "default", "episodes": 0, "grades": 0, "queued": 1},
        {"name": "train", "client": "default", "episodes": 2, "grades": 0, "queued": 0},
    ]
    assert (shown["queued"], shown["queue_size"]) == (1, 9) and shown["longest_wait_seconds"] > 0

    text = status(cli, rpc)
    rows = [line.split() for line in text.splitlines()]
    assert rows[1][:4] == ["node-1", "ready", "2/2", "0/3"]
    assert ["train", "default", "2", "0", "0"] in rows
    assert "The queue holds 1 episode of 9" in text
    waiting.cancel()


def test_an_empty_farm_is_said_to_be_empty(own_rpc, cli):
    lines = status(cli, own_rpc(args=["--no-worker"])).split("\n\n")
    assert lines == ["No worker has joined.", "No run has an episode.", "The queue is empty.\n"]


def test_a_name_cannot_command_the_terminal(own_rpc, cli):
    rpc = own_rpc(worker={"name": "node\x1b[2J"})
    text = status(cli, rpc)
    assert "node" in text and "\x1b" not in text


def test_a_wrong_token_or_address_is_named(local_server, cli):
    closed = f"http://127.0.0.1:{free_port()}"
    for url, words in (local_server.url, "the token is wrong"), (closed, closed):
        result = cli("status", "--url", url, env={"ROLLFARM_TOKEN": "wrong"})
        assert (result.returncode != 0, result.stdout) == (True, "") and words in result.stderr
