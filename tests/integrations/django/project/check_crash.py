import subprocess
import sys
import time

import django

django.setup()

from reusable.interface import signals  # noqa: E402
from shop.tasks import dies  # noqa: E402

from scheduler import SchedulerError  # noqa: E402
from scheduler.integrations.django import cron  # noqa: E402

finished = []
signals.task_finished.connect(lambda task_result, **_: finished.append(task_result), weak=False)
result = dies.enqueue()
assert subprocess.run([sys.executable, "manage.py", "hookcron", "tick", "--hook", dies.module_path]).returncode == 9
while not finished:
    cron.run_due(hooks=dies.module_path)
    time.sleep(0.1)
result.refresh()
assert finished == [result]
assert (result.status, result.attempts, result.errors[0].exception_class) == ("FAILED", 1, SchedulerError)
