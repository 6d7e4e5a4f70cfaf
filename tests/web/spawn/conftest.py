"""Real web servers around shop.py, and visitors for them."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.support.processes import ROOT, free_port
from tests.support.waiting import TIMINGS, wait_until

# A loaded machine may keep a worker waiting for longer than the usual short grace.
PATIENT = {"heartbeat": 1, "grace": 5}


def command(kind, port, workers):
    if kind == "uvicorn":
        return [
            sys.executable,
            "-m",
            "uvicorn",
            "shop:asgi",
            f"--port={port}",
            f"--workers={workers}",
            "--no-access-log",
        ]
    if kind == "waitress":
        return [sys.executable, "-m", "waitress", f"--listen=127.0.0.1:{port}", "shop:wsgi"]
    if kind == "granian":
        return [sys.executable, "-m", "granian", "--interface=wsgi", f"--port={port}", "shop:wsgi"]
    if kind == "granian without a lifespan":
        return [sys.executable, "-m", "granian", "--interface=asginl", f"--port={port}", "shop:asgi"]
    if kind == "uwsgi":
        if not shutil.which("uwsgi_python3"):
            pytest.skip("install Debian's uwsgi-core and uwsgi-plugin-python3")
        return [
            "uwsgi_python3",
            "--master",
            "--die-on-term",
            "--need-app",
            "--disable-logging",
            "--module=shop:wsgi",
            f"--http-socket=127.0.0.1:{port}",
            f"--processes={workers}",
            f"--pythonpath={Path(pytest.__file__).parents[1]}",
        ]
    is_asgi = kind in ("asgi", "uvicorn.workers.UvicornWorker")
    return [
        sys.executable,
        "-m",
        "gunicorn",
        "shop:asgi" if is_asgi else "shop:wsgi",
        "--preload",
        f"--bind=127.0.0.1:{port}",
        f"--workers={workers}",
        f"--worker-class={kind}",
        *(["--threads=3"] if kind == "gthread" else []),
    ]


class Shop:
    def __init__(self, process, port, folder):
        self.process, self.port, self.folder = process, port, folder
        self.answers = []  # A status and a body, or an exception.
        self._visitors = []
        self._leave = threading.Event()

    @contextlib.contextmanager
    def open(self, path="/"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path)
            yield connection.getresponse()

    def visit(self):
        try:
            with self.open() as response:
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            return error

    def start_traffic(self, visitors=2):
        def browse():
            while not self._leave.wait(0.03):
                self.answers.append(self.visit())

        self._visitors = [threading.Thread(target=browse, daemon=True) for _ in range(visitors)]
        for visitor in self._visitors:
            visitor.start()

    def stop_traffic(self):
        self._leave.set()
        for visitor in self._visitors:
            visitor.join()

    def failures(self):
        return [answer for answer in self.answers if not isinstance(answer, tuple) or answer[0] != 200]

    def workers(self):
        return {int(answer[1]) for answer in self.answers.copy() if isinstance(answer, tuple) and answer[1].isdigit()}

    def wait_for_visits(self, more):
        goal = len(self.answers) + more
        wait_until(lambda: len(self.answers) >= goal)

    def journal(self, *kinds):
        path = self.folder / "journal"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [entry for entry in entries if not kinds or entry["what"] in kinds]

    def wait_for(self, what, count=1):
        wait_until(lambda: len(self.journal(what)) >= count, 60, lambda: f"no {what!r} in {self.journal()}")
        return self.journal(what)[count - 1]

    def release(self):
        (self.folder / "release").touch()

    def stop(self):
        self.stop_traffic()
        self.process.send_signal(signal.SIGTERM)
        self.process.wait(60)


def processes_in(folder):
    """Detached children are in no process group of ours, but they all work in the test's own folder."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cwd").readlink() == folder and int(entry.name) != os.getpid():
                found.append(int(entry.name))
    return found


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "site").mkdir()
    yield tmp_path / "site"
    for pid in processes_in(tmp_path / "site"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def shop_env(folder):
    """`shop_env(url, ...)` gives the variables for shop.py, which is in the folder. Keywords are as for `serve`."""
    shutil.copy(ROOT / "tests/web/spawn/shop.py", folder)

    def variables(url, every=None, scheduler=None, **options):
        return {
            "SHOP_SCHEDULER": json.dumps({"url": url, **TIMINGS, **(scheduler or {})}),
            "SHOP_MIDDLEWARE": json.dumps({"interval": 0.1, **options}),
            "SHOP_EVERY": json.dumps(every),
            "TMPDIR": folder,
            "XDG_RUNTIME_DIR": folder,
        }

    return variables


@pytest.fixture
def serve(spawn, folder, shop_env):
    """`serve(kind, url, ...)` returns a Shop that answers. Other keywords are the middleware's."""
    shops = []

    def start(kind, url, *arguments, workers=2, env=None, **options):
        port, variables = free_port(), shop_env(url, **options)
        process = spawn([*command(kind, port, workers), *arguments], env={**variables, **(env or {})}, cwd=folder)
        shops.append(shop := Shop(process, port, folder))
        wait_until(lambda: process.poll() is not None or isinstance(shop.visit(), tuple), 90, process.output)
        assert process.poll() is None, process.output()
        return shop

    yield start
    for shop in shops:
        shop.process.kill_group()
        shop.stop_traffic()
