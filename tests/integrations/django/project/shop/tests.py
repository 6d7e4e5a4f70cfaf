import threading

from django.test import TestCase, TransactionTestCase
from shop.models import Order

from scheduler.integrations.django import cron


class Scheduling(TestCase):
    def test_in_a_test_case(self):
        assert cron.schedule("at once").id
        with self.captureOnCommitCallbacks(execute=True):
            self.client.post("/orders", {"delay": "0s"})
        assert cron.cancel("order.remind") == cron.cancel("shop.tasks.confirm") == 1
        assert not cron.events("clear_sessions")
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("hookcron")]


class Running(TransactionTestCase):
    def test_a_pass_on_request(self):
        self.client.post("/orders", {"delay": "0s"})
        assert cron.run_due().succeeded == 2
        assert Order.objects.get().reminders == 1
        later, earlier = cron.runs()
        assert earlier.finished_at <= later.started_at  # The database in memory cannot serve both at once.
