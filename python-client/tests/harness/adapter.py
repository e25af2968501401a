"""Stands in for Prometheus and its adapter: serves a farm's gauges as external metrics."""

import json
import re
import ssl
import threading
import urllib.request
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

GROUP, VERSION = "external.metrics.k8s.io", "v1beta1"


def scrape(release, monitor):
    """Reads the metrics as a ServiceMonitor says to."""
    labels = monitor["spec"]["selector"]["matchLabels"]
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    (service,) = release.get("services", f"--selector={selector}")["items"]
    (endpoint,) = monitor["spec"]["endpoints"]
    (port,) = (it["port"] for it in service["spec"]["ports"] if it["name"] == endpoint["port"])

    def secret(named):
        return release.secret(named["name"].removeprefix(f"{release.name}-"))[named["key"]]

    host, context = f"{service['metadata']['name']}.{release.namespace}.svc", None
    if tls := endpoint.get("tlsConfig"):
        host = tls["serverName"]
        context = ssl.create_default_context(cadata=secret(tls["ca"]["secret"]))
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    token = secret(endpoint["authorization"]["credentials"])
    opener.addheaders = [("Authorization", f"Bearer {token}")]

    def read():
        url = f"{endpoint['scheme']}://{host}:{port}{endpoint['path']}"
        with opener.open(url, timeout=60) as page:
            return dict(re.findall(r"^(\w\S*) (\S+)$", page.read().decode(), re.MULTILINE))

    return read


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, release = urlsplit(self.path), self.server.release
        root, body = f"/apis/{GROUP}/{VERSION}", None
        folder, _, metric = url.path.rpartition("/")
        if url.path == root:
            body = {"kind": "APIResourceList", "groupVersion": f"{GROUP}/{VERSION}"}
        # Prometheus labels each series with its Service and that one's namespace.
        elif folder == f"{root}/namespaces/{release.namespace}":
            assert parse_qs(url.query)["labelSelector"] == [f"service={release.name}"]
            now = datetime.now(timezone.utc).isoformat()
            item = {"metricName": metric, "timestamp": now, "value": self.server.read()[metric]}
            kind = {"kind": "ExternalMetricValueList", "apiVersion": f"{GROUP}/{VERSION}"}
            body = {**kind, "items": [item]}
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Adapter:
    def __init__(self, release, read):
        self._cluster = cluster = release.cluster
        self._server = server = cluster.inside(ThreadingHTTPServer, ("127.0.0.1", 0), Handler)
        server.release, server.read = release, read
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cluster.folder / "cert.pem", cluster.folder / "key.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        where = {"name": "adapter", "namespace": release.namespace}
        cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": where,
                "spec": {"type": "ExternalName", "externalName": "localhost"},
            },
            {
                "apiVersion": "apiregistration.k8s.io/v1",
                "kind": "APIService",
                "metadata": {"name": f"{VERSION}.{GROUP}"},
                "spec": {
                    "group": GROUP,
                    "version": VERSION,
                    "service": {**where, "port": server.server_port},
                    "insecureSkipTLSVerify": True,
                    "groupPriorityMinimum": 100,
                    "versionPriority": 100,
                },
            },
        )

    def close(self):
        self._cluster.run("kubectl", "delete", "apiservice", f"{VERSION}.{GROUP}")
        self._server.shutdown()
        self._server.server_close()
