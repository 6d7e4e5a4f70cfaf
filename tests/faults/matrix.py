"""Which stores and locks a test runs on: a covering few or, with HOOKCRON_TEST_FAULTS=full, all that apply."""

import itertools
import os

import pytest

FULL = os.environ.get("HOOKCRON_TEST_FAULTS", "").strip().lower() == "full"
SERVERS = ["mariadb", "mysql", "postgresql"]
STORES = ["sqlite", *SERVERS]
# "database" is the URL of another database than the store.
SERVICES = ["redis", "memcached", "http", "database"]
LOCKS = ["default", "lease", *SERVICES]
DEFAULTS = [f"{store}-default" for store in STORES]


def cases(short, *, stores=STORES, locks=LOCKS, where=lambda store, lock, *variants: True, **variants):
    """Parametrizes `store`, `lock` and each of `variants`. `short` names the cases that always run."""
    every = [case for case in itertools.product(stores, locks, *variants.values()) if where(*case)]
    names = {"-".join(map(str, case)): case for case in every}
    chosen = names if FULL else short
    return pytest.mark.parametrize(["store", "lock", *variants], [pytest.param(*names[n], id=n) for n in chosen])
