"""Durable stores to measure on, and figures as the median of interleaved rounds."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.servers import MariaDB, MySQL, PostgreSQL

_SERVERS = {"MariaDB": MariaDB, "MySQL": MySQL, "PostgreSQL": PostgreSQL}
STORES = ("SQLite", *_SERVERS)


@contextlib.contextmanager
def databases(store):
    """Yields a function that returns the URL of a new database. Only this store's server is running."""
    if store == "SQLite":
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            yield lambda: f"sqlite:///{Path(tempfile.mkdtemp(dir=folder))}/store.db"
    else:
        with _SERVERS[store](durable=True) as server:
            yield server.create_database


def interleave(rounds, measures):
    """Takes each measure once a round, so that a slow spell of the machine falls on all alike."""
    figures = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            figures[name].append(measure())
    return figures


def seconds(work, times=1):
    began = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - began) / times


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def spread(values, scale=1):
    """The median, then the least and the most."""
    middle = statistics.median(values) * scale
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    text = f"{middle:,.{digits}f}"
    return text if len(values) == 1 else f"{text} ({min(values) * scale:,.{digits}f}-{max(values) * scale:,.{digits}f})"


def ratio(values, others):
    return f"{statistics.median(values) / statistics.median(others):.2f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
