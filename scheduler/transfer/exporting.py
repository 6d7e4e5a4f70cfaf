"""Writes a store's pending events and pauses."""

import json
from typing import IO

from scheduler.errors import InvalidInput
from scheduler.store import Store
from scheduler.store.transfers import Transfers
from scheduler.transfer.entries import FORMAT, VERSION, write_entry


def export_events(store: Store, out: IO[str]) -> tuple[int, list[str]]:
    """One event a line. Returns how many it wrote, and what is wrong with each that it could not."""
    paused = sorted(name for name, row in store.read(store.hooks.read).items() if row.paused)
    out.write(f'{{"format": "{FORMAT}", "version": {VERSION}, "paused": {json.dumps(paused)}, "events": [')
    count, corrupt = 0, []
    for row in Transfers(store).events():
        try:
            line = json.dumps(write_entry(row))
        except InvalidInput as error:
            corrupt.append(f"event {row.id} of hook {row.hook!r} is left out: {error}")
        else:
            out.write(f"{',' if count else ''}\n{line}")
            count += 1
    out.write("\n]}\n")
    return count, corrupt
