"""How a callback ends its run, and what is left of it afterwards."""

import gc
import weakref

import pytest

from scheduler import GiveUp, Snooze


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
