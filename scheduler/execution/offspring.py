"""What a callback starts: work in pools, and processes, also through threads of its own. A run that is cut short must
leave none of it behind.

Python has no hook that tells whose a process or a piece of pooled work is, so the first run wraps the standard
library's ways to start one. Outside a run, a wrapper only passes the call on.
"""

import inspect
import os
import secrets
import shlex
import socket
import subprocess
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial, wraps
from itertools import takewhile
from types import MethodType
from typing import Any
from weakref import WeakSet

from scheduler.execution.process import warden
from scheduler.system.forks import PerProcess, python_executable, threads_are_greenlets
from scheduler.system.logs import logger
from scheduler.system.platforms import at_fork

OWNER: ContextVar["Offspring | None"] = ContextVar("hookcron_offspring", default=None)

_POLL_SECONDS = 0.02
_ENV_POSITION = 10  # among Popen's arguments
_unwrapped = threading.Lock()  # Taken for good by the first run.
_wrapped = threading.Event()


class Offspring:
    """One run's. The warden is told of its processes, and kills them if this process ends before the run does."""

    cut_short = False  # Its ``await`` was cancelled, which stops nothing that it was waiting for.
    _closed = False
    mark = ""  # Set once it starts a process.
    _of_threads: "Offspring | None" = None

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
        if self._of_threads is not None:
            self._of_threads.close(grace)
        if self.mark:
            try:
                # Only now, or a thread would take its program's death for the end of its work. Not the processes
                # of a pool, which others may share.
                if self.cut_short:
                    warden.end(self.mark, [each.pid for each in self.programs if each.returncode is None], grace / 2)
            finally:
                self._warden.tell(self.mark, warden.FINISHED)

    def of_threads(self) -> "Offspring | None":
        """What the callback's own threads start. It is never cut short, since they go on, and may work for others."""
        with self._mutex:
            if self._of_threads is None and not self._closed:
                self._of_threads = Offspring(self._keep_open)
            return self._of_threads

    def look(self) -> None:
        """Finds what the run's thread has started past the wrappers, as a C library does."""
        for pid in () if threads_are_greenlets() else warden.new_children(self._thread, self._began):
            if pid not in _wardens.get().recent:  # Linux dates a process too roughly to tell it from the last run's.
                self.add_process(pid)

    def add_work(self, work: Future[Any]) -> None:
        self._work.add(work)
        work.add_done_callback(self._work.discard)

    def add_process(self, pid: int = warden.BEGUN) -> None:
        """Call it also before a process is started, with no pid."""
        with self._mutex:
            if self._closed or not hasattr(os, "fork"):
                return
            if not self.mark:
                self.programs: WeakSet[subprocess.Popen[Any]] = WeakSet()
                self._told: set[int] = set()
                self._warden, self.mark = _wardens.get(), secrets.token_hex(16)
            if pid not in self._told:
                self._warden.tell(self.mark, pid, () if self._told else self._keep_open)
                self._told.add(pid)

    def add_this_fork(self) -> None:
        """In the child, where the mutexes may be held for good."""
        if self.mark and not self._closed:
            os.environ[warden.MARK] = self.mark
            with suppress(OSError):
                self._warden.send(self.mark, os.getpid())

    def marked(self, env: Mapping[Any, Any] | None) -> dict[Any, Any]:
        """The environment for a program that is about to be started."""
        self.add_process()
        return {**(_inherited_environment() if env is None else env), warden.MARK: self.mark}

    def is_open(self) -> bool:
        return not self._closed and self._pid == os.getpid()


class _Warden:
    """Our end of process/warden.py. That is started when a run needs it, and leaves once it has been idle a while."""

    def __init__(self) -> None:
        self.recent: deque[int] = deque(maxlen=1000)  # The last pids that it was told.
        self._channel: socket.socket | None = None
        self._mutex = threading.Lock()

    def tell(self, mark: str, pid: int, descriptors: Sequence[int] = ()) -> None:
        self.recent.append(pid)
        with self._mutex:
            try:
                try:
                    self.send(mark, pid, descriptors)
                except ConnectionError:
                    Context().run(self._start)
                    self.send(mark, pid, descriptors)
            except OSError as error:
                logger.warning("a run's program would outlive a crash of this process: %s", error)

    def send(self, mark: str, pid: int, descriptors: Sequence[int] = ()) -> None:
        """Descriptors stay open on their way, so the warden need not have read them yet."""
        if self._channel is None:
            raise ConnectionError
        passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        self._channel.sendmsg([warden.MESSAGE.pack(mark.encode(), pid)], passed, getattr(socket, "MSG_NOSIGNAL", 0))

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _start(self) -> None:
        """Not through ``subprocess``, which the app's tests may have mocked."""
        self.close()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)
        argv = [python_executable(), "-S", "-P", warden.__file__, str(os.getpid()), warden.import_path()]
        with theirs, suppress(ChildProcessError):  # The app may reap children itself.
            streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            self.recent.append(pid := os.posix_spawn(argv[0], argv, os.environ, file_actions=streams))
            os.waitpid(pid, 0)


_wardens = PerProcess(_Warden)


