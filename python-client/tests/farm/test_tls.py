"""A farm with a certificate, and each kind of peer that dials it."""

import asyncio
import http.client
import json
import pickle
import random
import shutil
import socket
import ssl
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import grpc
import pytest

import rollfarm
from harness import eventually
from harness.certificates import Authority
from harness.manual import example
from harness.processes import Server
from harness.relay import Relay
from harness.rpc import OPTIONS, Rpc, refusal
from rollfarm.v1 import farm_pb2

TASK = rollfarm.Task("test", verifier=rollfarm.Verifier("true"))
LOCAL = {"worker": {"runtimes": ["local"]}}
# More than the windows of HTTP/2 and the buffers of a socket.
LARGE = random.Random(0).randbytes(6 << 20)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "theirs")


@contextmanager
def serving(binary, folder, tls):
    with closing(Server(binary, folder, {"tls": tls}, args=["--no-worker"])) as server:
        server.url = server.url.replace("http:", "https:")
        eventually(lambda: server.process.poll() is not None or server.url in server.log())
        yield server


@pytest.fixture(scope="module")
def secure(binary, state_dir, authority, tmp_path_factory):
    """Its only worker has joined over TLS."""
    with serving(binary, tmp_path_factory.mktemp("secure"), authority.issue("farm")) as server:
        server.start_worker({**LOCAL, "tls": {"ca_file": authority.file}})
        server.connect(ca_file=authority.file).episode(TASK).close()
        yield server


@pytest.fixture
def farm(secure, authority):
    with secure.connect(ca_file=authority.file) as client:
        yield client


@pytest.fixture
def address(secure, authority):
    return {
        "ROLLFARM_URL": secure.url,
        "ROLLFARM_TOKEN": secure.token,
        "ROLLFARM_TLS_CA_FILE": authority.file,
    }


def test_large_bodies_pass_both_ways(farm):
    with farm.episode(TASK) as episode:
        episode.write("large", LARGE)
        assert episode.read("large") == LARGE
        assert episode.exec(["cat"], stdin=LARGE).stdout == LARGE
        assert episode.verify().reward == 1


def test_asyncio_tasks_share_a_connection(secure, authority):
    async def echo(farm, data):
        async with farm.episode(TASK) as episode:
            return (await episode.exec(["cat"], stdin=data)).stdout

    async def main():
        options = {"token": secure.token, "ca_file": authority.file}
        async with rollfarm.aio.connect(secure.url, **options) as farm:
            return await asyncio.gather(*(echo(farm, data) for data in inputs))

    inputs = [LARGE[:size] for size in [0, 1, 16384, 16385, 1 << 20, 3 << 20]]
    assert asyncio.run(main()) == inputs


def test_a_forked_child_and_its_parent_both_go_on(python, address):
    source = """
        import os, rollfarm
        with rollfarm.connect() as farm, farm.episode(rollfarm.Task("test")) as episode:
            if not os.fork():
                episode.write("note", "from the child")
                raise SystemExit
            assert os.wait()[1] == 0
            print(episode.read("note").decode())
    """
    assert python.output(source, env=address) == "from the child\n"


def test_a_pickled_farm_needs_no_ca_file(secure, authority, tmp_path):
    shutil.copy(authority.file, tmp_path / "ca.crt")
    pickled = pickle.dumps(secure.connect(ca_file=tmp_path / "ca.crt"))
    (tmp_path / "ca.crt").unlink()
    with pickle.loads(pickled) as copy:
        assert copy.grade([(TASK, None)])[0].reward == 1


def test_a_command_whose_connection_drops_runs_once(secure, authority, pool):
    with closing(Relay(secure.url)) as relay:
        url = relay.url.replace("http:", "https:")
        with rollfarm.connect(url, token=secure.token, ca_file=authority.file) as farm:
            episode = farm.episode(TASK)
            script = "echo ran >> log; until test -e go; do sleep 0.05; done; cat log"
            step = pool.submit(episode.exec, ["sh", "-c", script])
            eventually(lambda: episode.exec(["test", "-e", "log"]).exit_code == 0)
            relay.cut()
            episode.write("go", "")
            assert step.result().stdout == b"ran\n"


def test_the_systems_roots_are_trusted_unless_a_ca_file_is_given(
    secure, authority, stranger, monkeypatch
):
    with pytest.raises(rollfarm.Unreachable, match="is not trusted"):
        secure.connect()
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    secure.connect().flush()
    with pytest.raises(rollfarm.Unreachable, match="is not trusted"):
        secure.connect(ca_file=stranger.file)


def test_a_certificate_for_another_host_is_refused(secure, authority):
    url = secure.url.replace("127.0.0.1", "localhost")
    with pytest.raises(rollfarm.Unreachable, match="not valid for 'localhost'"):
        rollfarm.connect(url, token=secure.token, ca_file=authority.file)


