"""lock_names="plain": another program's GET_LOCK and ours exclude each other."""

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError, InvalidInput, LockBusy, Scheduler

UNUSED = "mysql://app@127.0.0.1:1/site"  # A Scheduler does not connect until it is used.


@pytest.fixture(params=["mariadb", "mysql"])
def url(request, make_database):
    return make_database(request.param)


@pytest.fixture
def cron(make_cron, url):
    return make_cron(url, lock_names="plain")


@pytest.fixture
def other(url):
    """`other("GET_LOCK(%s, 0)", name)` asks on a connection of its own."""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        yield lambda call, name: connection.exec_driver_sql(f"SELECT {call}", (name,)).scalar()


@pytest.mark.parametrize(
    "name", ["site_i18n_resync_batch", "it's 100% \\ Größe", "é" * 64], ids=["hook", "odd", "long"]
)
def test_a_hook_and_get_lock_exclude_each_other(cron, other, name):
    granted = []
    cron.hook(name)(lambda: granted.append(other("GET_LOCK(%s, 0)", name)))
    cron.schedule(name)
    assert other("GET_LOCK(%s, 0)", name) == 1
    assert cron.run_due().succeeded == 0
    with pytest.raises(LockBusy), cron.lock(name):
        pass
    other("RELEASE_LOCK(%s)", name)
    assert cron.run_due().succeeded == 1
    assert granted == [0]
    assert other("IS_FREE_LOCK(%s)", name) == 1


def test_an_events_lock_name_is_on_the_server_too(cron, other):
    free = []
    cron.hook("sync", concurrency=2)(lambda n: free.append((n, other("IS_FREE_LOCK(%s)", f"customer:{n}"))))
    for number in (1, 2):
        cron.schedule("sync", [number], lock_name=f"customer:{number}")
    other("GET_LOCK(%s, 0)", "customer:1")
    assert cron.run_due().succeeded == 1
    other("RELEASE_LOCK(%s)", "customer:1")
    for _ in range(3):
        cron.schedule("sync", [1], lock_name="customer:1")
    assert cron.run_due().succeeded == 4
    assert free == [(2, 0), *[(1, 0)] * 4]
    assert other("IS_FREE_LOCK(%s)", "customer:1") == 1


def test_cron_lock_takes_every_slot(cron, other):
    cron.hook("sync", concurrency=2)(lambda: None)
    with cron.lock("sync"):
        assert [other("IS_FREE_LOCK(%s)", name) for name in ("sync", "sync#1", "sync#2")] == [0, 0, 1]


def test_case_counts_in_this_process_as_it_does_on_the_server(cron, other):
    cron.hook("Sync")(lambda: None)
    cron.schedule("Sync", lock_name="sync")
    with cron.lock("SYNC"):
        distinct = other("IS_FREE_LOCK(%s)", "Sync")
        assert cron.run_due().succeeded == distinct
    assert cron.run_due().succeeded == 1 - distinct  # The event does not wait for its own hook.


def test_a_stored_name_that_cannot_be_plain_does_not_stop_the_hook(cron, make_cron, url):
    make_cron(url).schedule("sync", lock_name="x" * 100)
    cron.hook("sync")(lambda: None)
    assert cron.run_due().succeeded == 1


@pytest.mark.parametrize(
    ("name", "reason"), [("x" * 65, "the limit is 64"), ("a\N{ROCKET}", "cannot keep"), ("order#42", "slots")]
)
@pytest.mark.posix
def test_a_name_that_would_have_to_change_is_refused(cron, name, reason):
    for use in (
        lambda: cron.hook(name)(lambda: None),
        lambda: cron.command("job", "true", lock_name=name),
        lambda: cron.schedule("job", lock_name=name),
        lambda: cron.lock(name).__enter__(),
    ):
        with pytest.raises(InvalidInput, match=reason):
            use()
    cron.hook(name, lock_name="short")(lambda: None)


def test_a_slots_number_counts_towards_the_length():
    with pytest.raises(InvalidInput, match="the limit is 61"):
        Scheduler(UNUSED, lock_names="plain").hook("x" * 62, concurrency=11)(lambda: None)


def test_the_lock_may_be_on_another_server_than_the_store(make_cron, sqlite_url, url, other):
    with make_cron(sqlite_url, lock=url, lock_names="plain").lock("backup"):
        assert other("IS_FREE_LOCK(%s)", "backup") == 0


def test_settings_under_which_nothing_would_be_shared_are_refused(sqlite_url):
    for url, settings in [(sqlite_url, {}), (UNUSED, {"lock": "lease"}), (UNUSED, {"lock_namespace": "shop"})]:
        with pytest.raises(ConfigurationError, match='lock_names="plain"'):
            Scheduler(url, lock_names="plain", **settings)
    with pytest.raises(InvalidInput, match="hashed"):
        Scheduler(UNUSED, lock_names="bare")
