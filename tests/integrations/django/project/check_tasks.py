"""Django's task interface, on a live store. Each check leaves nothing due."""

import asyncio
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from unittest import TestCase
from unittest.mock import patch
from uuid import uuid4

import django
from django.conf import settings
from django.core import checks
from django.core.management import call_command
from django.db import connection, transaction
from django.test import override_settings
from django.utils import timezone, translation

django.setup()

from reusable import tasks  # noqa: E402
from reusable.interface import InvalidTask, default_task_backend, exceptions, signals, task  # noqa: E402
from shop import beside_a_view, models, more_tasks  # noqa: E402

from scheduler import ConfigurationError, GiveUp, InvalidInput  # noqa: E402
from scheduler.app import services_of  # noqa: E402
from scheduler.integrations.django import cron  # noqa: E402
from scheduler.integrations.django.tasks import Backend, policies  # noqa: E402

raises = TestCase().assertRaisesRegex
heard = []
call_command("migrate", "hookcron", verbosity=0)
with connection.schema_editor() as editor:
    editor.create_model(models.Order)


def hear(signal, sender, task_result, **_):
    assert sender is Backend
    name = next(name for name in ("enqueued", "started", "finished") if getattr(signals, f"task_{name}") is signal)
    heard.append((task_result.id, f"{name} {task_result.status}"))


for each in (signals.task_enqueued, signals.task_started, signals.task_finished):
    each.connect(hear)


def signals_of(result):
    services_of(cron).listeners.wait()
    return [what for result_id, what in heard if result_id == result.id]


def ran(result, **only):
    cron.run_due(**only)
    result.refresh()
    return result


def manage(*args):
    return subprocess.run([sys.executable, "manage.py", *args], check=True, capture_output=True, text=True).stdout


def check_a_schedule():
    cron.run_due()
    (run,) = cron.runs("shop.more_tasks.hourly")
    assert more_tasks.hourly.get_result(str(run.event_id)).return_value == 1
    services_of(cron).dispatcher.run_now(cron.events("shop.more_tasks.hourly"))
    assert more_tasks.hourly.get_result(str(run.event_id)).attempts == 1
    assert not cron.events("shop.more_tasks.hourly@mail")


def check_a_result_from_start_to_end():
    result = tasks.echo.enqueue((1, 2), "é", mapping={3: models.models.TextChoices("Size", "BIG").BIG})
    assert (result.status, result.attempts, result.started_at, result.backend) == ("READY", 0, None, "default")
    assert abs(result.enqueued_at - timezone.now()) < timedelta(seconds=30)
    assert tasks.echo.get_result(result.id) == result
    assert [event.kwargs["mapping"] for event in cron.events("reusable.tasks.echo")] == [{"3": "BIG"}]

    assert ran(result).return_value == [[[1, 2], "é"], {"mapping": {"3": "BIG"}}]
    assert (result.attempts, result.errors) == (1, [])
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert signals_of(result) == ["enqueued READY", "started RUNNING", "finished SUCCESSFUL"]
    with raises(exceptions.TaskResultMismatch, "echo"):
        tasks.mail.get_result(result.id)
    for wrong in ("", "0", "999999", "9" * 30, "1e3", None, str(cron.schedule("no task", delay="1h").id)):
        with raises(exceptions.TaskResultDoesNotExist, ""):
            default_task_backend.get_result(wrong)
    with raises(TypeError, "Unsupported"):
        tasks.echo.enqueue(object())


def check_an_id_cannot_be_guessed():
    result, other = tasks.echo.enqueue("private"), tasks.echo.enqueue()
    event = cron.events("reusable.tasks.echo")[0]
    for _ in ("waiting", "done"):
        for guess in (event.id, f"{event.id}{other.id[-30:]}", f"0{result.id}"):
            with raises(exceptions.TaskResultDoesNotExist, ""):
                tasks.echo.get_result(str(guess))
        assert ran(result).return_value == [["private"], {}]
    assert cron.outcome(result.id) == cron.outcome(int(result.id)) == cron.outcome(event) is not None
    assert "reusable.tasks.echo" in manage("hookcron", "runs", "list", "--event", result.id)
    as_release_2_stored_it = cron.schedule("reusable.tasks.echo", ["old"])
    assert ran(tasks.echo.get_result(str(as_release_2_stored_it.id))).return_value == [["old"], {}]


