"""Writes for a store in another database than the site's, by processes that are killed."""

import asyncio
import itertools
import os
import random
import signal
import time
from unittest import TestCase

import django
from django.core.management import call_command
from django.db import connection, transaction

django.setup()

from reusable.interface import task  # noqa: E402
from shop.models import Order  # noqa: E402

from scheduler import ConfigurationError, current_run  # noqa: E402
from scheduler.app import services_of  # noqa: E402
from scheduler.integrations.django import cron  # noqa: E402
from scheduler.integrations.django.models import OutboxEntry  # noqa: E402

case, confirmed = TestCase(), []
call_command("migrate", "shop", verbosity=0)


@task
def confirm(item):
    confirmed.append(item)


def start(work):
    connection.close()
    if (pid := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(1)
    return pid


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_kill(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def killed_after_committing(writes):
    def work():
        with transaction.atomic():
            transaction.on_commit(die)
            writes()

    wait_for_kill(start(work))


def pending():
    return {event.key: event.args for event in cron.events("mail")}


def check_before_migrate_the_transaction_is_refused_whole():
    with case.assertRaisesRegex(ConfigurationError, "run manage.py migrate hookcron"), transaction.atomic():
        Order.objects.create()
        confirm.enqueue("refused")
    confirm.enqueue("outside a transaction")
    with case.assertNoLogs("hookcron", "WARNING"):
        cron.run_due()
    assert confirmed == ["outside a transaction"] and not Order.objects.exists()
    call_command("migrate", "hookcron", verbosity=0)


def check_a_later_pass_makes_the_writes_in_order():
    def first():
        cron.schedule_many("mail", [{"key": key} for key in "abc"])
        cron.cancel("mail", key="a")
        cron.schedule("mail", [2], key="b", if_exists="replace")

    killed_after_committing(first)
    killed_after_committing(lambda: (cron.cancel("mail", key="c"), cron.schedule("mail", [3], key="a")))
    assert pending() == {}
    cron.run_due()
    assert pending() == {"a": [3], "b": [2]} and not OutboxEntry.objects.exists()
    cron.cancel("mail")


def check_a_group_gets_its_summary():
    totals = []
    cron.hook("member")(lambda: None)
    cron.hook("summary")(lambda: totals.append(current_run().group.succeeded))
    killed_after_committing(lambda: cron.schedule_many("member", [{}, {}], then="summary"))
    cron.run_due(), cron.run_due()
    assert totals == [2]


def check_a_write_outside_a_transaction_does_not_overtake():
    async def cancel_on_the_loop():
        return cron.cancel("mail", key="a")

    for cancel in (lambda: cron.cancel("mail", key="a"), lambda: asyncio.run(cancel_on_the_loop())):
        killed_after_committing(lambda: cron.schedule("mail", key="a"))
        assert cancel() == 1
    killed_after_committing(lambda: cron.schedule("mail", ["older"], key="a", if_exists="replace"))
    cron.schedule("mail", ["newer"], key="a", if_exists="replace")
    cron.run_due()
    assert pending() == {"a": ["newer"]}
    cron.cancel("mail")


def check_a_result_is_found_before_any_pass():
    killed_after_committing(lambda: Order.objects.create(item=confirm.enqueue("asked for").id))
    assert confirm.get_result(Order.objects.get().item).status == "READY"
    Order.objects.all().delete()
    cron.run_due()


def check_a_write_that_was_moved_and_has_run_is_not_made_again():
    def die_at_delete(execute, sql, *rest):
        return die() if sql.startswith("DELETE") else execute(sql, *rest)

    def work():
        with connection.execute_wrapper(die_at_delete), transaction.atomic():
            confirm.enqueue("once")

    wait_for_kill(start(work))
    services_of(cron).dispatcher.run_now(cron.events(confirm.module_path))
    assert confirmed.count("once") == OutboxEntry.objects.count() == 1
    cron.run_due()
    assert (confirmed.count("once"), OutboxEntry.objects.count()) == (1, 0)


def check_a_pass_inside_a_transaction_moves_nothing_of_it():
    with transaction.atomic():
        cron.schedule("mail", key="rolled back")
        cron.run_due()
        transaction.set_rollback(True)
    transaction.set_autocommit(False)
    cron.schedule("mail", key="rolled back by hand")
    cron.run_due()
    transaction.rollback()
    transaction.set_autocommit(True)
    assert pending() == {}


def check_a_corrupt_row_or_another_stores_holds_up_nothing():
    OutboxEntry.objects.create(store_id="another", write="{}")
    OutboxEntry.objects.create(store_id=services_of(cron).store.ready(), write="not JSON")
    with case.assertLogs("hookcron", "ERROR") as logged, transaction.atomic():
        for number in range(120):
            cron.schedule("mail", key=str(number))
    assert len(logged.output) == 1 and "stays until you delete it" in logged.output[0]
    assert (cron.cancel("mail"), OutboxEntry.objects.all().delete()[0]) == (120, 2)


def check_kills_at_random_moments():
    def take_orders():
        for number in itertools.count():
            with transaction.atomic():
                confirm.enqueue(Order.objects.create(item=f"{os.getpid()} {number}").item)
                transaction.set_rollback(number % 4 == 3)
            if number == 0:
                os.write(ready, b".")

    confirmed.clear()
    chance, (wait, ready) = random.Random(1), os.pipe()
    for _ in range(120 if os.environ.get("HOOKCRON_TEST_FAULTS") == "full" else 6):
        pids = [start(take_orders) for _ in range(2)]  # Each also moves the other's writes.
        for _ in pids:
            os.read(wait, 1)
        for pid in pids:
            time.sleep(chance.uniform(0, 0.02))
            os.kill(pid, signal.SIGKILL)
            wait_for_kill(pid)
    while cron.run_due().succeeded or OutboxEntry.objects.exists():
        pass
    assert sorted(confirmed) == sorted(Order.objects.values_list("item", flat=True))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print("passed", name, flush=True)
