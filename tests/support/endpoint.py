"""A real `hookcron serve`, and requests to it."""

import os
import sys

import urllib3

from tests.support.processes import ROOT, Process
from tests.support.servers.base import Server

TOKEN = "the-endpoint's-s3cret"


def post(url, token=TOKEN, **fields):
    """Return the status and the JSON of the answer to a form."""
    with urllib3.PoolManager(retries=False, timeout=60) as client:
        headers = {"Authorization": f"Bearer {token}"}
        answer = client.request("POST", url, fields=fields, headers=headers, encode_multipart=False)
    return answer.status, answer.json()


class Endpoint(Server):
    """Serves an app with no hooks, by default on a SQLite store of its own, which outlasts a restart."""

    name = "endpoint"

    def __init__(self, store_url=""):
        super().__init__()
        self.store_url = store_url

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def _find(self):
        return sys.executable

    def _prepare(self):
        self.store_url = self.store_url or f"sqlite:///{self.directory}/endpoint.db"
        (self.directory / "site_app.py").write_text("from scheduler import Scheduler\ncron = Scheduler()\n")

    def _command(self):
        return [self.program, "-m", "scheduler", "--app", "site_app", "serve", "--port", self.port]

    def _ready(self):
        return super()._ready() and "serving on" in self.process.output()

    def _launch(self, argv, log):
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        env = {**os.environ, "PYTHONPATH": path, "HOOKCRON_TOKEN": TOKEN, "HOOKCRON_URL": self.store_url}
        return Process(argv, self.directory / log, cwd=self.directory, env=env)