def check_arguments_come_back_by_their_annotation():
    customer, amounts, day = uuid4(), [Decimal("1.10")], date(2030, 1, 2)
    result = more_tasks.typed.enqueue(customer, amounts, (1,), day=day)
    assert (result.args, result.kwargs) == ([str(customer), ["1.10"], [1]], {"day": "2030-01-02"})
    assert ran(result).return_value == repr([customer, amounts, [1], day])
    with raises(TypeError, "Unsupported type"):
        more_tasks.typed.enqueue(customer, amounts, day, day=day)
    with raises(TypeError, "pass its id"):
        tasks.echo.enqueue(models.Order())
    with raises(InvalidInput, "'customer'"):
        more_tasks.typed.enqueue("no UUID", amounts, day=day)
    outdated = cron.schedule(more_tasks.typed.module_path, [7, []], {"day": "2030-01-02"})
    result = ran(more_tasks.typed.get_result(str(outdated.id)))
    assert result.status == "FAILED" and "'customer'" in result.errors[0].traceback


def check_each_resumes_a_queryset_in_order_of_primary_key():
    readers, registry = [f"reader {number}" for number in "3142"], services_of(cron).registry
    with patch("scheduler.integrations.django.querysets._PAGE", 2):
        for walk in (more_tasks.walks, more_tasks.walks_async):
            models.Order.objects.all().delete()
            models.Order.objects.bulk_create(models.Order(item=item) for item in readers)
            more_tasks.seen.clear()
            registry.interrupt_after = 3
            result = ran(walk.enqueue())
            assert (result.status, more_tasks.seen) == ("READY", readers[:3])
            models.Order.objects.exclude(item__in=readers[2:]).delete()
            registry.interrupt_after = None
            assert (ran(result).status, more_tasks.seen) == ("SUCCESSFUL", readers)
            assert cron.outcome(result.id).progress.total == 4
    assert ran(more_tasks.walks_in_its_own_order.enqueue()).return_value == sorted(readers[2:])


def check_carried_values_and_arounds():
    seen = []
    cron.carry(more_tasks.tenant)

    @cron.around
    def in_language(run):
        if "context" in run.hook:
            seen.append(more_tasks.tenant.get())
        with translation.override("de"):
            yield

    token = more_tasks.tenant.set("acme")
    with transaction.atomic():
        results = [more_tasks.tells_context.enqueue(), more_tasks.tells_context_async.enqueue()]
    more_tasks.tenant.reset(token)
    results.append(more_tasks.tells_context.enqueue())
    assert [ran(result).return_value for result in results] == [["acme", "de"], ["acme", "de"], [None, "de"]]
    assert sorted(map(str, seen)) == ["None", "acme", "acme"]


def check_coroutines():
    result = asyncio.run(tasks.awaited.aenqueue("value"))
    cron.run_due()
    asyncio.run(result.arefresh())
    assert result.return_value == ["value", result.id, 1, "RUNNING"]


def check_errors():
    result = ran(tasks.broken.enqueue())
    (error,) = result.errors
    assert (result.status, error.exception_class) == ("FAILED", tasks.Odd) and "the cause" in error.traceback
    assert signals_of(result)[-1] == "finished FAILED"
    assert error.traceback.endswith("Odd: first line\nos.system: second line\n")
    for status in (0, "a reason"):
        (error,) = ran(more_tasks.exits.enqueue(status)).errors
        assert error.exception_class is SystemExit and error.traceback.endswith(f"SystemExit: {status}\n")
    assert ran(tasks.unstorable.enqueue()).errors[0].exception_class is TypeError


def check_retries_from_the_settings():
    result = ran(tasks.flaky.enqueue())
    assert (result.status, result.attempts, len(result.errors), result.finished_at) == ("READY", 1, 1, None)
    assert ran(ran(result)).return_value == [result.id, 2]
    assert result.attempts == 3 and result.started_at < result.last_attempted_at
    assert signals_of(result) == ["enqueued READY", *["started RUNNING"] * 3, "finished SUCCESSFUL"]


def fails():
    raise ValueError


def check_policies_as_options_of_the_decorator():
    with raises(InvalidInput, "did you mean 'retries'"):
        task(retry=1)(fails)
    result = task(retries=1, backoff=0, priority=3)(fails).using(queue_name="mail").enqueue()
    assert (ran(result).status, ran(result).status, result.attempts) == ("READY", "FAILED", 2)


