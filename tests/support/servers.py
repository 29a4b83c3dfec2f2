"""Real Redis, Prometheus and Alertmanager on loopback, with the configuration that ships."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import redis
import yaml

from tests.support.outside import program

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(check, seconds=60):
    """The first true value of `check`, whose server may not be listening yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, redis.ConnectionError):
            if value := check():
                return value
        time.sleep(0.1)
    raise TimeoutError(f"not true within {seconds} s")


@contextmanager
def running(*command, **options):
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


class RedisServer:
    """It saves only when told to, so a restart loses everything since."""

    def __init__(self, folder):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.url)
        self._command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
        self._command += ["--dir", folder, "--save", ""]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self.client.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def events(self, stream="events"):
        entries = self.client.xrange(f"checkengine:{stream}")
        return [json.loads(fields[b"event"]) for _, fields in entries]

    def ids(self):
        return [event["id"] for event in self.events()]


@contextmanager
def webhook():
    """A URL, and the list of alerts that reach it."""
    alerts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            alerts.extend(json.loads(body)["alerts"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", alerts
        finally:
            server.shutdown()


@contextmanager
def monitoring(folder, replica_urls, webhook_url):
    """Yields a PromQL function. Only addresses and the scrape interval differ from Compose's."""
    prometheus, alertmanager = (f"127.0.0.1:{free_port()}" for _ in range(2))
    routing = yaml.safe_load((DOCKER / "alertmanager/alertmanager.yml").read_text())
    for receiver in routing["receivers"]:
        receiver["webhook_configs"] = [{"url": webhook_url}]
    (folder / "alertmanager.yml").write_text(yaml.safe_dump(routing))

    config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["global"]["external_labels"]["checkengine_url"] = replica_urls[0]
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager]}]
    targets = [url.removeprefix("http://") for url in replica_urls]
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def query(expression):
        answer = client.get("/api/v1/query", params={"query": expression})
        assert answer.is_success, answer.text
        return answer.json()["data"]["result"]

    with (
        running(
            program("prometheus-alertmanager"),
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/alertmanager",
            f"--web.listen-address={alertmanager}",
            "--cluster.listen-address=",
        ),
        running(
            program("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/prometheus",
            f"--web.listen-address={prometheus}",
        ),
        httpx.Client(base_url=f"http://{prometheus}", timeout=30) as client,
    ):
        eventually(lambda: client.get("/-/ready").is_success)
        yield query
