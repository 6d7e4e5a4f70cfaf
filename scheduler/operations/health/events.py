"""Findings about rows: duplicates, events that no longer fit their hook or the clock, and what cannot be read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from scheduler.domain.model import Finding
from scheduler.domain.registry import Registry
from scheduler.domain.times import MINUTE, describe_duration
from scheduler.errors import InvalidInput
from scheduler.operations.reports.inspection import Corrupt, Inspection
from scheduler.operations.reports.overview import Overview, readable_recurrence

# WordPress's own rule for when two single events are the same.
_SAME_TIME = 10 * MINUTE
_NAMED = 5


def duplicate_events(overview: Overview, inspection: Inspection) -> Iterator[Finding]:
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for row in sorted(inspection.alike_events(), key=lambda row: row.due_at):
        recurrence = readable_recurrence(row.recurrence)
        groups[row.hook, row.digest, row.kwargs, recurrence.identity() if recurrence else row.recurrence].append(row)
    doubled: dict[str, set[int]] = defaultdict(set)
    for rows in groups.values():
        for one, other in pairwise(rows):
            if one.recurrence is not None or other.due_at - one.due_at <= _SAME_TIME:
                doubled[one.hook] |= {one.id, other.id}
    for name, ids in doubled.items():
        if name in overview.hooks and not overview.hooks[name].paused:
            message = f"Events {_listed(ids)} repeat the same arguments and schedule, and each will run."
            advice = "Cancel the extra ones, and pass key= to schedule(), which then stores an event only once."
            yield Finding("duplicate", name, "warning", message, advice)


def schedules_ahead(overview: Overview, inspection: Inspection) -> Iterator[Finding]:
    """A trigger puts any other hook's schedule right."""
    for hook in (hook for hook in overview.hooks.values() if hook.catch_up and hook.pending):
        if rows := [row for row in inspection.planned_ahead(hook.name, overview.now) if row.recurrence is not None]:
            wait = describe_duration(min(row.due_at for row in rows) - overview.now)
            message = f"The clock was ahead, so occurrences have run early. Event {_listed(row.id for row in rows)}"
            advice = "Check what those runs did. To go on from now, cancel the event and schedule or declare it again."
            yield Finding("clock", hook.name, "error", f"{message} is next due in {wait}.", advice)


def misfit_events(overview: Overview, inspection: Inspection, registry: Registry) -> Iterator[Finding]:
    """Events that were scheduled before a deploy changed their hook's parameters."""
    misfits: dict[str, dict[int, InvalidInput]] = defaultdict(dict)
    known = registry.hooks.keys() | registry.renamed.keys()
    pending = [name for name, hook in overview.hooks.items() if hook.pending and name in known]
    for event in inspection.sample_events(pending):
        name = registry.renamed.get(event.hook, event.hook)
        try:
            registry.argument_checks.get(name, registry.hooks[name].check_arguments)(event.args, event.kwargs)
        except InvalidInput as error:
            misfits[name][event.id] = error
    for name, errors in misfits.items():
        message = f"Event{'s' * (len(errors) > 1)} {_listed(errors)} will fail: {errors[min(errors)]}."
        advice = "Make the callback accept them, as by giving a new parameter a default, or schedule them again."
        yield Finding("arguments", name, "warning" if overview.hooks[name].paused else "error", message, advice)


def corrupt_rows(rows: Iterable[Corrupt]) -> Iterator[Finding]:
    groups: dict[tuple[str, str], list[Corrupt]] = defaultdict(list)
    for row in sorted(rows):
        groups[row.what, row.hook].append(row)
    for (what, hook), (first, *others) in groups.items():
        message = f"{what.capitalize()} {first.id} is corrupt: {first.reason}."
        if others:
            message += f" Also corrupt: {_listed(row.id for row in others)}."
        if what == "event":
            advice = "It is skipped and will never run. Repair or delete its row in the events table."
            yield Finding("corrupt", hook, "error", message, advice)
        else:
            advice = "It is left out of listings and does no other harm. Repair or delete its row in the runs table."
            yield Finding("corrupt", hook, "warning", message, advice)


def _listed(ids: Iterable[int]) -> str:
    ordered = sorted(ids)
    return ", ".join(map(str, ordered[:_NAMED])) + (" and more" if len(ordered) > _NAMED else "")
