"""A record of what really happened, kept apart from the store that is under test."""

import json
import os
import threading
import time
from collections import defaultdict
from types import SimpleNamespace


class Journal:
    """One line for each entry, in one append, timed by the monotonic clock that all processes share."""

    def __init__(self, path):
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        self._offset = 0
        self._entries = defaultdict(list)
        self._mutex = threading.Lock()

    def note(self, kind, **fields):
        entry = {"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields}
        os.write(self._descriptor, json.dumps(entry).encode() + b"\n")

    def note_start(self, run, number, **fields):
        due = run.due_at.timestamp()
        self.note("start", run=run.id, hook=run.hook, number=number, due=due, attempt=run.attempt, **fields)

    def find(self, kind, **wanted):
        with self._mutex:
            news = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._offset, self._offset)
            news = news[: news.rfind(b"\n") + 1]
            self._offset += len(news)
            for line in news.splitlines():
                entry = SimpleNamespace(**json.loads(line))
                self._entries[entry.kind].append(entry)
            entries = self._entries[kind].copy()
        for name, value in wanted.items():
            entries = [entry for entry in entries if getattr(entry, name) == value]
        return entries

    def close(self):
        os.close(self._descriptor)
