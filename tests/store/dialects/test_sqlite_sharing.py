"""Processes that share one SQLite file, while a hook copies it and so drops its process's POSIX locks."""

import fcntl
import os
import signal
import sqlite3
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

from scheduler import LockBusy, StoreUnavailable
from scheduler.store.dialects import sqlite_connection
from tests.support.waiting import wait_until

PRELUDE = """
import os, shutil, sqlite3, sys, threading, time
from contextlib import suppress
from pathlib import Path
import sqlalchemy as sa
from scheduler import Scheduler

cron = Scheduler("sqlite:///site/store.db")

def copy():
    with suppress(shutil.Error):  # A file may go while the folder is copied.
        shutil.copytree("site", "backup", dirs_exist_ok=True)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def write(hook):
    cron.schedule_many(hook, [{}])  # In a transaction, and through SQLAlchemy.

def inside_next_write(action):
    @sa.event.listens_for(sa.Engine, "after_cursor_execute")
    def act(connection, cursor, statement, *rest):
        if statement.startswith("INSERT INTO hookcron_events") and actions:
            actions.pop()()
    actions = [action]
"""

COUNT = """
@cron.hook("count", concurrency=3)
def count(name):
    with open("counted", "a") as file:
        file.write(name + "\\n")
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site/store.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite_connection, "_BUSY_SECONDS", 0.2)


def ask(path, sql):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        return connection.execute(sql).fetchall()


def hooks_of(cron):
    return sorted(event.hook for event in cron.events())


def test_every_event_runs_once_while_a_hook_copies_the_folder(spawn, path, tmp_path):
    backup = """
@cron.hook("backup")
def backup():
    print("copying")
    number = 0
    while not os.path.exists("done"):
        copy()
        cron.schedule("other", [number := number + 1])

def schedule():
    for number in range(300):
        cron.schedule("count", [f"thread-{number}"])

cron.schedule("backup")
(thread := threading.Thread(target=schedule)).start()
assert cron.run_due().succeeded == 1
thread.join()
"""
    visitor = """
for number in range(100):
    cron.schedule("count", [f"{os.getpid()}-{number}"])
    if number % 10 == 9:
        cron.run_due()
        cron.close()
        cron = Scheduler("sqlite:///site/store.db")
        cron.hook("count", concurrency=3)(count)
"""
    copier = spawn(PRELUDE + backup)
    copier.wait_for_output("copying")
    visitors = [spawn(PRELUDE + COUNT + visitor) for _ in range(2)]
    assert [process.wait(100) for process in visitors] == [0, 0]
    (tmp_path / "done").touch()
    assert copier.wait(60) == 0
    assert spawn(PRELUDE + COUNT + "cron.run_due()").wait(60) == 0

    counted = (tmp_path / "counted").read_text().split()
    assert len(counted) == len(set(counted)) == 500
    assert ask(path, "PRAGMA integrity_check") == [("ok",)]
    assert ask(path, "SELECT status, COUNT(*) FROM hookcron_runs GROUP BY 1") == [("succeeded", 501)]


def test_a_visitor_after_a_copy_neither_resets_nor_deletes_the_log(spawn, make_cron, path, url, tmp_path):
    script = "cron.schedule('a'); copy(); print('copied'); wait_for('go'); cron.schedule('c'); os._exit(0)"
    copier = spawn(PRELUDE + script)
    copier.wait_for_output("copied")
    # A process that takes itself for the first user empties the index, under the others' memory maps.
    with open(f"{path}-shm", "ab") as index:
        size = index.tell() + index.write(bytes(32768))
    ask(path, "SELECT * FROM hookcron_events")
    assert os.path.getsize(f"{path}-shm") == size
    (tmp_path / "go").touch()
    assert copier.wait(60) == 0
    assert hooks_of(make_cron(url)) == ["a", "c"]


def test_a_write_keeps_all_other_writers_out_after_a_copy(spawn, make_cron, path, url, tmp_path, impatient):
    script = "inside_next_write(lambda: (copy(), print('copied'), wait_for('go'))); write('a')"
    copier = spawn(PRELUDE + script)
    copier.wait_for_output("copied")
    cron = make_cron(url)
    with pytest.raises(StoreUnavailable, match="held up"):
        cron.schedule("b")
    with pytest.raises(LockBusy), cron.lock("lease"):  # A write of a single statement
        pass
    with pytest.raises(sqlite3.OperationalError, match="locked"):  # As a caller's connection, or release 1, writes
        ask(path, "BEGIN IMMEDIATE")
    assert hooks_of(cron) == []
    (tmp_path / "go").touch()
    assert copier.wait(60) == 0
    assert hooks_of(cron) == ["a"]


@pytest.mark.parametrize("system", ["", "import fcntl; del fcntl.F_OFD_SETLK\n"], ids=["linux", "other"])
def test_no_write_starts_during_a_checkpoint(spawn, make_cron, path, url, impatient, system):
    script = """