def test_a_bad_certificate_is_not_dialled_again(binary, secure, authority, stranger, tmp_path):
    tls = stranger.issue("other")
    with serving(binary, tmp_path, tls) as other, closing(Relay(secure.url)) as relay:
        url = relay.url.replace("http:", "https:")
        with rollfarm.connect(url, token=secure.token, ca_file=authority.file) as farm:
            relay.lead_to(other.url)
            relay.cut()
            with pytest.raises(rollfarm.Unreachable, match="is not trusted"):
                farm.flush()
        assert relay.accepted == 2


def test_the_wrong_scheme_is_explained(secure, local_server):
    with pytest.raises(rollfarm.Unreachable, match="does it need https://"):
        rollfarm.connect(secure.url.replace("https:", "http:"), token=secure.token)
    with pytest.raises(rollfarm.Unreachable, match="TLS"):
        rollfarm.connect(local_server.url.replace("http:", "https:"), token=local_server.token)


@pytest.mark.parametrize("content", [None, "", "no certificate"])
def test_a_bad_ca_file_is_named(secure, tmp_path, content):
    if content is not None:
        (tmp_path / "bad.crt").write_text(content)
    with pytest.raises(rollfarm.InvalidInput, match=r"bad\.crt"):
        secure.connect(ca_file=tmp_path / "bad.crt")


def test_grpcio_is_served_over_tls_alone(secure, authority):
    rpc = Rpc(secure, secure.url.removeprefix("https://"))
    with rpc.channel:
        assert refusal(rpc.Describe, farm_pb2.DescribeRequest())[0] == "UNAVAILABLE"
    trust = grpc.ssl_channel_credentials(authority.file.read_bytes())
    with grpc.secure_channel(secure.url.removeprefix("https://"), trust, OPTIONS) as rpc.channel:
        assert rpc.sh(rpc.open().episode_id, "echo ok").observation.stdout == b"ok\n"


def test_the_http_port_is_served_over_tls_alone(secure, authority):
    def get(connection, path):
        with closing(connection):
            connection.request("GET", path, headers={"authorization": f"Bearer {secure.token}"})
            return connection.getresponse().read()

    host, trust = urlsplit(secure.http).netloc, ssl.create_default_context(cafile=authority.file)
    # Python 3.13 would want more extensions in the authority's certificate.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    assert get(http.client.HTTPSConnection(host, context=trust), "/healthz") == b"ok\n"
    assert b"rollfarm_workers" in get(http.client.HTTPSConnection(host, context=trust), "/metrics")
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        get(http.client.HTTPConnection(host), "/healthz")


def test_a_peer_that_never_shakes_hands_holds_up_nobody(secure, authority):
    with socket.create_connection(("127.0.0.1", urlsplit(secure.url).port)) as silent:
        secure.connect(ca_file=authority.file).flush()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.recv(1)


def test_the_command_line_checks_the_certificate(cli, address, stranger):
    (worker,) = json.loads(cli("status", "--json", env=address).stdout)["workers"]
    assert worker["state"] == "ready"
    refused = cli("status", env={**address, "ROLLFARM_TLS_CA_FILE": stranger.file})
    assert refused.returncode != 0 and "ROLLFARM_TLS_CA_FILE" in refused.stderr


def self_signed(folder, command):
    subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)
    return {"cert_file": folder / "tls.crt", "key_file": folder / "tls.key"}


def test_the_manuals_certificate_serves_a_worker_and_a_client(binary, tmp_path):
    tls = self_signed(tmp_path, example("farm.md", "TLS", "sh"))
    with serving(binary, tmp_path, tls) as server:
        server.start_worker({**LOCAL, "tls": {"ca_file": tls["cert_file"]}})
        with server.connect(ca_file=tls["cert_file"]) as farm:
            assert farm.grade([(TASK, None)])[0].reward == 1


def test_an_authoritys_own_certificate_is_refused_with_the_fix(binary, cli, tmp_path):
    tls = self_signed(tmp_path, example("farm.md", "TLS", "sh").replace("CA:FALSE", "CA:TRUE"))
    with serving(binary, tmp_path, tls) as server:
        env = {"ROLLFARM_TOKEN": server.token, "ROLLFARM_TLS_CA_FILE": tls["cert_file"]}
        refused = cli("status", "--url", server.url, env=env)
        assert refused.returncode == 1 and refused.stderr.count("CA:FALSE") == 1
        worker = server.start_worker({**LOCAL, "tls": {"ca_file": tls["cert_file"]}})
        eventually(lambda: "CA:FALSE" in worker.log())


def test_a_worker_that_does_not_trust_the_farm_says_so(secure, stranger):
    worker = secure.start_worker({**LOCAL, "tls": {"ca_file": stranger.file}})
    with closing(worker):
        eventually(lambda: "certificate" in worker.log())


@pytest.mark.parametrize(
    ("key", "words"),
    [(None, "set both"), ("missing", "tls.key_file"), ("other", "does not go with")],
)
def test_a_farm_with_the_wrong_key_does_not_start(cli, authority, key, words):
    env = {"ROLLFARM_TLS_CERT_FILE": authority.issue("mine")["cert_file"]}
    authority.issue("other")
    env["ROLLFARM_TLS_KEY_FILE"] = key and authority.folder / f"{key}.key"
    result = cli("serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", env=env)
    assert result.returncode != 0 and words in result.stderr
