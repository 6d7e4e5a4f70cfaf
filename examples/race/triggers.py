"""The racers: gunicorn with its visitors, and one ``hookcron tick`` after another."""

import http.client
import os
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = "examples.race.site"
WORKERS = 4
VISITORS = 4
TICKERS = 2


@dataclass
class RunStat:
    visits: list = field(default_factory=list)  # Each HTTP status, or the error in its place.
    ticks: list = field(default_factory=list)  # Each exit status.


@contextmanager
def racing(log):
    """Triggers from all sides until the block ends. Gives their tally."""
    tally, over = RunStat(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        arguments = ["--preload", f"--workers={WORKERS}", f"--bind=fd://{descriptor}", f"{SITE}:app"]
        server = _start("web", log, "gunicorn", *arguments, pass_fds=[descriptor])

    def visit():
        while not over.wait(0.05):
            tally.visits.append(_get(port))

    def tick():
        while not over.is_set():
            tally.ticks.append(_start("tick", log, "scheduler", "--app", SITE, "tick").wait())

    threads = [threading.Thread(target=racer) for racer in [visit] * VISITORS + [tick] * TICKERS]
    try:
        _get(port)  # The race starts when the site is up.
        for thread in threads:
            thread.start()
        yield tally
    finally:
        over.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        server.terminate()
        server.wait()


def _start(trigger, log, *arguments, **options):
    variables = {**os.environ, "RACE_TRIGGER": trigger}
    return subprocess.Popen(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=variables, stdout=log, stderr=log, **options
    )


def _get(port):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/")
            return connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return error
