"""The client keeps working wherever a trainer puts it, and whatever befalls its connections."""

import hashlib
import http.server
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import hpack
import pytest

import rollfarm
from harness import eventually, free_port, records
from harness.relay import Relay
from rollfarm import Task, Verifier
from rollfarm._transport import headers

TASK = Task("transport")
ECHO = Task("echo", verifier=Verifier('test "$(cat answer)" = yes'), answer_path="answer")


@pytest.fixture
def address(server):
    return {"ROLLFARM_URL": server.url, "ROLLFARM_TOKEN": server.token}


@pytest.fixture
def relay(server):
    with closing(Relay(server.url)) as started:
        yield started


@pytest.fixture
def relayed(server, relay):
    with rollfarm.connect(relay.url, token=server.token) as farm:
        yield farm


def test_many_threads_share_one_client(farm):
    def converse(number):
        with farm.episode(TASK) as episode:
            return [episode.exec(["echo", f"{number}.{turn}"]).text for turn in range(5)]

    with ThreadPoolExecutor(16) as pool:
        said = list(pool.map(converse, range(16)))
    assert said == [[f"{number}.{turn}\n" for turn in range(5)] for number in range(16)]


def test_forking_while_threads_are_in_calls_harms_neither_side(python, address):
    script = """
        import os, sys, threading, rollfarm
        from concurrent.futures import ThreadPoolExecutor

        def chatter():
            with farm.episode(task) as own:
                while not stop.is_set():
                    assert own.exec(["echo", "parent"]).text == "parent\\n"

        task, stop = rollfarm.Task("fork"), threading.Event()
        with rollfarm.connect() as farm, farm.episode(task) as shared:
            pool = ThreadPoolExecutor()
            chatting = [pool.submit(chatter) for _ in range(3)]
            for number in range(8):
                if os.fork() == 0:
                    shared.shell(f"echo {number} >> /tmp/children")
                    with farm.episode(task) as own:
                        assert own.exec(["echo", "child"]).text == "child\\n"
                    sys.exit()  # Leaves the parent's `with` blocks.
                assert os.wait()[1] == 0
            stop.set()
            for future in chatting:
                future.result()
            print(shared.read("/tmp/children").decode(), end="")
    """
    assert python.output(script, env=address).split() == list("01234567")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_workers_use_the_parents_farm(python, address, method):
    script = """
        import multiprocessing, sys, rollfarm

        def attempt(farm, task, answer):
            return farm.grade([(task, answer)])[0]

        if __name__ == "__main__":
            task = rollfarm.Task("t", verifier=rollfarm.Verifier(python="assert x == 1"))
            with rollfarm.connect() as farm, farm.episode(task) as episode:
                with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                    outcomes = pool.starmap(attempt, [(farm, task, f"x = {n}") for n in range(3)])
                print(*(outcome.reward for outcome in outcomes), episode.shell("printf ok").text)
    """
    assert python.output(script, method, env=address) == "0.0 1.0 0.0 ok\n"


