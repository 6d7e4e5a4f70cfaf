"""Runs the named checks in order, on one database. Later ones count on what earlier ones leave."""

import argparse
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from unittest import TestCase

import django
from asgiref.sync import sync_to_async
from django.apps import apps
from django.core.management import call_command
from django.db import connection, transaction
from django.db.backends.signals import connection_created

from scheduler import EventExists, InvalidInput, RunDisplaced, current_run
from scheduler.app import services_of
from scheduler.integrations.django import cron, fence

parser = argparse.ArgumentParser()
parser.add_argument("checks", nargs="+")
parser.add_argument("--lent", action="store_true", help="the store shares Django's transaction")
parser.add_argument("--driver", help="the one that the store must use")
options = parser.parse_args()

django.setup()
Order = apps.get_model("shop", "Order")
raises = TestCase().assertRaises
call_command("migrate", "hookcron", verbosity=0)
with connection.schema_editor() as editor:
    editor.create_model(Order)


def keys():
    return sorted(event.key for event in cron.events("mail"))


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def follows_the_transaction():
    with rolled_back():
        Order.objects.create(item="dropped")
        cron.schedule("mail", key="dropped")
        cron.schedule_many("mail", [{"key": "dropped too"}])
    assert keys() == [] and not Order.objects.exists()

    with transaction.atomic():
        Order.objects.create(item="kept")
        event = cron.schedule("mail", ["é 😀 100%s"], key="kept 😀", delay="1h")
        assert cron.schedule_many("mail", [{"key": "a"}, {"key": "b", "args": [[1]]}]) == 2
        with rolled_back():
            cron.schedule("mail", key="in a savepoint")
        with raises(InvalidInput):
            cron.schedule("mail", delay="soon")
        assert keys() == []
    assert keys() == ["a", "b", "kept 😀"] and Order.objects.count() == 1
    (stored,) = cron.events("mail", key="kept 😀")
    assert (stored.args, stored.due_at, event.id) == (event.args, event.due_at, stored.id)

    with rolled_back():
        assert cron.cancel("mail") == 3
    assert len(keys()) == 3

    with transaction.atomic():
        with raises(EventExists):
            cron.schedule("mail", key="a", if_exists="error")
        cron.schedule("mail", [2], key="a", if_exists="replace")
        args = [[1]]
        assert cron.cancel("mail", args=args) == 1
        args[0].clear()
        assert len(keys()) == 3
    assert keys() == ["a", "kept 😀"] and cron.events("mail", key="a")[0].args == [2]


def follows_a_transaction_that_is_managed_by_hand():
    transaction.set_autocommit(False)
    for key, end in [("dropped", transaction.rollback), ("kept", transaction.commit)]:
        cron.schedule("by hand", key=key)
        assert not cron.events("by hand")
        end()
    transaction.set_autocommit(True)
    assert [event.key for event in cron.events("by hand")] == ["kept"]
    assert cron.cancel("by hand") == 1


def gives_ids_that_lead_to_outcomes():
    cron.hook("echo", keep_result=True)(lambda value: value)
    with rolled_back():
        dropped = cron.schedule("echo", ["dropped"], key="twice")
    old = [cron.schedule("echo", [name], key=name) for name in ("kept", "replaced")]
    with transaction.atomic():
        events = [
            cron.schedule("echo", ["plain"]),
            cron.schedule("echo", ["first"], key="twice"),
            cron.schedule("echo", ["second"], key="twice"),
            cron.schedule("echo", ["ignored"], key="kept"),
            cron.schedule("echo", ["new"], key="replaced", if_exists="replace"),
        ]
        if not options.lent:  # Another writer gets to the store first.
            other = threading.Thread(target=lambda: old.append(cron.schedule("echo", ["other"])))
            other.start()
            other.join()
            assert old[-1].id not in [event.id for event in [dropped, *events]]
    assert [event.id for event in events[3:]] == [event.id for event in old[:2]]
    cron.run_due(hooks="echo")
    assert [cron.outcome(event).result for event in events] == ["plain", "first", "first", "kept", "new"]
    assert not cron.events("echo") and all(event.hook for event in cron.events())


