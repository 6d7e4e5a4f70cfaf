"""What a callback starts: work in pools, and processes. A run that is cut short must leave none of it behind.

Python has no hook that tells whose a process or a piece of pooled work is, so the first run wraps the standard
library's ways to start one. Outside a run, a wrapper only passes the call on.
"""

import os
import secrets
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import wraps
from typing import Any
from weakref import WeakSet

from scheduler.execution.process import warden
from scheduler.system.forks import python_executable, threads_are_greenlets
from scheduler.system.logs import logger
from scheduler.system.platforms import at_fork

OWNER: ContextVar["Offspring | None"] = ContextVar("hookcron_offspring", default=None)

_POLL_SECONDS = 0.02
_ENV_POSITION = 10  # among Popen's arguments
_unwrapped = threading.Lock()  # Taken for good by the first run.
_wrapped = threading.Event()


class Offspring:
    """One run's. Its first process starts a warden, which kills them all if this process ends before the run does."""

    cut_short = False  # Its ``await`` was cancelled, which stops nothing that it was waiting for.
    _closed = False
    _warden: "_Warden | None" = None

    def __init__(self, keep_open: Sequence[int]) -> None:
        """Call it in the run's thread. Nobody takes this process for dead while the warden has ``keep_open``."""
        if not _wrapped.is_set():
            _wrap_standard_library()
        self._keep_open = keep_open
        self._pid, self._thread, self._began = os.getpid(), threading.get_native_id(), time.monotonic()
        self._mutex = threading.Lock()
        self._work: set[Future[Any]] = set()

    def close(self, grace: float) -> None:
        """As the run ends. A callback that was not cut short may leave things in the background on purpose."""
        while self.cut_short and self._work:
            time.sleep(_POLL_SECONDS)
        with self._mutex:
            self._closed = True
        if self._warden is not None:
            try:
                if self.cut_short:  # Only now, or a thread would take its program's death for the end of its work.
                    self._warden.end_programs(grace / 2)
            finally:
                self._warden.dismiss()

    def look(self) -> None:
        """Finds what the run's thread has started past the wrappers, as a C library does."""
        for pid in () if threads_are_greenlets() else warden.new_children(self._thread, self._began):
            self.add_process(pid)

    def add_work(self, work: Future[Any]) -> None:
        self._work.add(work)
        work.add_done_callback(self._work.discard)

    def add_process(self, pid: int) -> None:
        if (watching := self.warden()) is not None:
            watching.tell(pid)

    def warden(self) -> "_Warden | None":
        """Call it before a process is started. None if there can be no warden."""
        with self._mutex:
            if self._warden is None and not self._closed and hasattr(os, "fork"):
                try:
                    self._warden = Context().run(_Warden, self._keep_open)
                except OSError as error:
                    logger.warning("a run's program would outlive a crash of this process: %s", error)
            return None if self._closed else self._warden

    def add_this_fork(self) -> None:
        """In the child, where the mutex may be held for good."""
        if self._warden is not None and not self._closed:
            self._warden.tell(os.getpid())
            os.environ[warden.MARK] = self._warden.mark

    def is_open(self) -> bool:
        return not self._closed and self._pid == os.getpid()


class _Warden:
    """Our end of process/warden.py."""

    def __init__(self, keep_open: Sequence[int]) -> None:
        self.mark = secrets.token_hex(16)
        self.programs: WeakSet[subprocess.Popen[Any]] = WeakSet()
        self._process = subprocess.Popen(
            [python_executable(), "-S", "-P", warden.__file__, str(os.getpid()), self.mark, warden.import_path()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=keep_open,
            start_new_session=True,  # So that it outlives a kill of our process group.
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)
        self._told = {self._process.pid}

    def marked(self, env: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {**(os.environ if env is None else env), warden.MARK: self.mark}

    def tell(self, pid: int) -> None:
        if pid not in self._told:
            self._told.add(pid)
            with suppress(OSError, ValueError):  # It is killed or dismissed.
                os.write(self._pipe.fileno(), b"%d\n" % pid)

    def end_programs(self, grace: float) -> None:
        """Not the processes of a pool, which others may share."""
        warden.end(self.mark, [each.pid for each in self.programs if each.returncode is None], grace)

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()


def _owner() -> Offspring | None:
    owner = OWNER.get()
    return owner if owner is not None and owner.is_open() else None


def _wrap_standard_library() -> None:
    if not _unwrapped.acquire(blocking=False):
        _wrapped.wait(5)
        return
    try:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing.process import BaseProcess

        _wrap(ThreadPoolExecutor, "submit", _submit_to_threads)
        _wrap(ProcessPoolExecutor, "submit", _submit_to_processes)
        if hasattr(os, "fork"):
            if isinstance(subprocess.Popen, type):  # The app's tests may have put a mock there.
                _wrap(subprocess.Popen, "__init__", _popen)
            _wrap(BaseProcess, "start", _start_process)
            _wrap(os, "system", _system)
            _wrap(os, "posix_spawn", _posix_spawn)
            _wrap(os, "posix_spawnp", _posix_spawn)
            at_fork(before=_before_fork, after_in_parent=lambda: None, after_in_child=_after_fork)
    finally:
        _wrapped.set()


def _wrap(holder: object, name: str, in_run: Callable[..., Any]) -> None:
    if (original := getattr(holder, name, None)) is None:
        return

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        owner = _owner()
        return original(*args, **kwargs) if owner is None else in_run(owner, original, *args, **kwargs)

    setattr(holder, name, wrapper)


def _submit_to_threads(owner: Offspring, submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def as_owner(*args: Any, **kwargs: Any) -> Any:
        token = OWNER.set(owner)
        try:
            return function(*args, **kwargs)
        finally:
            OWNER.reset(token)

    # A subclass may pickle the function.
    owner.add_work(work := submit(pool, as_owner if type(pool) is ThreadPoolExecutor else function, *args, **kwargs))
    return work


def _submit_to_processes(owner: Offspring, submit: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The pool may be older than the run. Once this process has gone, it is of use to nobody."""
    owner.add_work(work := submit(pool, *args, **kwargs))
    for pid in list(getattr(pool, "_processes", None) or ()):  # tests/test_private_names.py checks the name.
        owner.add_process(pid)
    return work


def _popen(owner: Offspring, init: Any, program: Any, /, *args: Any, **kwargs: Any) -> None:
    if (watching := owner.warden()) is not None and len(args) <= _ENV_POSITION:
        kwargs["env"] = watching.marked(kwargs.get("env"))
    init(program, *args, **kwargs)
    if watching is not None:
        watching.programs.add(program)
        watching.tell(program.pid)


def _start_process(owner: Offspring, start: Any, process: Any) -> None:
    owner.warden()
    start(process)
    owner.add_process(process.pid)


def _system(owner: Offspring, system: Any, command: Any) -> Any:
    if (watching := owner.warden()) is not None:
        command = f"export {warden.MARK}={watching.mark}; exec /bin/sh -c {shlex.quote(os.fsdecode(command))} sh"
    return system(command)


def _posix_spawn(owner: Offspring, spawn: Any, path: Any, argv: Any, env: Any, /, **options: Any) -> Any:
    watching = owner.warden()
    owner.add_process(pid := spawn(path, argv, env if watching is None else watching.marked(env), **options))
    return pid


def _before_fork() -> None:
    if (owner := _owner()) is not None:
        owner.warden()


def _after_fork() -> None:
    if (owner := OWNER.get()) is not None:
        OWNER.set(None)
        owner.add_this_fork()