for number in range(10_000):
    cron.schedule("a", [str(number % 10) * 500_000], key="one", if_exists="replace")
    print("written")
"""
    writer = spawn(system + PRELUDE + script)
    writer.wait_for_output("written")

    def frozen_in_checkpoint():
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
        with open(f"{path}-shm", "rb") as index:
            try:
                fcntl.lockf(index, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 121)  # SQLite's checkpoint lock
            except BlockingIOError:
                return True
        writer.send_signal(signal.SIGCONT)
        return False

    wait_until(frozen_in_checkpoint, interval=0.002)
    cron = make_cron(url)
    assert hooks_of(cron) == ["a"]
    with pytest.raises(StoreUnavailable, match="held up"):
        cron.schedule("b")


def test_a_child_does_not_keep_the_write_of_its_killed_parent(spawn, make_cron, url):
    script = """
def fork_and_die():
    if os.fork() == 0:
        print("forked")
        time.sleep(120)
    os.kill(os.getpid(), 9)

inside_next_write(fork_and_die)
write("a")
"""
    assert spawn(PRELUDE + script).wait(60) == -9
    cron = make_cron(url)
    cron.schedule("b")
    assert hooks_of(cron) == ["b"]


def test_a_writer_that_waits_for_a_callers_transaction_does_not_hold_it_up(make_cron, url):
    cron = make_cron(url)
    cron.events()
    waiter = threading.Thread(target=cron.schedule, args=["b"])
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        cron.schedule("a", connection=connection)
        waiter.start()
        for _ in range(5):
            other = make_cron(url)
            assert hooks_of(other) == []
            other.close()
        cron.schedule("c", connection=connection)
    waiter.join()
    assert hooks_of(cron) == ["a", "b", "c"]


def test_a_writer_that_freezes_while_it_waits_holds_nobody_up(spawn, make_cron, path, url, impatient):
    cron = make_cron(url)
    cron.events()
    script = "time.sleep = lambda _: (print('waiting'), threading.Event().wait()); cron.schedule('a')"
    with closing(sqlite3.connect(path)) as caller:
        caller.execute("BEGIN IMMEDIATE")
        spawn(PRELUDE + script).wait_for_output("waiting")
    cron.schedule("b")
    assert hooks_of(cron) == ["b"]


def test_under_gevent_a_waiting_writer_lets_the_holder_finish(spawn, path):
    script = """
inside_next_write(lambda: (waiters.append(gevent.spawn(cron.schedule, "b")), gevent.sleep(0.05)))
waiters = []
write("a")
waiters[0].get()
assert [event.hook for event in cron.events()] == ["a", "b"]
"""
    assert spawn("import gevent.monkey; gevent.monkey.patch_all()" + PRELUDE + script).wait(60) == 0


@pytest.mark.parametrize("ending", ["cron.close(); assert len(os.listdir('/proc/self/fd')) == before", "pass"])
def test_the_last_process_to_end_leaves_everything_in_the_one_file(spawn, path, ending):
    script = f"before = len(os.listdir('/proc/self/fd')); cron.schedule('a'); copy(); {ending}"
    process = spawn(PRELUDE + script)
    assert (process.wait(60), process.output()) == (0, "")
    assert os.listdir(path.parent) == [path.name]


def test_closing_a_scheduler_leaves_a_callers_transaction_its_lock(spawn, make_cron, path, url):
    cron = make_cron(url)
    cron.events()
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        cron.schedule("a", connection=connection)
        cron.close()
        rival = spawn("import sqlite3; sqlite3.connect('site/store.db', timeout=0).execute('BEGIN IMMEDIATE')")
        rival.wait_for_output("database is locked")
