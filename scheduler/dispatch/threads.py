"""The threads that call claimed runs. They also make the commits, one thread at a time.

A thread that has ended a run first takes another that is claimed and not yet started. Only when there is none does
it commit, for all runs that have ended. So a lone run is finished by its own thread with no hand-over, and many
short runs share a commit without ever waiting for one another.

No executor: those refuse work during interpreter shutdown, and keep a retiring web worker alive.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from scheduler.system.forks import start_thread

T = TypeVar("T")

_IDLE_SECONDS = 0.25


class Threads(Generic[T]):
    def __init__(self, step: Callable[[], tuple[Sequence[T], float]], call: Callable[[T], None]) -> None:
        """``step`` commits. It returns the runs that it claimed, and when to call it again. Neither may raise."""
        self._step = step
        self._call = call
        self._mutex = threading.Lock()
        self._work_came = threading.Condition(self._mutex)
        self._claimed: deque[T] = deque()
        self._step_at = math.inf  # on the monotonic clock
        self._in_step = False
        self._idle = 0
        self._waking = False  # A thread is on its way, and will wake the next if need be.
        self._pid = os.getpid()

    def request_step(self) -> bool:
        """Has a thread call ``step``, and then ``call`` for what it claimed. False if none could be started."""
        with self._mutex:
            self._step_at = 0
            return self._in_step or self._wake_one()

    def _wake_one(self) -> bool:
        if not self._waking:
            if self._idle:
                self._work_came.notify()
            else:
                try:
                    start_thread("worker", self._work)
                except RuntimeError:
                    return False  # What is claimed waits for one of the threads that there are.
            self._waking = True
        return True

    def _work(self) -> None:
        mutex = self._mutex
        mutex.acquire()
        self._waking = False
        while os.getpid() == self._pid:  # Under gevent this is a greenlet, which lives on in a forked child.
            if self._claimed:
                run = self._claimed.popleft()
                if self._claimed or (self._step_at != math.inf and not self._in_step):
                    self._wake_one()
                mutex.release()
                self._call(run)
                mutex.acquire()
                self._step_at = 0
            elif not self._in_step and self._step_at <= time.monotonic():
                self._in_step, self._step_at = True, math.inf
                mutex.release()
                claimed, again_at = self._step()
                mutex.acquire()
                self._in_step, self._step_at = False, min(self._step_at, again_at)
                self._claimed += claimed
            elif not self._wait_for_work():
                break
        mutex.release()

    def _wait_for_work(self) -> bool:
        """False if this thread is no longer needed."""
        seconds = _IDLE_SECONDS if self._in_step else min(_IDLE_SECONDS, self._step_at - time.monotonic())
        self._idle += 1
        woken = self._work_came.wait(seconds)
        self._idle -= 1
        self._waking = False
        return woken or bool(self._claimed) or (self._step_at != math.inf and not self._in_step)
