"""Registries on loopback: Debian's `docker-registry`, and a stand-in for the public ones."""

import base64
import json
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import create_connection
from threading import Thread
from urllib.parse import urlsplit

from harness import eventually, free_port
from harness.images import digest, encoded, index

USER, PASSWORD = "tester", "secret"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
BCRYPT_OF_PASSWORD = "$2b$04$IRePAFx6qLi0W2UEZMqauuh2GMpR1Auq4jRSiVYE1eRTFfL5Ns1Um"


class Registry:
    """The real program, which asks for `USER` and `PASSWORD`."""

    def __init__(self, folder):
        port = free_port()
        self.host = f"127.0.0.1:{port}"
        (folder / "htpasswd").write_text(f"{USER}:{BCRYPT_OF_PASSWORD}\n")
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
        }
        (folder / "config.yml").write_text(json.dumps(config))
        with open(folder / "log", "wb") as log:
            command = ["docker-registry", "serve", folder / "config.yml"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

        def listens():
            assert self.process.poll() is None, (folder / "log").read_text()
            try:
                create_connection(("127.0.0.1", port)).close()
            except ConnectionRefusedError:
                return False
            return True

        eventually(listens)

    def close(self):
        self.process.kill()
        self.process.wait()


class Hub(ThreadingHTTPServer):
    """What the public registries add: tokens, indexes, redirects, and bad days."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.host = f"127.0.0.1:{self.server_port}"
        self.tags, self.blobs = {}, {}
        self.downloads = []
        self.failures = []
        """The status codes with which the next requests for a manifest fail."""
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def push(self, repository, *images):
        listing = index(self.blobs, *images)
        self.tags[repository] = self.blobs[digest(listing)] = listing
        return f"{self.host}/{repository}"

    def close(self):
        self.shutdown()
        self.server_close()


class HubRequest(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["token"]:
                self.reply(200, encoded({"token": "ticket"}))
            case ["storage", name]:
                hub.downloads.append(name)
                self.reply(200, hub.blobs[name])
            case _ if self.headers["Authorization"] != "Bearer ticket":
                challenge = f'Bearer realm="http://{hub.host}/token",service="hub"'
                self.refuse(401, "UNAUTHORIZED", {"WWW-Authenticate": challenge})
            case ["v2", _, "manifests", _] if hub.failures:
                status = hub.failures.pop(0)
                self.refuse(status, "TOOMANYREQUESTS" if status == 429 else "UNKNOWN")
            case ["v2", repository, "manifests", name] if repository in hub.tags:
                body = hub.blobs.get(name, hub.tags[repository])
                self.reply(200, body, {"Content-Type": json.loads(body)["mediaType"]})
            case ["v2", _, "blobs", name]:
                self.reply(307, b"", {"Location": f"/storage/{name}"})
            case _:
                self.refuse(404, "MANIFEST_UNKNOWN")

    def refuse(self, status, code, headers=None):
        self.reply(status, encoded({"errors": [{"code": code, "message": "no"}]}), headers)

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
