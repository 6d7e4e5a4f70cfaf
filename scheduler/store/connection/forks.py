"""What a forked child does with its parent's connections.

A socket left open in a child keeps the parent's lock alive after the parent is killed, and closing it the
driver's way would end the parent's connection. So the child puts /dev/null in its place.

SQLite keeps one record of its file locks per process, which a child inherits without the locks. So the
child closes the inherited connections before it opens its own; that is safe only between transactions.
"""

import os
import threading
import weakref
from typing import Any

import sqlalchemy as sa

from scheduler.store.connection.session import OwnSession
from scheduler.store.dialects import Dialect
from scheduler.system.platforms import at_fork

_QUIET_SECONDS = 0.5


class Pool:
    """One process's engine, and all the connections that it has open."""

    def __init__(self, engine: sa.Engine, dialect: Dialect) -> None:
        self.engine = engine
        self._dialect = dialect
        self._pid = os.getpid()
        self._open: set[Any] = set()
        self._sessions: weakref.WeakValueDictionary[int, OwnSession] = weakref.WeakValueDictionary()
        self._paused: dict[int, list[OwnSession]] = {}  # By thread, since several may fork at once.
        self._forks = 0
        sa.event.listen(engine, "do_connect", self._connect)
        sa.event.listen(engine, "connect", lambda raw, record: self._note(raw), insert=True)
        sa.event.listen(engine, "connect", self._prepare)
        sa.event.listen(engine, "close", lambda raw, record: self._open.discard(raw))
        _pools[id(self)] = self

    def track(self, session: OwnSession) -> OwnSession:
        self._sessions[id(session)] = session
        return session

    def _connect(self, driver: sa.Dialect, record: Any, args: Any, options: Any) -> Any:
        while True:
            forks = self._forks
            raw = self._dialect.connect(driver, args, options)
            self._open.add(raw)
            if forks == self._forks:
                return raw
            # A child that was forked meanwhile has this socket and does not know it.
            self._open.discard(raw)
            raw.close()

    def _note(self, raw: Any) -> None:
        self._open.add(raw)
        self._dialect.descriptor(raw)  # While it is idle, for a dialect that must remember the answer.

    def _prepare(self, raw: Any, record: Any) -> None:
        try:
            self._dialect.prepare(raw)
        except BaseException:
            self._open.discard(raw)  # SQLAlchemy drops it without a close event.
            raise

    def disown(self) -> None:
        """In a child, before its first use of the database."""
        self._drop_sockets()
        if not self._dialect.is_server:
            for raw in [raw for raw in self._open if not raw.in_transaction]:
                self._open.discard(raw)
                raw.close()

    def _drop_sockets(self) -> None:
        if not self._dialect.is_server or self._pid == 0:
            return
        self._pid = 0
        with open(os.devnull, "r+b") as nothing:
            for raw in list(self._open):
                descriptor = self._dialect.descriptor(raw)
                if descriptor is not None:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def _before_fork(self) -> None:
        self._forks += 1
        if not self._dialect.is_server and self._pid == os.getpid():
            sessions = [reference() for reference in self._sessions.valuerefs()]
            paused = [s for s in sessions if s and s.mutex.acquire(timeout=_QUIET_SECONDS)]
            self._paused[threading.get_ident()] = paused

    def _after_fork(self) -> None:
        self._forks += 1
        for session in self._paused.pop(threading.get_ident(), ()):
            session.mutex.release()


_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def _each_pool(step: Any) -> Any:
    return lambda: [step(pool) for reference in _pools.valuerefs() if (pool := reference())]


at_fork(
    before=_each_pool(Pool._before_fork),
    after_in_parent=_each_pool(Pool._after_fork),
    after_in_child=_each_pool(Pool._drop_sockets),
)
