"""The racers: web workers with their visitors, and one ``hookcron tick`` after another."""

import http.client
import itertools
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = "examples.race.site"
SERVER = "waitress" if sys.platform == "win32" else "gunicorn"
WORKERS = 4
VISITORS = 4
TICKERS = 2


@dataclass
class TriggerCounts:
    visits: list = field(default_factory=list)  # Each HTTP status, or the error in its place.
    ticks: list = field(default_factory=list)  # Each exit status.


@contextmanager
def racing(log):
    """Triggers from all sides until the block ends. Gives their tally."""
    tally, over = TriggerCounts(), threading.Event()

    def visit(ports):
        while not over.wait(0.05):
            tally.visits.append(_get(next(ports)))

    def tick():
        while not over.is_set():
            tally.ticks.append(_start("tick", log, "scheduler", "--app", SITE, "tick").wait())

    with (_waitress if SERVER == "waitress" else _gunicorn)(log) as ports:
        threads = [threading.Thread(target=visit, args=[itertools.cycle(ports)]) for _ in range(VISITORS)]
        threads += [threading.Thread(target=tick) for _ in range(TICKERS)]
        try:
            _get(ports[0])  # The race starts when the site is up.
            for thread in threads:
                thread.start()
            yield tally
        finally:
            over.set()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()


@contextmanager
def _gunicorn(log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        arguments = ["--preload", f"--workers={WORKERS}", f"--bind=fd://{descriptor}", f"{SITE}:app"]
        server = _start("web", log, "gunicorn", *arguments, pass_fds=[descriptor])
    with server:
        try:
            yield [port]
        finally:
            server.terminate()


@contextmanager
def _waitress(log):
    """Each worker is a server with a port of its own."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(_start("web", log, "examples.race.windows_worker", **pipes)) for _ in range(WORKERS)
        ]
        yield [int(worker.stdout.readline()) for worker in workers]


def _start(trigger, log, *arguments, **options):
    variables = {**os.environ, "RACE_TRIGGER": trigger}
    options = {"stdout": log, "stderr": log, **options}
    return subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=variables, **options)


def _get(port):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/")
            return connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return error