def _inherited_environment() -> Mapping[str, str]:
    """``os.environ`` lacks what ``os.putenv`` or a C library has set."""
    try:
        import ctypes

        entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    except (ImportError, OSError, ValueError):
        return os.environ
    pairs = (os.fsdecode(entry).partition("=") for entry in takewhile(lambda entry: entry is not None, entries))
    return {name: value for name, _, value in pairs if name}


def _owner() -> Offspring | None:
    owner = OWNER.get()
    return owner if owner is not None and owner.is_open() else None


def _wrap_standard_library() -> None:
    if not _unwrapped.acquire(blocking=False):
        _wrapped.wait(5)
        return
    try:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing.pool import Pool
        from multiprocessing.process import BaseProcess

        _wrap(threading.Thread, "start", _start_thread)
        _wrap(ThreadPoolExecutor, "submit", _submit_to_threads)
        _wrap(ProcessPoolExecutor, "submit", _submit_to_processes)
        if "anyio" in sys.modules:
            _wrap_anyio()
        if hasattr(os, "fork"):
            # The app's tests may have put a mock in the place of these two.
            if isinstance(subprocess.Popen, type) and subprocess.Popen.__module__.endswith("subprocess"):
                _wrap(subprocess.Popen, "__init__", _popen)
            if inspect.isbuiltin(os.system):
                _wrap(os, "system", _system)
            _wrap(BaseProcess, "start", _start_process)
            for name in ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
                _wrap(Pool, name, _use_pool)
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

    if holder is os:
        wrapper.__module__ = "os"  # Where pickle looks for it, as in pool.map(os.system, commands).
    setattr(holder, name, wrapper)


def _wrap_anyio() -> None:
    """Starlette's ``run_in_threadpool`` uses its threads, which are no executor's."""
    from anyio import to_thread

    run_sync = to_thread.run_sync

    @wraps(run_sync)
    async def wrapper(func: Any, *args: Any, **options: Any) -> Any:
        if (owner := _owner()) is None:
            return await run_sync(func, *args, **options)

        def as_work(*args: Any) -> Any:
            owner.add_work(work := Future[None]())
            try:
                return func(*args)
            finally:
                work.set_result(None)

        return await run_sync(as_work, *args, **options)

    to_thread.run_sync = wrapper  # type: ignore[assignment]


def _call_as(owner: Offspring | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = OWNER.set(owner)
    try:
        return function(*args, **kwargs)
    finally:
        OWNER.reset(token)


def _start_thread(owner: Offspring, start: Any, thread: Any) -> None:
    run, heir = thread.run, owner.of_threads()

    def run_as_heir(thread: Any) -> None:
        vars(thread).pop("run", None)  # The cycle would keep the thread's data.
        _call_as(heir, run)

    thread.run = MethodType(run_as_heir, thread)  # Sentry's wrapper expects a method.
    start(thread)


def _submit_to_threads(owner: Offspring, submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The work is the run's. A thread that the pool starts for it is not, since it goes on to serve others."""
    if type(pool) is ThreadPoolExecutor:  # A subclass may pickle the function.
        function = partial(_call_as, owner, function)
    owner.add_work(work := _call_as(None, submit, pool, function, *args, **kwargs))
    return work


def _submit_to_processes(owner: Offspring, submit: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The pool may be older than the run. Once this process has gone, it is of use to nobody."""
    owner.add_work(work := submit(pool, *args, **kwargs))
    for pid in list(getattr(pool, "_processes", None) or ()):  # tests/test_private_names.py checks the name.
        owner.add_process(pid)
    return work


def _use_pool(owner: Offspring, method: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As ``_submit_to_processes``, for ``multiprocessing.Pool``. The members of its ThreadPool have no pid."""
    for member in list(getattr(pool, "_pool", ())):  # tests/test_private_names.py checks the name.
        if pid := getattr(member, "pid", None):
            owner.add_process(pid)
    return method(pool, *args, **kwargs)


def _popen(owner: Offspring, init: Any, program: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) <= _ENV_POSITION:
        kwargs["env"] = owner.marked(kwargs.get("env"))
    init(program, *args, **kwargs)
    owner.add_process(program.pid)
    if owner.mark:
        owner.programs.add(program)


def _start_process(owner: Offspring, start: Any, process: Any) -> None:
    owner.add_process()
    start(process)
    owner.add_process(process.pid)


def _system(owner: Offspring, system: Any, command: Any) -> Any:
    owner.add_process()
    return system(f"export {warden.MARK}={owner.mark}; exec /bin/sh -c {shlex.quote(os.fsdecode(command))} sh")


def _posix_spawn(owner: Offspring, spawn: Any, path: Any, argv: Any, env: Any, /, **options: Any) -> Any:
    owner.add_process(pid := spawn(path, argv, owner.marked(env), **options))
    return pid


def _before_fork() -> None:
    if (owner := _owner()) is not None:
        owner.add_process()


def _after_fork() -> None:
    if (owner := OWNER.get()) is not None:
        OWNER.set(None)
        owner.add_this_fork()
    for inherited in _wardens.inherited():  # The warden learns of its worker's end when the channel closes.
        inherited.close()