def is_part_of_it():
    ran = []
    cron.hook("other", concurrency=1)(lambda: ran.append(1))
    cron.hook("mail")(lambda number: ran.append(number))
    cron.run_due()
    cron.schedule("mail", [3], key="held")
    raw = connection.connection
    before = [repr(getattr(raw, name, None)) for name in ("cursor_factory", "cursorclass", "_notice_handlers")]
    with transaction.atomic():
        cron.schedule("other", key="open")
        cron.cancel("mail", key="held")
        with connection.cursor() as cursor:
            cursor.execute("SELECT COUNT(*) FROM hookcron_events WHERE event_key = 'open'")
            assert cursor.fetchone() == (1,)
        assert not connection.run_on_commit

        # While it stays open, others schedule and run.
        other = threading.Thread(target=lambda: (cron.schedule("other"), cron.run_due()))
        other.start()
        other.join()
        assert ran == [2, 1]
    assert before == [repr(getattr(raw, name, None)) for name in ("cursor_factory", "cursorclass", "_notice_handlers")]
    assert connection.connection is raw and connection.get_autocommit()

    with raises(django.db.DatabaseError), transaction.atomic():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()" if connection.vendor == "postgresql" else "SELECT CONNECTION_ID()")
            kill = "SELECT pg_terminate_backend(%d, 9000)" if connection.vendor == "postgresql" else "KILL %d"
            services_of(cron).store.write(lambda session: session.run(kill % cursor.fetchone()))
        cron.schedule("mail", [4], key="lost")
    with transaction.atomic():
        cron.schedule("mail", [5], key="afterwards", delay="1h")
    assert keys() == ["afterwards", "kept 😀"]


def fences():
    @cron.hook()
    def fenced(displaced):
        with raises(transaction.TransactionManagementError):
            fence()
        runs = services_of(cron).store.tables.runs
        row = runs.c.id == current_run().id
        if displaced:
            services_of(cron).store.write(lambda session: session.execute(runs.delete().where(row)))
        try:
            with transaction.atomic():
                Order.objects.create(item=f"fenced {displaced}")
                fence()
                if options.lent:  # What a takeover would try.
                    with raises(Exception):
                        query = runs.select().where(row).with_for_update(nowait=True)
                        services_of(cron).store.write(lambda session: session.execute(query))
        except RunDisplaced:
            Order.objects.create(item="told")

    for displaced in (False, True):
        cron.schedule(fenced, [displaced])
        cron.run_due()
    assert [order.item for order in Order.objects.order_by("id")] == ["kept", "fenced False", "told"], cron.runs(fenced)
    assert cron.runs(fenced)[-1].status == "succeeded"


def checkpoints():
    seen, store = [], services_of(cron).store

    @cron.hook()
    def resumed():
        run = current_run()
        with transaction.atomic():
            run.checkpoint("kept")
            with rolled_back():
                run.checkpoint("in a savepoint")
            seen.append(run.last_checkpoint)
            seen.append(bool(connection.run_on_commit))
        with rolled_back():
            run.checkpoint("dropped")
        seen.append(run.last_checkpoint)
        store.write(lambda session: session.execute(store.tables.runs.delete().filter_by(id=run.id)))
        with raises(RunDisplaced), transaction.atomic():
            Order.objects.create(item="displaced")
            run.checkpoint("displaced")
        seen.append("refused")

    cron.schedule(resumed)
    cron.run_due()
    assert seen == [None, not options.lent, "kept", "refused"], (seen, cron.runs(resumed))
    assert not Order.objects.filter(item="displaced").exists()


def uses_tls():
    with transaction.atomic():
        assert cron.schedule("mail").id
    assert services_of(cron).store.read(lambda session: session.run("SHOW STATUS LIKE 'Ssl_cipher'").fetchone()[1])


def recovers_connections():
    used = []

    def use():
        Order.objects.create()
        used.append(connection.connection)

    cron.hook("plain")(use)

    @cron.hook("awaited")
    async def awaited():
        await sync_to_async(use)()

    def run_both():
        cron.schedule_many("plain", [{}, {}])
        cron.schedule_many("awaited", [{}, {}])
        assert cron.run_due().succeeded == 4, cron.runs()

    run_both()
    time.sleep(2.5)  # Past the server's wait_timeout.
    run_both()


