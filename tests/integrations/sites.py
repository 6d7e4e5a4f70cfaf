"""Apps in real processes, and a client for them."""

import shutil
import textwrap

import httpx
from sqlalchemy import make_url

from tests.support.drivers import require_mysqlclient
from tests.support.processes import ROOT, free_port
from tests.support.waiting import wait_until

_ENGINES = {"sqlite": "sqlite3", "mysql": "mysql", "postgresql": "postgresql"}


def copy_example(name, folder):
    """Into the folder that processes start in, so that their files stay out of the checkout."""
    leavings = shutil.ignore_patterns("__pycache__", "instance", "*.db*", "*.log")
    shutil.copytree(ROOT / "examples" / name, folder, ignore=leavings, dirs_exist_ok=True)


def append(path, source):
    with path.open("a") as file:
        file.write("\n" + textwrap.dedent(source) + "\n")


def finish(process, status=0):
    assert process.wait(120) == status, process.output()
    return process.output()


def django_database(url, *, pymysql=False):
    """The variables from which the example's settings make DATABASES."""
    url = make_url(url)
    if url.get_backend_name() == "mysql" and not pymysql:
        require_mysqlclient()
    parts = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    return {"DB_ENGINE": _ENGINES[url.get_backend_name()]} | {f"DB_{key}": value for key, value in parts.items()}


class Site:
    def __init__(self, spawn, server, app, *options, env=None):
        port = free_port()
        where = ["--port", port] if server == "uvicorn" else ["--bind", f"127.0.0.1:{port}"]
        self.process = spawn([server, *where, *options, app], env=env)
        self.url = f"http://127.0.0.1:{port}"
        client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, headers={"Connection": "close"})
        self.get, self.post, self.cookies = client.get, client.post, client.cookies
        wait_until(self._answers, 90, self.process.output, interval=0.1)

    def _answers(self):
        assert self.process.poll() is None, self.process.output()
        try:
            return self.get("/favicon.ico")
        except httpx.TransportError:
            return None

    def wait_for(self, path, condition):
        """Visits the page, which is a trigger too, until its JSON meets the condition. Returns the JSON."""
        seen = []

        def met():
            seen.append(self.get(path).json())
            return condition(seen[-1])

        wait_until(met, 60, lambda: f"{seen[-1]}\n{self.process.output()}", interval=0.1)
        return seen[-1]
