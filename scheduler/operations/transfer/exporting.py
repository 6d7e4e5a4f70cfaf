"""Writes a store's pending events, pauses and unfinished groups."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import IO

from scheduler.domain.model import Group
from scheduler.errors import InvalidInput
from scheduler.operations.transfer.entries import FORMAT, VERSION, write_entry, write_group
from scheduler.store import Store
from scheduler.store.transfers import Transfers


@dataclass
class Report:
    events: int = 0
    corrupt: list[str] = field(default_factory=list)  # What is wrong with each event that is left out.
    left_out: list[tuple[Group, int]] = field(default_factory=list)  # Groups, and how many of their members.


def export_events(store: Store, out: IO[str]) -> Report:
    """One event a line."""
    transfers, report = Transfers(store, store.groups), Report()
    with store.session() as session:
        groups = transfers.unfinished_groups(session)
        members = transfers.members(session, [row.id for row, _ in groups])
        head = {
            "format": FORMAT,
            "version": VERSION,
            "paused": sorted(name for name, row in store.hooks.read(session).items() if row.paused),
            "paused_keys": [{"hook": hook, "key": key} for hook, key in sorted(store.hooks.paused_keys(session))],
        }
    summaries = {row.summary_id: row.id for row, _ in groups}
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        superseded, written = _spool_events(transfers, members, summaries, spool, report.corrupt)
        counted = []
        for row, group in groups:
            # A member that has started must not start again, and its outcome is unknown, as after a crash.
            left_out = max(0, group.pending - written[group.id])
            report.left_out += [(group, left_out)] if left_out else []
            counted.append(write_group(row, replace(group, failed=group.failed + left_out)))
        out.write(json.dumps({**head, "groups": counted}).removesuffix("}") + ', "events": [')
        spool.seek(0)
        for number, line in enumerate(spool):
            if number not in superseded:
                out.write(f"{',' if report.events else ''}\n{line.rstrip()}")
                report.events += 1
    out.write("\n]}\n")
    return report


def _spool_events(
    transfers: Transfers,
    members: Mapping[int, list[int]],
    summaries: Mapping[int, int],
    spool: IO[str],
    corrupt: list[str],
) -> tuple[set[int], Counter[int]]:
    """Returns the lines whose key or declaration passed to a newer event, and how many members each group has here."""
    holders: dict[tuple[str, str | None], int] = {}
    number, superseded, written = 0, set(), {}
    for row in transfers.events():
        event_id = row.origin_id or row.id
        groups = [] if row.recurrence else members.get(event_id, [])
        try:
            record = write_entry(row, groups, summaries.get(event_id))
        except InvalidInput as error:
            corrupt.append(f"event {row.id} of hook {row.hook!r} is left out: {error}")
            continue
        spool.write(json.dumps(record) + "\n")
        if groups:
            written[event_id] = groups
        if row.declaration is not None or (row.event_key is not None and not row.retry_of):
            if (row.hook, row.event_key) in holders:
                superseded.add(holders[row.hook, row.event_key])
            holders[row.hook, row.event_key] = number
        number += 1
    return superseded, Counter(chain.from_iterable(written.values()))