def check_a_snooze_is_no_attempt():
    result = ran(more_tasks.snoozes.enqueue())
    assert (result.status, result.attempts, result.errors) == ("READY", 0, [])
    assert ran(result).return_value == [result.id, 1]
    result = ran(more_tasks.snoozes_in_a_group.enqueue())
    assert (result.status, signals_of(result)) == ("READY", ["enqueued READY", "started RUNNING"])
    cron.cancel(more_tasks.snoozes_in_a_group.module_path)


def check_timeouts():
    result = ran(more_tasks.slow.enqueue())
    assert (result.status, result.errors[0].exception_class) == ("FAILED", TimeoutError)
    assert signals_of(result) == ["enqueued READY", "started RUNNING", "finished FAILED"]
    result = ran(more_tasks.late.enqueue())
    assert (result.return_value, result.errors) == ("done", [])
    assert signals_of(result) == ["enqueued READY", "started RUNNING", "finished SUCCESSFUL"]


def check_giving_up_and_a_retry_by_hand():
    result = ran(more_tasks.gives_up_at_first.enqueue())
    assert (result.status, result.attempts, result.errors[0].exception_class) == ("FAILED", 1, GiveUp)
    cron.retry(cron.outcome(result.id).id)
    result.refresh()
    assert (result.status, result.finished_at) == ("READY", None)
    assert (ran(result).return_value, result.attempts, len(result.errors)) == (result.id, 2, 1)
    assert [each for each in signals_of(result) if "finished" in each] == ["finished FAILED", "finished SUCCESSFUL"]


def check_a_failure_after_a_cancel_is_the_end():
    result = ran(more_tasks.cancels_itself.enqueue())
    assert (result.status, signals_of(result)[1:]) == ("FAILED", ["started RUNNING", "finished FAILED"])


def check_a_moved_task_keeps_its_events_and_results():
    """The events are renamed in the store, since only the old code would write those names."""
    old = [cron.schedule("x.placeholder").id for _ in range(2)]
    store = services_of(cron).store
    for event_id, hook in zip(old, ("old.tasks.moved", "old.tasks.moved@mail"), strict=True):
        store.write(partial(store.events.change, event_id=event_id, hook=hook))
    results = [more_tasks.moved.get_result(str(event_id)) for event_id in old]
    assert [result.task.queue_name for result in results] == ["default", "mail"]
    assert [ran(result).return_value for result in results] == ["moved"] * 2


def check_priorities():
    tasks.order.clear()
    results = [tasks.echo.using(priority=number).enqueue(number) for number in (0, -100, 100)]
    assert [tasks.echo.get_result(result.id).task.priority for result in results] == [0, -100, 100]
    cron.run_due()
    assert [run.args for run in cron.runs("reusable.tasks.echo", limit=3)] == [[-100], [0], [100]]


def check_run_after():
    later = timezone.now() + timedelta(days=1)
    result = ran(tasks.echo.using(run_after=later).enqueue(x=1))
    assert result.status == "READY" and result.enqueued_at <= timezone.now()
    found = tasks.echo.get_result(result.id)
    assert (found.task.run_after, found.kwargs) == (later, {"x": 1})
    assert cron.cancel("reusable.tasks.echo") == 1
    assert ran(tasks.echo.using(run_after=later - timedelta(days=2)).enqueue(x=1)).return_value == [[], {"x": 1}]
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        naive = datetime(2100, 1, 1, 9)  # noqa: DTZ001
        assert tasks.echo.get_result(tasks.echo.using(run_after=naive).enqueue().id).task.run_after == naive
    assert [event.due_at.hour for event in cron.events("reusable.tasks.echo")] == [0]


def check_queues():
    declared, moved = tasks.mail.enqueue(), tasks.echo.using(queue_name="mail").enqueue()
    unlisted = tasks.echo.using(backend="any queue", queue_name="made up").enqueue()
    assert ran(declared, queues="default").status == ran(moved, queues="default").status == "READY"
    found = tasks.echo.get_result(unlisted.id)
    assert (found.status, found.backend, found.task.queue_name) == ("SUCCESSFUL", "any queue", "made up")
    assert ran(declared, queues="mail").is_finished and tasks.echo.get_result(moved.id).is_finished
    assert tasks.echo.get_result(moved.id).task.queue_name == "mail"
    with raises(InvalidTask, "not valid"):
        tasks.echo.using(queue_name="made up")