def reuses_only_sound_connections():
    postgresql, used = connection.vendor == "postgresql", []

    def ask(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.description and cursor.fetchone()[0]

    def bare():
        connection.ensure_connection()
        return connection.connection

    def on_connect(connection, **_):
        if postgresql:
            connection.cursor().execute("SET statement_timeout = '77s'")

    def look():
        used.append(connection.connection)
        assert not Order.objects.exists() and connection.get_autocommit() and not connection.in_atomic_block
        if postgresql:
            assert (ask("SHOW statement_timeout"), ask("SHOW TIME ZONE")) == ("77s", "UTC")
            assert ask("SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7") == 0
        elif connection.vendor == "mysql":
            assert ask("SELECT @tenant IS NULL AND @@foreign_key_checks FROM DUAL") == 1
        else:
            assert ask("SELECT 'text'") == "text"
            assert ask("SELECT foreign_keys FROM pragma_foreign_keys") == 1
            with closing(sqlite3.connect(connection.settings_dict["NAME"], timeout=0)) as other:
                other.execute("BEGIN EXCLUSIVE")

    def kill_when_idle():
        number = ask("SELECT pg_backend_pid()" if postgresql else "SELECT CONNECTION_ID() FROM DUAL")
        doomed.append(f"SELECT pg_terminate_backend({number}, 9000)" if postgresql else f"KILL {number}")

    def leave_half_read():
        half_read.append(connection.cursor())
        half_read[-1].execute("SELECT name FROM sqlite_master").fetchone()

    @contextmanager
    def after_the_connections_are_put_away():
        yield
        while doomed:
            services_of(cron).store.write(lambda session: session.run(doomed.pop()))

    left_open, doomed, half_read = transaction.atomic(), [], []
    changes = [
        lambda: (left_open.__enter__(), Order.objects.create()),
        lambda: (transaction.set_autocommit(False), Order.objects.create()),
        lambda: (ask("BEGIN"), Order.objects.create()),
        lambda: ask("CREATE TEMPORARY TABLE shop_order (other INT)"),
        lambda: connection.execute_wrappers.append(lambda *_: 1 / 0),
    ]
    if postgresql:
        changes += [partial(ask, sql) for sql in ("SET TIME ZONE 'Asia/Tokyo'", "SELECT pg_advisory_lock(7)")]
        changes += [lambda: bare().cursor().execute("SET search_path = nowhere"), kill_when_idle]
    elif connection.vendor == "mysql":
        changes += [partial(ask, sql) for sql in ("SET foreign_key_checks = 0", "SELECT @tenant := 1 FROM DUAL")]
        changes += [kill_when_idle]
    else:
        changes += [
            lambda: bare().execute("PRAGMA foreign_keys = OFF"),
            lambda: setattr(bare(), "text_factory", bytes),
            lambda: bare().close(),
            leave_half_read,
        ]
    steps = [step for change in changes for step in (Order.objects.count, change, look)]

    connection_created.connect(on_connect)
    services_of(cron).registry.contexts.insert(0, after_the_connections_are_put_away)
    cron.hook("step")(lambda number: steps[number]())
    cron.run_due()  # Housekeeping has its turn now, or look() could meet its lock on an SQLite file.
    cron.schedule_many("step", [{"args": [number]} for number in range(len(steps))])
    assert cron.run_due().succeeded == len(steps), [run.error for run in cron.runs() if run.error]

    used.clear()
    cron.hook("query")(lambda: (Order.objects.count(), used.append(connection.connection)))
    cron.schedule_many("query", [{}] * 20)
    cron.run_due()
    assert len(set(map(id, used))) < 10  # A thread that was held up may have ended.
    while any(map(is_open, used)):
        time.sleep(0.05)


def is_open(raw):
    if connection.vendor != "sqlite":
        return not raw.closed if connection.vendor == "postgresql" else raw.open
    try:
        return raw.total_changes >= 0
    except sqlite3.ProgrammingError:
        return False


def changes_rows_newer_than_its_snapshot():
    cron.hook("mail")(lambda: None)
    for change in (lambda: cron.schedule("mail", key="k"), lambda: cron.cancel("mail")):
        cron.cancel("mail")
        cron.schedule("mail", key="k", every="hourly", at=time.time() - 60)
        with transaction.atomic():
            Order.objects.create(item=str(Order.objects.count()))
            other = threading.Thread(target=cron.run_due)
            other.start()
            other.join()
            change()
    assert (Order.objects.count(), len(cron.runs("mail")), keys()) == (2, 2, [])


assert options.driver in (None, services_of(cron).store.database.url.get_driver_name())
for check in options.checks:
    globals()[check]()
