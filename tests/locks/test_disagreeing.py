"""Processes that share a store, but not their settings for the guard."""

import secrets

import pytest
import sqlalchemy as sa

from scheduler import LockBusy
from scheduler.app import services_of
from tests.support.health import execute, found, rows


def fall_silent(cron, seconds):
    """Leaves the lease that this Scheduler would, had it frozen on another host and been suspected that long ago."""
    execute(cron, sa.delete(services_of(cron).store.tables.leases))
    with cron.lock("job"):
        [lease] = rows(cron, "leases")
    long_ago = lease.acquired_at - seconds * 10**6
    left = {**lease._asdict(), "token": secrets.token_hex(16), "expires_at": long_ago, "suspected_at": long_ago}
    execute(cron, sa.insert(services_of(cron).store.tables.leases).values(left))


def takes_over(cron):
    try:
        with cron.lock("job"):
            return True
    except LockBusy:
        return False


def test_a_holder_whose_lock_we_cannot_check_keeps_its_hook_for_wait_timeout(make_cron, store_url):
    holder, other = make_cron(store_url), make_cron(store_url, lock="lease")
    fall_silent(holder, 60)
    assert not takes_over(other)
    assert takes_over(make_cron(store_url))
    fall_silent(holder, 301)
    assert takes_over(other)


def test_a_takeover_allows_the_holder_its_own_grace(make_cron, sqlite_url):
    holder, guard = make_cron(sqlite_url, grace=120), services_of(make_cron(sqlite_url)).guard
    for seconds, stands in [(60, 1), (121, 0)]:
        fall_silent(holder, seconds)
        guard.challenge(*guard.leases())
        assert len(guard.leases()) == stands


@pytest.mark.parametrize(
    ("one", "other", "warned"),
    [
        ({}, {"lock": "lease"}, True),
        ({}, {"lock": "sqlite:///{}/locks.db"}, True),
        ({"lock": "sqlite:///{}/locks.db"}, {"lock": "sqlite:///{}/locks.db", "lock_namespace": "shöp"}, True),
        ({}, {"lock_namespace": "ignored by the store's own lock", "lease": 30}, False),
    ],
)
def test_health_names_triggers_that_use_different_locks(make_cron, sqlite_url, tmp_path, clock, one, other, warned):
    for settings in (one, other):
        settings = {name: value.format(tmp_path) if name == "lock" else value for name, value in settings.items()}
        cron = make_cron(sqlite_url, clock=clock, **settings)
        cron.hook("job")(print)
        cron.run_due()
    assert found(cron) == [("locks_differ", None, "warning")] * warned

    clock.advance(301)  # As after a deploy, which leaves only the new setting.
    cron.run_due()
    assert found(cron) == []
