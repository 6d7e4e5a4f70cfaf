"""A migration of a million events and a million runs, 2% of them failed, beside workers of the last release."""

import tempfile
from pathlib import Path

from tests.benchmarks.measuring import databases, heading, row
from tests.support.processes import ROOT, Spawner
from tests.upgrades.measuring import migrate_beside_workers
from tests.upgrades.releases import LAST, Release, unpack
from tests.upgrades.stores import add_failures, add_rows


def upgrade(stores, rounds, rows=1_000_000):
    """One round, since each needs a new store. `hookcron migrate` changes the schema, then judges the old failures."""
    heading("Store", "Schema, s", "Verdicts, s", "Longest heartbeat gap, s", "Longest run gap, s", "Lease kept")
    for store in stores:
        with databases(store) as new_database, tempfile.TemporaryDirectory() as name, Spawner(name) as spawn:
            old, new = Release(spawn, unpack(LAST, Path(name, "last-release"))), Release(spawn, ROOT)
            add_rows(url := old.create_store(new_database()), rows)
            add_failures(url)
            *seconds, kept = migrate_beside_workers(old, new, Path(name), url)
            row(store, *(f"{figure:.1f}" for figure in seconds), "yes" if kept else "no")
