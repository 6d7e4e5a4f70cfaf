"""Our own connections, when something comes between two of their steps."""

import os
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from scheduler import StoreUnavailable
from scheduler.app import services_of
from scheduler.store.connection.session import OwnSession
from tests.support.waiting import wait_until


def test_an_interruption_just_after_begin_leaves_no_write_lock_in_the_pool(make_cron, sqlite_url, monkeypatch):
    cron, run = make_cron(sqlite_url), OwnSession.run
    cron.events()

    def interrupted(session, sql, *values):
        cursor = run(session, sql, *values)
        if sql.startswith("BEGIN"):
            raise KeyboardInterrupt
        return cursor

    monkeypatch.setattr(OwnSession, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cron.schedule_many("job", [{}])
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=0)) as other:
        assert other.execute("BEGIN IMMEDIATE").connection.in_transaction


def test_a_server_that_falls_silent_after_the_handshake_is_given_up(make_cron, make_database, make_proxy, monkeypatch):
    url = make_database("postgresql")
    proxy = make_proxy(url)
    cron = make_cron(proxy.url_for(url))
    dialect, prepare = services_of(cron).store.dialect, services_of(cron).store.dialect.prepare
    monkeypatch.setattr("scheduler.store.connection.database._SET_UP_SECONDS", 1)
    monkeypatch.setattr(dialect, "prepare", lambda raw: (proxy.blackhole(), prepare(raw)))
    with pytest.raises(StoreUnavailable):
        cron.run_due()
    database = services_of(cron).store.database
    assert not database._pools.get()._open
    assert not database.watchdog()._waiting  # Or its thread would live, and keep the connection, for ever.


def test_a_connection_that_is_lost_once_its_work_is_done_raises_nothing(make_cron, make_database, make_proxy):
    url = make_database("mariadb")
    proxy = make_proxy(url)
    cron = make_cron(proxy.url_for(url))
    cron.schedule("job")
    dropped = proxy.drop_on(b"ROLLBACK", deliver=False, after=b"hookcron_events")
    assert len(cron.events()) == 1
    assert dropped.is_set()
    assert len(cron.events()) == 1


@pytest.mark.parametrize("store", ["mariadb", "mysql"])
def test_a_narrow_character_set_in_the_url_loses_no_traceback(make_cron, make_database, store):
    cron = make_cron(make_database(store) + "?charset=latin1")

    @cron.hook(every="hourly")
    def job():
        raise ValueError("no luck \N{GRINNING FACE}")

    assert cron.run_due().failed == 1
    assert cron.runs()[0].error.endswith("\N{GRINNING FACE}")


@pytest.mark.posix
def test_threads_that_fork_together_leave_no_connection_locked(make_cron, sqlite_url):
    cron, forked, may_end = make_cron(sqlite_url), threading.Event(), threading.Event()
    pool = services_of(cron).store.database._pools.get()

    def fork_slowly():
        pool._before_fork()
        forked.set()
        may_end.wait(60)
        pool._after_fork()

    @cron.hook(every="hourly")
    def job():
        (other := threading.Thread(target=fork_slowly)).start()
        forked.wait(60)
        os.waitpid(os.fork() or os._exit(0), 0)
        may_end.set()
        other.join()

    assert cron.run_due().succeeded == 1


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_a_statement_that_gets_no_answer_is_given_up(make_cron, make_database, driver):
    database = services_of(make_cron(make_database("mariadb").replace("pymysql", driver))).store.database
    session = database.dedicated(0.5)
    with pytest.raises(StoreUnavailable), session:
        session.run("DO SLEEP(10)")


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_a_child_drops_a_socket_that_was_in_the_middle_of_a_statement(make_cron, make_database, driver):
    database = services_of(make_cron(make_database("mariadb").replace("pymysql", driver))).store.database
    with closing(database.dedicated(60)) as busy, closing(database.dedicated(60)) as other:
        descriptor = database.dialect.descriptor(busy.raw)
        waiting = f"SELECT 1 FROM information_schema.processlist WHERE id = {busy.raw.thread_id()} AND info LIKE 'DO%'"
        other.run("DO GET_LOCK(DATABASE(), 0)")
        (thread := threading.Thread(target=busy.run, args=["DO GET_LOCK(DATABASE(), 30)"])).start()
        wait_until(lambda: other.run(waiting).fetchall())
        _, kept = os.waitpid(os.fork() or os._exit(stat.S_ISSOCK(os.fstat(descriptor).st_mode)), 0)
        other.run("DO RELEASE_LOCK(DATABASE())")
        thread.join()
    assert not kept


def test_a_server_that_drops_each_new_connection_at_its_first_use_is_unavailable(make_cron, make_database, make_proxy):
    url = make_database("mariadb")
    proxy, ping = make_proxy(url), b"\x01\0\0\0\x0e"
    take_drop = proxy._take_drop

    def drop_every_ping(link, packet):
        proxy.drop_on(ping, deliver=False)
        return take_drop(link, packet)

    cron = make_cron(proxy.url_for(url))
    proxy._take_drop = drop_every_ping
    with pytest.raises(StoreUnavailable, match="dropped"):
        cron.schedule("job")

    proxy._take_drop = lambda link, packet: None
    assert cron.events() == []
