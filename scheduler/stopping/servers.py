"""All that hookcron knows of gunicorn and uvicorn that they do not document.

Where a name is missing, the server counts as unknown, and its runs are waited for as the process exits.
"""

import asyncio
import inspect
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from scheduler.system.signals import set_handler

# A worker that is finishing its runs renews its sign of life twice a second.
_STALE_SECONDS = 5


class Worker(Protocol):
    """This process, as the servers' stand-ins see it."""

    def begin(self, cause: str, *, hurry: bool = False, only_served: bool = False) -> None: ...

    def wait(self) -> None: ...

    def cut_off(self) -> None: ...

    def may_recycle(self, leave: Callable[[], object]) -> bool: ...


class Gunicorn:
    def __init__(self, theirs: Any, ours: Worker) -> None:
        self._theirs = theirs
        self._ours = ours
        self._was_told = False
        self._finishing = Path(theirs.cfg.worker_tmp_dir or tempfile.gettempdir(), f"hookcron-gunicorn-{theirs.ppid}")
        # The first thing that a worker does once it has left its loop. Python is not yet exiting.
        self._close_heartbeat, theirs.tmp.close = theirs.tmp.close, self._finish
        self._before("worker_int", "SIGINT or SIGQUIT")
        self._before("worker_abort", "SIGABRT")
        theirs.max_requests = _RequestLimit(theirs.max_requests, ours, lambda: os.kill(os.getpid(), signal.SIGTERM))

    @classmethod
    def find(cls, ours: Worker) -> "Gunicorn | None":
        theirs = _instance("gunicorn.workers.base", "Worker", signal.valid_signals())
        names = ("alive", "max_requests", "notify", "pid", "ppid", "sockets", "tmp", "cfg")
        return cls(theirs, ours) if all(hasattr(theirs, name) for name in names) else None

    def look(self) -> None:
        """A worker with a slow request in hand leaves its loop long after the signal."""
        if not (self._theirs.alive or self._was_told):
            self._was_told = True
            self._ours.begin("SIGTERM")

    def keep_alive(self) -> None:
        """After a reload, the master leaves an old worker alone for as long as it shows life.

        It also counts that worker, and so may not replace a new one that has died. Then we let it time us out.
        """
        with suppress(OSError, ValueError):
            if _has_younger_sibling():
                self._theirs.notify()
                self._finishing.touch()

    def would_replace(self) -> bool:
        """Not while an old worker is finishing its runs, since the master still counts that one."""
        with suppress(OSError):
            return time.time() - self._finishing.stat().st_mtime > _STALE_SECONDS
        return True

    def _before(self, hook: str, cause: str) -> None:
        usual = getattr(self._theirs.cfg, hook)

        def begin(worker: Any) -> None:
            self._was_told = True
            self._ours.begin(cause, hurry=True)
            usual(worker)

        self._theirs.cfg.set(hook, begin)

    def _finish(self) -> None:
        try:
            if os.getpid() == self._theirs.pid:  # A forked child that exits comes this way too.
                for listener in self._theirs.sockets:  # With --reuse-port, visitors would queue at ours.
                    with suppress(OSError, AttributeError):
                        listener.close()
                # The master repeats its SIGTERM, and a worker that has closed its event loop no longer handles that.
                if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                    set_handler(signal.SIGTERM, lambda number, frame: None)
                self._theirs.alive = False
                self.look()
                self._ours.wait()
                with suppress(OSError):
                    self._finishing.unlink()
        finally:
            self._close_heartbeat()


class Uvicorn:
    """It waits for its tasks, with the loop running, before it ends the lifespan. One of them waits for the runs."""

    def __init__(self, theirs: Any, ours: Worker) -> None:
        self._theirs = theirs
        self._ours = ours
        self._shut_down, theirs.shutdown = theirs.shutdown, self._finish
        holder = theirs if hasattr(theirs, "limit_max_requests") else theirs.config
        if (limit := getattr(holder, "limit_max_requests", None)) is not None:
            holder.limit_max_requests = _RequestLimit(limit, ours, lambda: None)  # It asks ten times a second.

    @classmethod
    def find(cls, ours: Worker) -> "Uvicorn | None":
        theirs = _instance("uvicorn.server", "Server", [signal.SIGTERM])
        has_names = hasattr(theirs, "shutdown") and hasattr(getattr(theirs, "server_state", None), "tasks")
        return cls(theirs, ours) if has_names else None

    async def _finish(self, *args: Any, **kwargs: Any) -> None:
        numbers = getattr(self._theirs, "_captured_signals", None)
        self._ours.begin(signal.Signals(numbers[0]).name if numbers else "uvicorn", only_served=not numbers)
        tasks, task = self._theirs.server_state.tasks, asyncio.create_task(self._wait())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        try:
            await self._shut_down(*args, **kwargs)
        finally:
            self._ours.cut_off()  # A second Ctrl-C leaves the task waiting.

    async def _wait(self) -> None:
        try:
            await asyncio.to_thread(self._ours.wait)
        finally:
            self._ours.cut_off()  # At --timeout-graceful-shutdown the task is cancelled.


class _RequestLimit(int):
    """Stands in for the number in a server's ``requests >= limit``, which then holds only once the runs have ended."""

    _worker: Worker
    _leave: Callable[[], object]

    def __new__(cls, limit: int, worker: Worker, leave: Callable[[], object]) -> "_RequestLimit":
        self = super().__new__(cls, limit)
        self._worker, self._leave = worker, leave
        return self

    def __le__(self, requests: int) -> bool:
        return requests >= int(self) and self._worker.may_recycle(self._leave)


def _instance(module: str, name: str, signals: Iterable[int]) -> Any:
    """The server's own object: a signal's handler is one of its methods, or it is a caller of ours."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind and next((each for each in _owners(signals) if isinstance(each, kind)), None)


def _owners(signals: Iterable[int]) -> Iterator[object]:
    yield from (getattr(signal.getsignal(number), "__self__", None) for number in signals)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "spawn_worker":
            yield frame.f_locals.get("worker")


def _has_younger_sibling() -> bool:
    import psutil

    try:
        born = psutil.Process().create_time()
        return any(each.create_time() > born for each in psutil.Process(os.getppid()).children())
    except psutil.Error:  # The master may be hidden from its workers' account.
        return True
