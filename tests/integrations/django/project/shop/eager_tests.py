from django.db import transaction
from django.test import TestCase, TransactionTestCase, override_settings
from reusable import tasks
from shop import more_tasks
from shop.models import Order

from scheduler import SchedulerError
from scheduler.integrations.django import cron

eager = override_settings(HOOKCRON={"EAGER": True})


@eager
class InATestCase(TestCase):
    def test_tasks_and_their_tasks_see_the_tests_rows(self):
        Order.objects.create()
        result = more_tasks.order_and_count.enqueue()
        result.refresh()
        assert more_tasks.count_orders.get_result(result.return_value[0]).return_value == Order.objects.count() == 2

    def test_a_views_block_needs_djangos_way_to_commit(self):
        self.addCleanup(cron.cancel, "order.remind")
        with self.captureOnCommitCallbacks(execute=True):
            self.client.post("/orders", {"delay": "0s"})
            self.client.post("/orders", {"delay": "1h"})
        assert list(Order.objects.order_by("id").values_list("confirmed", "reminders")) == [(True, 1), (True, 0)]

    def test_a_failure_reaches_the_test(self):
        with self.assertRaisesRegex(tasks.Odd, "first line"):
            tasks.broken.enqueue()
        with self.assertRaisesRegex(SchedulerError, "timed_out"):
            more_tasks.late.enqueue()

    def test_what_was_scheduled_before_stays(self):
        self.addCleanup(cron.cancel, "reusable.tasks.broken")
        with self.settings(HOOKCRON={}):
            waiting = tasks.broken.enqueue()
        tasks.order.clear()
        cron.schedule_many("reusable.tasks.echo", [{"args": [1]}, {"args": [2], "priority": 0}])
        waiting.refresh()
        assert (tasks.order, waiting.status) == ([(2,), (1,)], "READY")

    async def test_from_a_coroutine(self):
        await Order.objects.acreate()
        result = await more_tasks.count_orders.aenqueue()
        await result.arefresh()
        assert result.return_value == 1


@eager
class WithRealCommits(TransactionTestCase):
    def test_it_runs_at_the_commit_and_not_after_a_rollback(self):
        tasks.order.clear()
        with transaction.atomic():
            tasks.echo.enqueue("dropped")
            transaction.set_rollback(True)
        with transaction.atomic():
            tasks.echo.enqueue("kept")
            assert not tasks.order
        assert tasks.order == [("kept",)]
        with self.assertRaises(tasks.Odd), transaction.atomic():
            Order.objects.create()
            tasks.broken.enqueue()
        more_tasks.order_and_count.enqueue()
        assert Order.objects.count() == 2
