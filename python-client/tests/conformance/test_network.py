"""The proxy is a sandbox's only way out. Every server here is the test's own, on loopback."""

import hashlib
import http.server
import ssl
import subprocess
import threading
from contextlib import closing
from functools import partial

import pytest

from harness import records
from harness.packages import DEB_CONTROL, deb, wheel
from harness.processes import Server
from rollfarm import Task, Verifier

# Sends requests through the proxy on one connection, and prints each answer.
CLIENT = """
import http.client, os, sys
proxy = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
for target in sys.argv[1:]:
    proxy.request("GET" if "/" in target else "CONNECT", target, headers={"Host": "other.test"})
    response = proxy.getresponse()
    print(response.status, response.read().decode().strip())
"""
GET = "python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())'"


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, code="-", size="-"):
        self.server.seen.append((self.path, self.headers["Host"]))

    def log_message(self, *message):
        pass


@pytest.fixture
def site(tmp_path):
    """Starts servers of one folder. Not on 127.0.0.1, which a sandbox takes for its own."""
    root = tmp_path / "site"
    root.mkdir()
    (root / "page").write_text("content")
    servers = []

    def start(address="127.0.0.2", tls=None):
        server = http.server.ThreadingHTTPServer((address, 0), partial(Handler, directory=root))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.root, server.host = [], root, f"{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def listing_server(binary, tmp_path_factory):
    config = {"network": {"allow_private": ["127.0.0.2"]}}
    with closing(Server(binary, tmp_path_factory.mktemp("listing"), config)) as server:
        yield server.wait_until_ready()


@pytest.fixture
def listing(listing_server, runtime):
    """A client of a farm whose operator has listed the address of `site`."""
    with listing_server.connect(runtime=runtime) as farm:
        yield farm


def serve_alone(serve, runtime, mirror, **network):
    network = {"allow_private": [mirror.host], **network}
    return serve({"worker": {"runtimes": [runtime]}, "network": network})


def ask(episode, *targets):
    result = episode.exec(["python3", "-c", CLIENT, *targets])
    assert result.exit_code == 0, result.text
    return result.text.splitlines()


def test_there_is_no_network_unless_the_task_asks(listing, site, runtime):
    mirror = site()
    with listing.episode(Task(id="none")) as episode:
        assert episode.shell("env | grep -ci proxy").stdout == b"0\n"
        for proxy in ("", "http_proxy=http://127.0.0.1:61080"):
            assert b"refused" in episode.shell(f"{proxy} {GET} http://{mirror.host}/page").stderr
    assert mirror.seen == []


def test_each_request_of_a_connection_is_checked_and_refusals_are_recorded(
    listing, listing_server, site
):
    allowed, other = site(), site()
    with listing.episode(Task(id="list", network=[allowed.host])) as episode:
        page = "http://{}/page".format
        answers = ask(episode, page(allowed.host), page(other.host), other.host, page(allowed.host))
    listing.flush()
    refusal = f"403 rollfarm refused {other.host}: it is not in the task's list of allowed hosts"
    assert answers == ["200 content", refusal, refusal, "200 content"]
    assert (allowed.seen, other.seen) == ([("/page", allowed.host)] * 2, [])
    (row,) = (r for r in records(listing_server.out, "episodes") if r["episode_id"] == episode.id)
    assert dict(row["refused_connections"]) == {other.host: 2}


@pytest.mark.parametrize("network", ["public", ["localhost", "127.0.0.1", "2130706433"]])
def test_the_workers_loopback_is_refused_under_any_name(farm, runtime, site, network):
    private = site("127.0.0.1")
    hosts = ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"]
    with farm.episode(Task(id="loopback", network=network)) as episode:
        answers = ask(episode, *(f"http://{host}:{private.server_port}/page" for host in hosts))
    assert [a.startswith("403") and "loopback address" in a for a in answers] == [True] * 4, answers
    assert private.seen == []


def test_a_name_is_resolved_on_the_worker(serve, site, runtime):
    mirror = site("127.0.0.1")
    with serve_alone(serve, runtime, mirror).connect() as farm:
        episode = farm.episode(Task(id="name", network=["localhost"]))
        assert ask(episode, f"http://localhost:{mirror.server_port}/page") == ["200 content"]


