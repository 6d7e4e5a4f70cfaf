"""A bounded set of threads, and the tasks that wait their turn for one.

No executor: those refuse work during interpreter shutdown, and keep a retiring web worker alive.
"""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from scheduler.dispatch.passes import Pass, Task
from scheduler.errors import SchedulerError
from scheduler.process import start_thread


class Workers:
    def __init__(self, threads: int, serve: Callable[[Task], bool]) -> None:
        """``serve`` returns True if the task gave way with work left."""
        self._threads = threads
        self._serve = serve
        self._changed = threading.Condition()
        self._waiting: list[Task] = []
        self._active: list[Task] = []
        self._tasks_by_hook: Counter[str] = Counter()

    def submit(self, task: Task) -> bool:
        """False if this process already has a task for each of the hook's slots."""
        with self._changed:
            if self._tasks_by_hook[task.hook.name] >= task.hook.concurrency:
                return False
            self._tasks_by_hook[task.hook.name] += 1
            self._waiting.append(task)
            self._start_what_can()
            return True

    def holds(self, lock_name: str) -> bool:
        with self._changed:
            return any(task.hook.lock_name == lock_name and not task.stuck for task in self._active)

    def is_in_the_way(self, task: Task) -> bool:
        """Whether another hook waits for this task's thread or for its lock."""
        with self._changed:
            return any(
                other.hook.name != task.hook.name
                and (other.hook.lock_name == task.hook.lock_name or self._has_slot(other))
                for other in self._waiting
            )

    def write_off(self, task: Task) -> None:
        """A stuck task keeps its guard, but no longer counts against the threads or is waited for."""
        with self._changed:
            task.stuck = True
            self._start_what_can()

    def wait(self, during: Pass | None = None, seconds: float | None = None) -> bool:
        """Until the tasks of one pass, or all, are done or stuck. False if time ran out."""

        def done() -> bool:
            tasks = (*self._active, *self._waiting)
            return all(task.stuck or (during is not None and task.during is not during) for task in tasks)

        with self._changed:
            return self._changed.wait_for(done, seconds)

    def any_stuck(self) -> bool:
        return any(task.stuck for task in self._active.copy())

    def _working(self) -> list[Task]:
        return [task for task in self._active if not task.stuck]

    def _has_slot(self, task: Task) -> bool:
        """Behind a stuck task it starts all the same, and the guard turns it away."""
        return sum(other.hook.lock_name == task.hook.lock_name for other in self._working()) < task.hook.concurrency

    def _start_what_can(self) -> None:
        while len(self._working()) < self._threads and (task := next(filter(self._has_slot, self._waiting), None)):
            self._waiting.remove(task)
            try:
                start_thread("worker", partial(self._work, task))
                self._active.append(task)
            except RuntimeError as error:
                self._tasks_by_hook[task.hook.name] -= 1
                task.during.note_failure(f"hook {task.hook.name!r} was not run", SchedulerError(error))
        self._changed.notify_all()

    def _work(self, task: Task) -> None:
        work_left = False
        try:
            work_left = self._serve(task)
        finally:
            with self._changed:
                self._active.remove(task)
                if work_left:
                    self._waiting.append(task)
                else:
                    self._tasks_by_hook[task.hook.name] -= 1
                self._start_what_can()
