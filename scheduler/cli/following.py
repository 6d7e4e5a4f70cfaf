"""``runs show --follow``: prints a live run's output and progress as they reach the store."""

import time

import click

from scheduler.cli.exits import fail
from scheduler.cli.output import printable
from scheduler.domain.model import Progress, Run
from scheduler.store import Store

_LONGEST_PAUSE_SECONDS = 0.5
_OVERLAP = 500  # characters by which the place is found again, once the output's middle has been cut


def follow_run(store: Store, run: Run, *, with_output: bool) -> Run:
    """Returns the run once it has ended. Progress goes to standard error."""
    shown, progress = "", None
    while True:
        if with_output and run.output:
            click.echo(printable(_unseen(shown, run.output), "\n\t"), nl=False)
            shown = run.output
        if run.finished_at is not None:
            if shown and not shown.endswith("\n"):
                click.echo()
            return run
        if run.progress != progress:
            click.echo(printable(describe_progress(progress := run.progress)), err=True)
        time.sleep(min(store.heartbeat / 2, _LONGEST_PAUSE_SECONDS))
        if (later := store.runs.get(run.id)) is None:
            raise fail(f"run {run.id} has been deleted")
        run = later


def describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return ""
    text = f"{progress.done:,}" if progress.total is None else f"{progress.done:,} of {progress.total:,}"
    return f"{text}: {progress.message}" if progress.message else text


def _unseen(shown: str, output: str) -> str:
    if output.startswith(shown):
        return output[len(shown) :]
    same = next((at for at, (old, new) in enumerate(zip(shown, output, strict=False)) if old != new), len(output))
    last = shown[-_OVERLAP:]
    if (found := output.find(last, max(0, same - len(last)))) >= 0:
        return output[found + len(last) :]
    return "\n" + output[output.rfind("\n", 0, same) + 1 :]
