"""``cron.carry`` and ``@cron.around``."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from uuid import UUID

import pytest

from scheduler import GiveUp, InvalidInput, Snooze, current_run
from tests.cli.commands import hookcron, write_app
from tests.integrations.sites import finish

tenant = contextvars.ContextVar("tenant", default="nobody")


@pytest.fixture
def local(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@contextlib.contextmanager
def serving(value):
    token = tenant.set(value)
    try:
        yield
    finally:
        tenant.reset(token)


def in_style(style, function):
    async def coroutine(*args):
        return function(*args)

    return coroutine if style == "async" else function


def around_in_style(style, generator):
    async def asynchronous(run):
        with contextlib.contextmanager(generator)(run):
            await asyncio.sleep(0)
            yield

    return asynchronous if style == "async" else generator


STYLES = ["plain", "async"]
each_callback = pytest.mark.parametrize("callback", STYLES)
each_around = pytest.mark.parametrize("around", STYLES)


def test_a_value_stays_through_retries_and_snoozes(cron):
    cron.carry(tenant)
    value = {"name": "é😀", "too long to read ahead": "x" * 100_000}
    seen, endings = [], [ValueError(), Snooze(0), GiveUp(), None]

    @cron.hook(retries=5, backoff=0)
    def job():
        seen.append(tenant.get())
        tenant.set("changed by the run")
        if ending := endings.pop(0):
            raise ending

    with serving(value):
        assert cron.schedule(job).carried == {"tenant": value}
    for _ in range(3):
        cron.run_due()
    with serving("the operator"):
        cron.retry(cron.runs()[0].id)
    cron.run_due()
    assert seen == [value] * 4


@each_callback
def test_no_value_leaks_from_another_run_or_from_the_trigger(make_cron, sqlite_url, callback):
    cron, seen = make_cron(sqlite_url, threads=1), {}
    cron.carry(tenant)

    def job(name):
        seen[name] = tenant.get()
        tenant.set("changed by the run")

    cron.hook("job")(in_style(callback, job))
    with serving("ada"):
        cron.schedule("job", ["one"])
        asyncio.run(cron.aschedule("job", ["awaited"]))
        cron.schedule_many("job", [{"args": ["many"]}])
        cron.schedule("job", ["recurring"], every="daily")
        cron.schedule("job", ["replaced"], key="k")
    with serving(None):
        cron.schedule("job", ["replaced"], key="k", if_exists="replace")
    cron.schedule("job", ["unset"])
    with serving("the visitor"):
        cron.run_due()
    expected = {"one": "ada", "awaited": "ada", "many": "ada", "replaced": None}
    assert seen == {**expected, "recurring": "nobody", "unset": "nobody"}


def test_a_run_passes_its_values_on_to_what_it_schedules(local):
    local.carry(tenant)
    local.hook("job")(lambda: local.schedule("next"))
    with serving("ada"):
        local.schedule("job")
    local.run_due()
    assert [event.carried for event in local.events("next")] == [{"tenant": "ada"}]


def test_a_process_that_does_not_carry_the_variable_leaves_it_alone(local, make_cron, sqlite_url):
    local.carry(tenant)
    with serving("ada"):
        local.schedule("job")
    other, seen = make_cron(sqlite_url), []
    other.hook("job")(lambda: seen.append(tenant.get()))
    other.run_due()
    assert seen == ["nobody"]


def test_values_survive_export_and_import(local, make_cron, tmp_path):
    local.carry(tenant)
    with serving("ada"):
        local.schedule("job")
    hookcron(local, "export", tmp_path / "events.json")
    other = make_cron(f"sqlite:///{tmp_path}/other.db")
    hookcron(other, "import", tmp_path / "events.json")
    assert other.events()[0].carried == {"tenant": "ada"}


@pytest.mark.parametrize(
    ("value", "message"),
    [(UUID(int=1), r"\['tenant'\] is of type UUID"), ("x" * 600_000, "limit")],
    ids=["type", "size"],
)
def test_a_value_that_cannot_be_stored_is_refused(local, value, message):
    local.carry(tenant)
    with serving(value), pytest.raises(InvalidInput, match=message):
        local.schedule("job", ["x" * 600_000])
    assert local.events() == []


def test_what_cannot_be_carried_or_entered_is_refused(local):
    def no_run():
        yield

    assert local.carry(tenant) is local.carry(tenant) is tenant
    for register, given, message in [
        (local.carry, "tenant", "takes a contextvars.ContextVar"),
        (local.carry, contextvars.ContextVar("tenant"), "another variable called 'tenant'"),
        (local.around, lambda run: None, "yields once"),
        (local.around, contextlib.contextmanager(no_run), "without @contextmanager"),
        (local.around, no_run, "one argument"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            register(given)


@each_around
@each_callback
def test_arounds_nest_about_all_callbacks_and_set_their_variables(local, around, callback):
    steps = []

    def outer(run):
        steps.append(("enter", run is current_run(), run.args))
        with serving("ada"):
            yield
        steps.append("left")

    def inner(run):
        steps.append(tenant.get())
        yield
        steps.append("leaving")

    local.around(around_in_style(around, outer))
    local.around(inner)
    local.hook("job", priority=1)(in_style(callback, lambda number: sys.exit(0)))
    local.hook("job", keep_result=True)(in_style(callback, lambda number: steps.append(tenant.get()) or number))
    local.schedule("job", [7])
    local.run_due()
    assert steps == [("enter", True, [7]), "ada", "ada", "leaving", "left"]
    assert local.runs()[0].result == 7


@pytest.mark.parametrize(("around", "callback"), [("plain", "plain"), ("plain", "async"), ("async", "async")])
def test_an_around_is_in_the_callbacks_thread_or_task(local, around, callback):
    places = []

    def note():
        places.append(asyncio.current_task() if callback == "async" else threading.current_thread())

    def generator(run):
        note()
        yield
        note()

    local.around(around_in_style(around, generator))
    local.hook("job")(in_style(callback, note))
    local.schedule("job")
    local.run_due()
    assert places == [places[0]] * 3


@each_around
@each_callback
def test_an_around_may_replace_an_exception_but_not_swallow_it(local, around, callback):
    seen = []

    def generator(run):
        if run.args == ["refused"]:
            raise GiveUp("no such tenant")
        try:
            yield
        except BaseException as error:
            seen.append(type(error))
            if run.args == ["replaced"]:
                raise Snooze("1h") from None

    def job(name):
        raise {"snoozes": Snooze("1h"), "exits": SystemExit(3)}.get(name, KeyError(name))

    local.around(around_in_style(around, generator))
    local.hook("job")(in_style(callback, job))
    local.schedule_many("job", [{"args": [name]} for name in ("refused", "fails", "exits", "snoozes", "replaced")])
    local.run_due()
    assert seen == [KeyError, SystemExit, Snooze, KeyError]
    runs = local.runs()[::-1]
    assert [run.status for run in runs] == ["failed", "failed", "failed", "snoozed", "snoozed"]
    assert "no such tenant" in runs[0].error
    assert runs[1].error.endswith("KeyError: 'fails'")


@each_callback
def test_a_timeout_ends_an_around_that_waits(local, callback):
    called = []

    @local.around
    async def waits(run):
        await asyncio.Event().wait()
        yield

    local.hook("job", timeout=0.1)(in_style(callback, lambda: called.append(True)))
    local.schedule("job")
    assert (local.run_due().timed_out, called) == (1, [])


def test_an_around_that_never_yields_fails_the_run(local):
    @local.around
    def skips(run):
        yield from ()

    local.hook("job")(lambda: None)
    local.schedule("job")
    assert local.run_due().failed == 1


ISOLATED = """
    import contextvars, uuid
    tenant, entered = contextvars.ContextVar("tenant"), contextvars.ContextVar("entered")
    cron.carry(tenant)

    @cron.hook(isolate=True, keep_result=True)
    def job(customer: uuid.UUID):
        return [tenant.get(), entered.get(), customer.int]
"""
AROUND = """
from jobs import cron, entered

@cron.around
async def enter(run):
    entered.set(run.hook)
    yield
"""


def test_an_isolated_run_has_what_another_module_registered(local, sqlite_url, spawn, tmp_path):
    write_app(tmp_path, sqlite_url, ISOLATED)
    (tmp_path / "wiring.py").write_text(AROUND)
    local.carry(tenant)
    with serving("ada"):
        local.schedule("job", [UUID(int=5)])
    finish(spawn("import wiring; wiring.cron.run_due()"))
    assert [(run.error, run.result) for run in local.runs()] == [(None, ["ada", "job", 5])]


def test_an_isolated_run_does_not_go_without_an_around(local, sqlite_url, spawn, tmp_path):
    write_app(tmp_path, sqlite_url, ISOLATED)
    local.schedule("job", [UUID(int=5)])
    finish(spawn(AROUND + "cron.run_due()"))
    assert "does not repeat the worker's cron.around(enter)" in local.runs()[0].error
