"""What the web workers of one host tell each other about their children, in a temporary file."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import psutil

from scheduler.errors import ConfigurationError
from scheduler.system.platforms import try_lock, unlock
from scheduler.web.spawn.command import Command


class Attempt(NamedTuple):
    due_at: int
    children: int


@dataclass
class Record:
    life_path: str
    pid: int = 0  # Of the latest child.
    launched_at: float = 0
    overtaken: int = 0  # How many children in a row were abandoned because they stayed alive but took no lease.
    attempts: dict[str, Attempt] = field(default_factory=dict)

    def tries(self, hook: str, due_at: int) -> int:
        """How many children have been started for this occurrence."""
        tried, children = self.attempts.get(hook, (None, 0))
        return children if tried == due_at else 0

    @contextmanager
    def liveness_file(self) -> Iterator[int]:
        """A locked file for a child to inherit. Unlike a pid, it is not reused and does not linger in a zombie."""
        with suppress(FileNotFoundError):
            os.unlink(self.life_path)  # An earlier child may hold that one still.
        with _own_file(self.life_path) as descriptor:
            try_lock(descriptor)
            yield descriptor

    def child_is_alive(self) -> bool:
        with _own_file(self.life_path) as descriptor:
            # What a job leaves running may have inherited the file, so the pid must agree.
            return not try_lock(descriptor) and psutil.pid_exists(self.pid)


@contextmanager
def open_record(store_id: str, command: Command) -> Iterator[Record | None]:
    """The record, saved afterwards; None while another worker has it."""
    name = hashlib.sha256(json.dumps([store_id, os.geteuid(), command.argv, command.folder]).encode()).hexdigest()
    path = os.path.join(tempfile.gettempdir(), f"hookcron-{name[:24]}")
    with _own_file(f"{path}.json") as descriptor:
        if not try_lock(descriptor):
            yield None
            return
        record = Record(f"{path}.child")
        with suppress(ValueError, TypeError):  # New, or cut short: it is only advice.
            record = Record(**json.loads(os.read(descriptor, os.fstat(descriptor).st_size)))
        before = asdict(record)
        try:
            yield record
        finally:
            if asdict(record) != before:
                os.ftruncate(descriptor, os.pwrite(descriptor, json.dumps(asdict(record)).encode(), 0))
            unlock(descriptor)  # Closing would not do, had the app forked meanwhile.


@contextmanager
def _own_file(path: str) -> Iterator[int]:
    fix = "point TMPDIR at a folder that the web server can write to"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise ConfigurationError(f"spawn='process' cannot open {path} ({error.strerror}): {fix}") from None
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise ConfigurationError(f"{path} belongs to another user: {fix}")
        yield descriptor
    finally:
        os.close(descriptor)