def test_what_is_not_a_proxy_request_is_turned_away(farm, runtime):
    huge = """
import socket
with socket.create_connection(("127.0.0.1", 61080)) as proxy:
    proxy.sendall(b"GET / HTTP/1.1\\r\\nX: " + b"x" * 300_000)
    print(proxy.recv(12).decode())
"""
    with farm.episode(Task(id="bad", network=["localhost:1"])) as episode:
        assert [answer[:3] for answer in ask(episode, "/page", "localhost")] == ["400", "400"]
        assert episode.exec(["python3", "-c", huge]).stdout == b"HTTP/1.1 431\n"


def test_connections_over_the_limit_wait_their_turn(serve, site, runtime):
    mirror = site()
    crowd = f"""
import socket
first, second = (socket.create_connection(("127.0.0.1", 61080)) for _ in "12")
second.sendall(b"GET http://{mirror.host}/page HTTP/1.1\\r\\n\\r\\n")
second.settimeout(0.5)
try: print(second.recv(12))
except TimeoutError: print("waits")
first.close()
second.settimeout(None)
print(second.recv(12).decode())
"""
    with serve_alone(serve, runtime, mirror, max_connections=1).connect() as farm:
        episode = farm.episode(Task(id="crowd", network="public"))
        assert episode.exec(["python3", "-c", crowd]).stdout == b"waits\nHTTP/1.1 200\n"


@pytest.mark.parametrize("artifacts", [[], ["/tmp/fetched"]])
def test_the_set_up_forks_and_the_verifier_have_the_network_too(listing, site, runtime, artifacts):
    mirror = site()
    fetch = f"{GET} http://{mirror.host}/page"
    verifier = Verifier(command=f"{fetch} | cmp - /tmp/fetched", artifacts=artifacts)
    task = Task(id="stages", network="public", setup=f"{fetch} > /dev/null", verifier=verifier)
    with listing.episode(task) as episode:
        (fork,) = episode.fork(1)
        fork.shell(f"{fetch} > /tmp/fetched")
        outcome = fork.verify()
    assert outcome.reward == 1, outcome


@pytest.mark.heavy
def test_pip_apt_and_git_work_through_the_proxy(listing, site, runtime, debian_image, tmp_path):
    def run(script):
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)

    run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=127.0.0.2"
        " -addext subjectAltName=IP:127.0.0.2"
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    plain, secure = site(), site(tls=tls)
    (plain.root / "greeting").mkdir()
    wheel(plain.root / "greeting")
    package = deb(plain.root)
    (plain.root / "Packages").write_text(
        f"{DEB_CONTROL}Filename: {package.name}\nSize: {package.stat().st_size}\n"
        f"SHA256: {hashlib.sha256(package.read_bytes()).hexdigest()}\n"
    )
    run(
        "git init -q repo; cd repo; echo hello > greeting; git add greeting;"
        " git -c user.name=t -c user.email=t@localhost -c commit.gpgsign=false commit -qm first;"
        " git clone -q --bare . ../site/repo; git -C ../site/repo update-server-info"
    )
    commands = [
        f"python3 -m pip install --break-system-packages --disable-pip-version-check --cert /cert"
        f" -i https://{secure.host} greeting >&2 && python3 -m greeting",
        "rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*;"
        f" echo 'deb [trusted=yes] http://{plain.host} ./' > /etc/apt/sources.list;"
        " apt-get update >&2 && apt-get install -y greeting >&2 && greeting",
        f"git clone -q http://{plain.host}/repo /a && cat /a/greeting",
        f"GIT_SSL_CAINFO=/cert git clone -q https://{secure.host}/repo /b && cat /b/greeting",
    ]
    files = {"/cert": (tmp_path / "cert").read_text()}
    task = Task(id="tools", image=debian_image, network=[plain.host, secure.host], files=files)
    with listing.episode(task) as episode:
        for command in commands:
            result = episode.shell(command, timeout=120)
            assert result.stdout == b"hello\n", result.text
