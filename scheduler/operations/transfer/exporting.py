"""Writes a store's pending events and pauses."""

import json
import tempfile
from typing import IO

from scheduler.errors import InvalidInput
from scheduler.operations.transfer.entries import FORMAT, VERSION, write_entry
from scheduler.store import Store
from scheduler.store.transfers import Transfers


def export_events(store: Store, out: IO[str]) -> tuple[int, list[str]]:
    """One event a line. Returns how many it wrote, and what is wrong with each that it could not."""
    paused = sorted(name for name, row in store.read(store.hooks.read).items() if row.paused)
    count = 0
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        superseded, corrupt = _spool_events(store, spool)
        out.write(f'{{"format": "{FORMAT}", "version": {VERSION}, "paused": {json.dumps(paused)}, "events": [')
        spool.seek(0)
        for number, line in enumerate(spool):
            if number not in superseded:
                out.write(f"{',' if count else ''}\n{line.rstrip()}")
                count += 1
    out.write("\n]}\n")
    return count, corrupt


def _spool_events(store: Store, spool: IO[str]) -> tuple[set[int], list[str]]:
    """Returns the lines whose key or declaration passed to a newer event, and the corrupt events."""
    holders: dict[tuple[str, str | None], int] = {}
    number, superseded, corrupt = 0, set(), []
    for row in Transfers(store).events():
        try:
            record = write_entry(row)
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