def check_tasks_run_side_by_side_unless_they_name_a_lock():
    results = [tasks.meet.enqueue() for _ in range(3)]
    assert [ran(result).status for result in results] == ["SUCCESSFUL"] * 3
    result = more_tasks.locked.enqueue()
    with cron.lock("ledger"):
        assert ran(result).status == "READY"
    assert ran(result).status == "SUCCESSFUL"


def check_tasks_that_read_and_then_write_do_not_fail_one_another():
    results = [more_tasks.reads_then_writes.enqueue() for _ in range(40)]
    assert cron.run_due().succeeded == 40, [ran(result).errors for result in results]


def check_transactions():
    with transaction.atomic():
        dropped = tasks.mail.enqueue()
        transaction.set_rollback(True)
    with transaction.atomic():
        models.Order.objects.create()
        kept = tasks.mail.enqueue()
        kept.refresh()
        assert kept.status == "READY" and not cron.events("reusable.tasks.mail")
    assert ran(kept).return_value == "sent"
    with raises(exceptions.TaskResultDoesNotExist, dropped.id):
        dropped.refresh()


def check_a_worker_runs_only_what_its_own_code_defines():
    found = [tasks.mail.enqueue(), tasks.echo.using(queue_name="mail").enqueue()]
    found.append(tasks.elsewhere.using(backend="default").enqueue())
    found.append(beside_a_view.hidden.enqueue())
    found.append(beside_a_view.hidden_and_isolated.enqueue())
    unknown = more_tasks.locked.enqueue()  # Neither a tasks.py nor the URLs import it.
    manage("hookcron", "tick")
    assert [default_task_backend.get_result(result.id).status for result in found] == ["SUCCESSFUL"] * 5
    assert more_tasks.locked.get_result(unknown.id).status == "READY"

    stored = cron.schedule("this.task")  # Importing the module `this` would print a poem.
    cron.run_due()
    with raises(exceptions.TaskResultDoesNotExist, "no task that this process defines"):
        default_task_backend.get_result(str(stored.id))
    assert "this" not in sys.modules
    assert ("unknown_hook", "this.task") in [(finding.kind, finding.hook) for finding in cron.health().findings]


def late_comer():
    return 1


def check_an_alias_that_cannot_be_imported_breaks_no_other():
    with override_settings(TASKS={**settings.TASKS, "missing": {"BACKEND": "does.not.exist"}}):
        assert ran(task(late_comer).using(queue_name="mail").enqueue()).return_value == 1


def needs_an_argument(value):
    pass


def has_a_wrong_rate():
    pass


NAMELESS = [lambda: None]


def check_health_of_pending_arguments():
    def unfit():
        return [finding.message for finding in cron.health().findings if finding.kind == "arguments"]

    hook = tasks.awaited.module_path
    tasks.awaited.enqueue(value=1)
    assert unfit() == []
    cron.schedule(hook)  # As before a deploy added the parameter.
    assert "missing a required argument: 'value'" in unfit()[0]
    cron.cancel(hook)


def check_mistakes():
    with raises(InvalidInput, "did you mean 'retries'"):
        policies(retry=1)
    with raises(InvalidInput, r"@task\(queue_name"):
        policies(queue="mail")
    with raises(InvalidInput, "below @task"):
        policies(retries=1)(tasks.echo)
    with raises(InvalidTask, "passes no arguments"):
        task(policies(every="hourly")(needs_an_argument))
    with raises(InvalidTask, "has_a_wrong_rate.*rate"):
        task(policies(rate="fast")(has_a_wrong_rate))
    with raises(InvalidTask, "lambda"):
        task(NAMELESS[0])
    for params in ({"QUEUES": "mail"}, {"OPTIONS": {"THREADS": 2}}, {"OPTIONS": {"POLICIES": {"a": {"retry": 1}}}}):
        with raises(ConfigurationError, r'TASKS\["default"\]'):
            Backend("default", params)
    assert not checks.run_checks()
    ours = {"BACKEND": f"{Backend.__module__}.Backend", "OPTIONS": {"POLICIES": {"reusable.tasks.ecko": {}}}}
    with override_settings(TASKS={"default": ours}):
        assert "did you mean 'reusable.tasks.echo'" in checks.run_checks()[0].msg


for name, check in list(globals().items()):
    if name.startswith("check_") and (name[6:] in sys.argv or not sys.argv[1:]):
        check()
        print("passed", name)
