"""How a callback ends its run, and what is left of it afterwards."""

import asyncio
import gc
import weakref

import pytest

from scheduler import GiveUp, InvalidInput, Snooze, call


def give_up():
    raise GiveUp("the account is closed")


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=[pytest.mark.posix, pytest.mark.slow])])
def test_giving_up_skips_the_retries_and_alerts(local, isolate):
    local.hook("job", retries=3, on_failure="alert", isolate=isolate)(give_up)
    local.schedule("job")
    assert local.run_due().failed == 1
    (run,) = local.runs()
    assert run.error.endswith("GiveUp: the account is closed")
    assert [(event.hook, event.args) for event in local.events()] == [("alert", [run.id])]


@pytest.mark.parametrize(
    ("errors", "seen_as", "status", "due_in_hours"),
    [
        ([Snooze("2h")], Snooze, "snoozed", [2]),
        ([Snooze("2h"), ExceptionGroup("inner", [Snooze("3h")])], Snooze, "snoozed", [3]),
        ([GiveUp()], GiveUp, "failed", []),
        ([Snooze("2h"), GiveUp()], GiveUp, "failed", []),
        ([GiveUp(), Snooze("2h"), OSError()], ExceptionGroup, "failed", [1]),
    ],
)
def test_a_task_group_passes_on_a_snooze_or_a_give_up(local, errors, seen_as, status, due_in_hours):
    seen = []

    @local.around
    def watch(run):
        try:
            yield
        except Exception as error:
            seen.append(type(error))

    async def throw(error):
        raise error

    @local.hook(retries=1, backoff=["1h"])
    async def job():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(throw(error))

    local.schedule(job)
    local.run_due()
    (run,) = local.runs()
    assert (seen, run.status) == ([seen_as], status)
    assert [round((event.due_at - run.finished_at).total_seconds() / 3600) for event in local.events()] == due_in_hours


def test_an_arounds_task_group_passes_on_a_give_up(local):
    @local.around
    async def in_group(run):
        async with asyncio.TaskGroup():
            yield

    local.hook("job", retries=1)(give_up)
    local.schedule("job")
    local.run_due()
    assert local.runs()[0].verdict == "given_up"


async def give_up_later():
    give_up()


@pytest.mark.parametrize("callback", [give_up, give_up_later])
def test_a_traceback_starts_in_the_callback(local, caplog, callback):
    local.hook("job")(callback)
    local.schedule("job")
    local.run_due()
    (run,) = local.runs()
    assert run.error.splitlines()[1].endswith(f"in {callback.__name__}")
    assert run.error in caplog.text


@pytest.mark.parametrize("hook", [None, call(give_up)])
def test_a_call_in_place_of_a_hook_is_explained(local, hook):
    with pytest.raises(InvalidInput, match="without calling it"):
        local.cancel(hook)


class Data:
    pass


def fail(data):
    raise OSError(data)


def fail_from_another(data):
    try:
        fail(data)
    except OSError as error:
        raise ValueError from error


def snooze(data):
    raise Snooze("1h")


@pytest.mark.parametrize("end", [fail, fail_from_another, snooze, lambda data: data])
@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_runs_data_is_freed_when_it_ends(local, monkeypatch, kind, end):
    monkeypatch.setattr("scheduler.system.logs.logger.disabled", True)  # pytest keeps every record.
    alive, found = weakref.WeakSet(), []

    def job():
        found.append(len(alive))
        alive.add(data := Data())
        return end(data)

    async def async_job():
        return job()

    local.hook("job", timeout="1h")(job if kind == "plain" else async_job)
    local.schedule_many("job", [{}] * 5)
    gc.disable()
    try:
        local.run_due()
    finally:
        gc.enable()
    assert found == [0] * 5
