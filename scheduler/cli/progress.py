"""A progress bar for a drain that turns out to be long, on a terminal only."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from scheduler.dispatch.passes import Outcome

if TYPE_CHECKING:
    from rich.progress import Progress

_LONG_SECONDS = 1.0


@contextmanager
def drain_progress(count_due: Callable[[], int]) -> Iterator[Callable[[Outcome], None]]:
    """Yields an ``on_outcome``. Off a terminal it costs nothing, not even the count."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda outcome: None
        return
    total, done, long_at = count_due(), 0, time.monotonic() + _LONG_SECONDS
    bar: Progress | None = None
    mutex = threading.Lock()

    def advance(outcome: Outcome) -> None:
        nonlocal bar, done
        with mutex:
            done += 1
            if bar is None and done < total and time.monotonic() >= long_at:
                bar = _start(total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        with mutex:
            total = 0  # A stuck run that ends later must not start a bar.
            if bar is not None:
                bar.stop()


def _start(total: int) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    # What jobs print is shown above the bar, unless it is bound for a file or a pipe.
    bar = Progress(
        "Running",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
