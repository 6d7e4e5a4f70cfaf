"""A migration of a million events and a million runs, beside workers of the last release."""

import tempfile
from pathlib import Path

from tests.benchmarks.measuring import databases, heading, row
from tests.support.processes import ROOT, Spawner
from tests.upgrades.measuring import migrate_beside_workers
from tests.upgrades.releases import LAST, Release, unpack
from tests.upgrades.stores import add_rows


def upgrade(stores, rounds):
    """One round, since each needs a new store."""
    heading("Store", "hookcron migrate, s", "Longest between heartbeats, s", "Longest between runs, s", "Lease kept")
    for store in stores:
        with databases(store) as new_database, tempfile.TemporaryDirectory() as name, Spawner(name) as spawn:
            old, new = Release(spawn, unpack(LAST, Path(name, "last-release"))), Release(spawn, ROOT)
            add_rows(url := old.create_store(new_database()), 1_000_000)
            *seconds, kept = migrate_beside_workers(old, new, Path(name), url)
            row(store, *(f"{figure:.1f}" for figure in seconds), "yes" if kept else "no")
