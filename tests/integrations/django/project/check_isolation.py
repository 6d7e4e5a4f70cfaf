import os

import django
from django.core.management import call_command

django.setup()

from reusable.interface import signals  # noqa: E402
from shop.tasks import isolated  # noqa: E402

from scheduler.app import services_of  # noqa: E402
from scheduler.integrations.django import cron  # noqa: E402

finished_here = []
signals.task_finished.connect(lambda task_result, **_: finished_here.append(task_result.id), weak=False)
call_command("migrate", "shop")
returned, raised, died = results = [isolated.enqueue(how) for how in ("return", "raise", "die")]
cron.run_due(hooks=isolated.module_path)
services_of(cron).listeners.wait()
for result in results:
    result.refresh()
assert returned.return_value[0] != os.getpid() and returned.return_value[1:] == [returned.id, 0]
assert raised.errors[0].exception_class is AssertionError
assert died.status == "FAILED" and finished_here == [died.id]
