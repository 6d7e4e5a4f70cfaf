"""What every kind of lock promises, against real servers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler import LockBusy, current_run
from scheduler.app import services_of
from tests.locks.conftest import EXPIRING, KINDS, due_hook, only
from tests.support.waiting import wait_until

LONG = 60


def test_a_lock_has_one_holder_until_it_is_released(make_lock, lock_url, name):
    ours, theirs = make_lock(lock_url), make_lock(lock_url)
    held = ours.acquire(name, LONG)
    assert held.renew() is True
    assert theirs.acquire(name, LONG) is None
    assert ours.acquire(name, LONG) is None
    held.release()
    successor = theirs.acquire(name, LONG)
    held.release()
    assert ours.acquire(name, LONG) is None, "a second release freed the next holder's lock"
    successor.release()


def test_of_many_who_ask_at_once_one_gets_the_lock(make_lock, lock_url, name):
    lock, start = make_lock(lock_url), threading.Barrier(8)

    def ask(_):
        start.wait()
        return lock.acquire(name, LONG)

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(ask, range(8)))
    winner.release()


def test_names_are_any_text_and_are_compared_exactly(make_lock, lock_url, name):
    lock = make_lock(lock_url)
    longest = name.ljust(191, "🕰")
    odd = ["é", "e", "E", "e ", "\r\nflush_all\r\n", "'; --", "&owner=%41+", "/../x"]
    names = [*(name + end for end in odd), longest, f"{longest}#1", f"{longest}#2"]
    held = [lock.acquire(each, LONG) for each in names]
    assert all(held)
    assert not any(lock.acquire(each, LONG) for each in names[4:])
    for each in held:
        assert each.renew()
        each.release()


def test_separate_stores_exclude_each_other_only_within_a_namespace(make_site, lock_url, name):
    holder, rival = make_site(lock_url, lock_namespace="a"), make_site(lock_url, lock_namespace="a", table_prefix="x_")
    strangers = [make_site(lock_url, lock_namespace="b"), make_site(lock_url)]
    calls = due_hook(rival, name)
    with holder.lock(name):
        assert rival.run_due().busy == (name,)
        assert (calls, len(rival.events())) == ([], 1)
        for stranger in strangers:
            due_hook(stranger, name)
            assert stranger.run_due().succeeded == 1
    assert rival.run_due().succeeded == 1


def test_a_forked_child_asks_on_connections_of_its_own(spawn, lock_url, name):
    process = spawn(f"""
        import os
        from scheduler import Scheduler
        from scheduler.app import services_of

        lock = services_of(Scheduler(lock={lock_url!r})).lock
        held = lock.acquire({name!r}, 60)
        child = os.fork()
        for turn in range(2):
            assert lock.acquire({name!r}, 60) is None
            lock.acquire(f"{name}-{{child}}", 60).release()
        if not child:
            os._exit(0)
        assert os.wait()[1] == 0
        assert held.renew() and lock.acquire({name!r}, 60) is None
    """)
    assert process.wait(60) == 0


def in_parallel(check, request, make_database, kinds):
    """These checks mostly wait, so the kinds wait together."""
    urls = {
        kind: request.getfixturevalue(f"{kind}_server").start().url if kind in EXPIRING else make_database(kind)
        for kind in kinds
    }
    with ThreadPoolExecutor(len(urls)) as pool:
        for kind, future in {kind: pool.submit(check, url) for kind, url in urls.items()}.items():
            if error := future.exception():
                error.add_note(f"with the kind {kind}")
                raise error


def test_a_killed_holders_lock_comes_free(request, make_database, spawn, make_lock, name):
    def check(url):
        holder = spawn(f"""
            import time
            from scheduler import Scheduler

            cron = Scheduler({make_database("sqlite")!r}, lock={url!r}, lease=2, grace=1, heartbeat=0.2)
            with cron.lock({name!r}):
                print("holding")
                time.sleep(600)
        """)
        holder.wait_for_output("holding", 60)
        lock = make_lock(url)
        assert lock.acquire(name, LONG) is None
        holder.kill_group()
        wait_until(lambda: lock.acquire(name, LONG), interval=0.1).release()

    in_parallel(check, request, make_database, KINDS)


@pytest.mark.slow
def test_a_lock_lasts_its_whole_ttl_and_then_is_beyond_its_old_owner(request, make_database, make_lock, name):
    def check(url):
        lock, asked, held = make_lock(url), {}, {}
        for step in range(5):  # At different points of the second, for Memcached's coarse clock.
            each = f"{name}-{step}"
            asked[each], held[each] = time.monotonic(), lock.acquire(each, 1)
            time.sleep(0.2)
            take_over_expired(lock, asked)
        wait_until(lambda: take_over_expired(lock, asked), interval=0.05)
        for each, old in held.items():
            assert old.renew() is False
            old.release()
            assert lock.acquire(each, LONG) is None

    def take_over_expired(lock, asked):
        for each in list(asked):
            if lock.acquire(each, LONG):
                assert time.monotonic() - asked.pop(each) >= 0.999
        return not asked

    in_parallel(check, request, make_database, EXPIRING)


@pytest.mark.slow
def test_a_job_that_outlasts_the_ttl_keeps_its_lock(request, make_database, make_site, name):
    def check(url):
        cron, rival = make_site(url, lease=2, grace=0.5), services_of(make_site(url)).lock

        @cron.hook(name)
        def long_job():
            until = time.monotonic() + 5.5  # Past Memcached's rounding too.
            while time.monotonic() < until:
                assert rival.acquire(name, LONG) is None
                time.sleep(0.2)
            assert not current_run().cancelled

        cron.schedule(name)
        assert cron.run_due().succeeded == 1, cron.runs()[0].error
        rival.acquire(name, LONG).release()

    in_parallel(check, request, make_database, EXPIRING)


@only(EXPIRING)
def test_a_holder_has_its_lock_again_after_the_service_restarts(make_site, service, name):
    cron, rival = make_site(service.url, lease=60, grace=60), services_of(make_site(service.url)).lock
    with cron.lock(name) as guarded:
        service.kill()
        service.start()
        restarted = time.monotonic()
        wait_until(lambda: guarded._slots[0].lock_renewed > restarted)
        assert rival.acquire(name, LONG) is None
        assert not guarded.cancelled
    assert rival.acquire(name, LONG)


@only(EXPIRING)
def test_a_holder_that_is_cut_off_is_told_before_another_can_start(make_site, make_proxy, service, name):
    proxy = make_proxy(service.port)
    cron, rival = make_site(proxy.url_for(service.url), lease=1, grace=20), services_of(make_site(service.url)).lock
    with cron.lock(name) as guarded:
        proxy.cut()
        wait_until(lambda: guarded.cancelled)
        assert rival.acquire(name, LONG) is None


def test_the_lease_alone_excludes_within_a_store(make_cron, sqlite_url, name):
    holder, rival = make_cron(sqlite_url, lock="lease"), make_cron(sqlite_url, lock=" Lease ")
    due_hook(rival, name)
    with holder.lock(name):
        assert rival.run_due().busy == (name,)
        with pytest.raises(LockBusy), rival.lock(name):
            pass
    assert rival.run_due().succeeded == 1