def test_proxy_variables_are_not_used(server, relay, monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "grpc_proxy":
        monkeypatch.setenv(name, relay.url)
        monkeypatch.setenv(name.upper(), relay.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with rollfarm.connect(server.url, token=server.token) as farm, farm.episode(TASK) as episode:
        assert episode.shell("echo ok").text == "ok\n"
    assert relay.accepted == 0


def test_a_command_whose_reply_is_lost_runs_once(relay, relayed):
    with relayed.episode(TASK) as episode:
        relay.cut_at(b"LOST-REPLY")
        result = episode.shell("echo ran >> /tmp/runs; echo lost-reply | tr a-z A-Z")
        assert (relay.cuts, result.text) == (1, "LOST-REPLY\n")
        assert episode.read("/tmp/runs") == b"ran\n"


def test_a_command_whose_request_is_lost_runs_once(relay, relayed):
    with relayed.episode(TASK) as episode:
        relay.cut_at(b"lost-request")
        episode.shell("echo lost-request >> /tmp/runs")
        assert relay.cuts == 1
        assert episode.read("/tmp/runs") == b"lost-request\n"


def test_a_command_with_streamed_input_never_runs_twice(relay, relayed):
    command = "echo ran >> /tmp/runs; cat >/dev/null; echo lost-reply | tr a-z A-Z"
    with relayed.episode(TASK) as episode:
        relay.cut_at(b"LOST-REPLY")
        with pytest.raises(rollfarm.Unreachable, match="may have done its work"):
            episode.exec(["sh", "-c", command], stdin=bytes(2 << 20))
        assert relay.cuts == 1
        assert episode.read("/tmp/runs") == b"ran\n"


def test_large_files_survive_a_drop_each_way(relay, relayed):
    content = os.urandom(3 << 20) + b"half-way" * 2 + os.urandom(3 << 20)
    with relayed.episode(TASK) as episode:
        relay.cut_at(b"half-way")
        episode.write("/tmp/large", content)
        relay.cut_at(b"half-way")
        read = episode.read("/tmp/large")
        assert relay.cuts == 2
    assert hashlib.sha256(read).digest() == hashlib.sha256(content).digest()


def test_a_batch_goes_on_after_a_drop_and_grades_each_answer_once(server, relay, relayed):
    answers = ["yes", "no"] * 10
    relay.cut_at(b"completed")
    outcomes = relayed.grade([(ECHO, answer) for answer in answers], run="dropped-batch")
    assert relay.cuts == 1
    assert [outcome.reward for outcome in outcomes] == [1, 0] * 10
    relayed.flush()
    recorded = [row for row in records(server.out, "episodes") if row["run"] == "dropped-batch"]
    # Those that the drop cut short are recorded too, with no reward.
    finished = [row["episode_id"] for row in recorded if row["status"] != "cancelled"]
    assert sorted(finished) == sorted(outcome.episode_id for outcome in outcomes)


def test_a_connection_that_died_while_idle_is_replaced(relay, relayed):
    with relayed.episode(TASK) as episode:
        relay.cut()
        with episode.stream(["echo", "ok"]) as stream:
            assert list(stream) == [("stdout", b"ok\n")]


def test_calls_one_after_another_use_one_connection(relay, relayed):
    before = relay.accepted
    relayed.grade([(ECHO, "yes")])
    with relayed.episode(TASK) as episode:
        episode.write("/tmp/a", episode.exec(["echo", "a"]).stdout)
        assert episode.read("/tmp/a") == b"a\n"
    assert relay.accepted - before <= 1, "the one more that may renew the lease"


def test_ctrl_c_ends_a_blocking_call_and_cancels_the_episode(python, address, server, farm):
    script = """
        import rollfarm, signal, threading

        def announce():
            with episode.forward(8000) as port:
                print(port.port, flush=True)
                threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with rollfarm.connect() as farm:
            with farm.episode(rollfarm.Task("t"), run="interrupted") as episode:
                threading.Thread(target=announce, daemon=True).start()
                episode.exec(["python3", "-m", "http.server", "8000", "--bind", "127.0.0.1"])
    """

    def command_is_running():
        with socket.create_connection(("127.0.0.1", port)) as connection, suppress(OSError):
            connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            return connection.recv(4) == b"HTTP"

    client = python.start(script, env=address)
    port = int(client.stdout.readline())
    eventually(command_is_running)
    client.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in client.communicate(timeout=60)[1]
    farm.flush()
    rows = [row for row in records(server.out, "episodes") if row["run"] == "interrupted"]
    assert [row["status"] for row in rows] == ["cancelled"]


def test_a_closed_port_is_unreachable_and_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(rollfarm.Unreachable, match=url):
        rollfarm.connect(url)


def test_a_server_that_is_no_farm_is_said_to_be_none():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        with pytest.raises(rollfarm.Unreachable, match="gRPC port"):
            rollfarm.connect(f"127.0.0.1:{other.server_port}")


@pytest.mark.parametrize("url", ["ftp://127.0.0.1:1", "127.0.0.1", "unix:", "127.0.0.1:port"])
def test_a_bad_url_is_refused_with_the_right_form(url):
    with pytest.raises(rollfarm.InvalidInput, match="://HOST:PORT"):
        rollfarm.connect(url)


def test_a_wrong_token_is_refused(server):
    with pytest.raises(rollfarm.Refused) as refused:
        rollfarm.connect(server.url, token="wrong")
    assert refused.value.code == "UNAUTHENTICATED"


def test_a_call_in_flight_hears_from_a_farm_that_stops(serve):
    server = serve()
    episode = server.connect().episode(TASK)
    with episode.stream(["sh", "-c", "echo started; sleep 1000"]) as stream:
        assert next(stream) == ("stdout", b"started\n")
        server.process.terminate()
        with pytest.raises(rollfarm.EpisodeEnded) as ended:
            list(stream)
    assert (ended.value.outcome.status, ended.value.outcome.reward) == ("farm_error", None)


def test_retries_end_when_the_farm_stays_away(serve):
    server = serve({"farm": {"redial": "1s"}}, args=["--no-worker"])
    relay = Relay(server.url)
    with rollfarm.connect(relay.url, token=server.token) as farm:
        relay.close()
        with pytest.raises(rollfarm.Unreachable, match=relay.url):
            farm.flush()


def test_remembered_headers_are_coded_as_plain_hpack_would():
    chance = random.Random(0)
    lists = [[(b"te", b"trailers"), (b":path", b"/%d" % n * 20)] for n in range(6)]
    encoder, plain, decoder = headers.Encoder(), hpack.Encoder(), headers.Decoder(1 << 16)
    for _ in range(3000):
        if chance.random() < 0.02:
            encoder.header_table_size = plain.header_table_size = chance.choice([0, 300, 4096])
        sent = chance.choice(lists)
        block = encoder.encode(sent)
        assert block == plain.encode(sent)
        assert decoder.decode(block, raw=True) == sent
