"""Writes a store's pending events, pauses and unfinished groups."""

import json
import tempfile
from collections.abc import Mapping
from typing import IO

from scheduler.errors import InvalidInput
from scheduler.operations.transfer.entries import FORMAT, VERSION, write_entry, write_group
from scheduler.store import Store
from scheduler.store.transfers import Transfers


def export_events(store: Store, out: IO[str]) -> tuple[int, list[str]]:
    """One event a line. Returns how many it wrote, and what is wrong with each that it could not."""
    transfers = Transfers(store, store.groups)
    with store.session() as session:
        groups = transfers.unfinished_groups(session)
        members = transfers.members(session, [row.id for row, _ in groups])
        head = {
            "format": FORMAT,
            "version": VERSION,
            "paused": sorted(name for name, row in store.hooks.read(session).items() if row.paused),
            "paused_keys": [{"hook": hook, "key": key} for hook, key in sorted(store.hooks.paused_keys(session))],
            "groups": [write_group(*each) for each in groups],
        }
    summaries = {row.summary_id: row.id for row, _ in groups}
    count = 0
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        superseded, corrupt = _spool_events(transfers, members, summaries, spool)
        out.write(json.dumps(head).removesuffix("}") + ', "events": [')
        spool.seek(0)
        for number, line in enumerate(spool):
            if number not in superseded:
                out.write(f"{',' if count else ''}\n{line.rstrip()}")
                count += 1
    out.write("\n]}\n")
    return count, corrupt


def _spool_events(
    transfers: Transfers, members: Mapping[int, list[int]], summaries: Mapping[int, int], spool: IO[str]
) -> tuple[set[int], list[str]]:
    """Returns the lines whose key or declaration passed to a newer event, and the corrupt events."""
    holders: dict[tuple[str, str | None], int] = {}
    number, superseded, corrupt = 0, set(), []
    for row in transfers.events():
        event_id = row.origin_id or row.id
        try:
            record = write_entry(row, [] if row.recurrence else members.get(event_id, []), summaries.get(event_id))
        except InvalidInput as error:
            corrupt.append(f"event {row.id} of hook {row.hook!r} is left out: {error}")
            continue
        spool.write(json.dumps(record) + "\n")
        if row.declaration is not None or (row.event_key is not None and not row.retry_of):
            if (row.hook, row.event_key) in holders:
                superseded.add(holders[row.hook, row.event_key])
            holders[row.hook, row.event_key] = number
        number += 1
    return superseded, corrupt
