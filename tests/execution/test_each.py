"""``current_run().each``: every item once, however often the run is interrupted."""

import asyncio
import signal
from datetime import UTC, date, datetime
from decimal import Decimal
from http import HTTPStatus
from pathlib import PurePosixPath
from uuid import UUID

import anyio
import pytest
import sqlalchemy as sa

from scheduler import Progress, Scheduler, Snooze, current_run
from scheduler.testing import hookcron as hookcron
from tests.cli.commands import write_app
from tests.support.waiting import wait_until


@pytest.fixture
def app():
    return Scheduler("sqlite:///unused.db")


def loop_over(app, items, **policies):
    seen = []

    @app.hook("job", **policies)
    def job():
        for item in current_run().each(items):
            seen.append(item)
        seen.append("end")

    return seen


@pytest.mark.parametrize(
    "items",
    [
        [-1, 0, 9, 10],
        ["", "a", "b", "é"],
        list(HTTPStatus)[:4],
        [Decimal("9.5"), Decimal("10"), Decimal("10.000000000000000000001"), Decimal("11")],
        [UUID(int=number) for number in (1, 2, 10, 2**127)],
        [(date(2030, 1, 1), 9), (date(2030, 1, 1), 10), (date(2030, 1, 2), 1), (date(2030, 2, 1), 0)],
        [datetime(2030, 1, 1, 0, 0, 0, micro, UTC) for micro in range(4)],
        sorted(map(PurePosixPath, ["a.b", "a/b", "a/c", "b"])),
    ],
    ids=lambda items: type(items[0]).__name__,
)
def test_a_run_that_is_interrupted_goes_on_with_the_next_item(app, hookcron, items):
    seen, sandbox = loop_over(app, items), hookcron(app)
    app.schedule("job")
    runs = [run for _ in items for run in sandbox.run_due(interrupt_after=1)]
    assert seen == [*items, "end"]
    assert [run.status for run in runs] == ["snoozed"] * 3 + ["succeeded"]
    assert [(run.attempt, run.progress) for run in runs] == [(1, Progress(done, 4)) for done in (1, 2, 3, 4)]


def test_a_set_is_taken_in_order(app, hookcron):
    seen, sandbox = loop_over(app, {8, 1, 2}), hookcron(app)
    app.schedule("job")
    sandbox.run_due(interrupt_after=1)
    sandbox.run_due()
    assert seen == [1, 2, 8, "end"]


def test_a_querys_rows_are_their_own_keys(app, hookcron):
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        rows = connection.execute(sa.text("select 1, 'b' union select 2, 'a' order by 1")).all()
    seen, sandbox = loop_over(app, rows), hookcron(app)
    app.schedule("job")
    sandbox.run_due(interrupt_after=1)
    sandbox.run_due()
    assert seen == [(1, "b"), (2, "a"), "end"]


def test_a_key_that_is_no_function_is_refused(local):
    local.hook("job")(lambda: current_run().each([{"id": 1}], key="id"))
    local.schedule("job")
    local.run_due()
    assert "key of each() must be a function" in local.runs()[0].error


def test_it_goes_by_key_when_the_items_have_changed(app, hookcron):
    items = [1, 3, 5, 7]
    seen, sandbox = loop_over(app, items), hookcron(app)
    app.schedule("job")
    sandbox.run_due(interrupt_after=2)
    items[:] = [2, 4, 7]
    sandbox.run_due()
    assert seen == [1, 3, 4, 7, "end"]


def test_a_hand_over_does_not_expire(app, hookcron):
    seen, sandbox = loop_over(app, [1, 2], expires="1m"), hookcron(app)
    app.schedule("job")
    sandbox.run_due(interrupt_after=1)
    sandbox.advance("1h")
    sandbox.run_due()
    assert seen == [1, 2, "end"]


def test_a_retry_starts_with_the_item_in_hand(cron):
    seen = []

    async def numbers():
        for number in range(4):
            yield {"id": number}

    @cron.hook(retries=1, backoff=0)
    async def job():
        async for item in current_run().each(numbers(), key=lambda item: item["id"]):
            seen.append(item["id"])
            assert seen != [0, 1, 2]

    cron.schedule(job)
    wait_until(lambda: cron.run_due().succeeded)
    assert seen == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("items", "ran", "cause"),
    [
        ([1, 3, 2], [1, 3], "ascend"),
        ([1, 1], [1], "ascend"),
        ([1, "a"], [1], "compare"),
        ([{}], [], "type dict"),
        ([1, float("inf")], [1], "inf"),
    ],
)
def test_a_bad_key_is_an_error_before_its_item_runs(local, items, ran, cause):
    seen = loop_over(local, items)
    local.schedule("job")
    assert (local.run_due().failed, seen) == (1, ran)
    assert cause in local.runs()[0].error


@pytest.mark.parametrize(
    "misuse",
    [
        lambda run: (run.each([1]), run.checkpoint(1)),
        lambda run: (run.checkpoint(1), run.each([1])),
        lambda run: (run.each([1]), run.each([2])),
    ],
)
def test_a_run_has_one_checkpoint(local, misuse):
    local.hook("job")(lambda: misuse(current_run()))
    local.schedule("job")
    local.run_due()
    assert "a run has one checkpoint" in local.runs()[0].error


def test_a_checkpoint_of_older_code_is_not_taken_for_a_key(local):
    @local.hook()
    def job():
        run = current_run()
        if run.last_checkpoint is None:
            run.checkpoint(1)
            raise Snooze(0)
        list(run.each([1, 2]))

    local.schedule(job)
    wait_until(lambda: local.run_due().failed)
    assert "restart=True" in local.runs()[0].error


def test_a_hand_over_takes_no_item_from_an_iterator_that_cannot_give_it_again(app, hookcron):
    seen, sandbox = loop_over(app, iter([1, 2, 3])), hookcron(app)
    app.schedule("job")
    assert [run.status for run in sandbox.run_due(interrupt_after=1) + sandbox.run_due()] == ["snoozed", "succeeded"]
    assert seen == [1, 2, 3, "end"]


@pytest.mark.parametrize("wraps_it", [False, True])
def test_a_callback_that_catches_the_hand_over_loses_no_item(app, hookcron, wraps_it):
    seen = []

    @app.hook()
    def job():
        try:
            seen.extend(current_run().each(range(3)))
        except Exception as error:
            if wraps_it:
                raise RuntimeError("the newsletter failed") from error

    sandbox = hookcron(app)
    app.schedule(job)
    assert [run.status for run in sandbox.run_due(interrupt_after=1) + sandbox.run_due()] == ["snoozed", "succeeded"]
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("awaited", [True, False])
def test_a_hand_over_in_a_task_group_cancels_no_finished_item(app, hookcron, awaited):
    seen = []

    @app.hook()
    async def job():
        may_send = asyncio.Event()

        async def send(item):
            await may_send.wait()
            seen.append(item)

        async with asyncio.TaskGroup() as group:
            async for item in current_run().each(range(3)):
                task = group.create_task(send(item))
                if awaited:
                    may_send.set()
                    await task
            may_send.set()

    sandbox = hookcron(app)
    app.schedule(job)
    runs = sandbox.run_due(interrupt_after=1) + sandbox.run_due()
    assert [run.status for run in runs] == ["snoozed"] * awaited + ["succeeded"]
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("awaited", [True, False])
def test_a_hand_over_in_anyios_task_group_cancels_no_finished_item(app, hookcron, awaited):
    seen = []

    @app.hook()
    async def job():
        may_send = anyio.Event()

        async def send(item):
            await may_send.wait()
            seen.append(item)

        async with anyio.create_task_group() as group:
            async for item in current_run().each(range(3)):
                group.start_soon(send, item)
                while awaited and item not in seen:
                    may_send.set()
                    await anyio.sleep(0)
            may_send.set()

    sandbox = hookcron(app)
    app.schedule(job)
    runs = sandbox.run_due(interrupt_after=1) + sandbox.run_due()
    assert [run.status for run in runs] == ["snoozed"] * awaited + ["succeeded"]
    assert sorted(seen) == [0, 1, 2]


def test_a_timeout_stops_the_loop_and_uses_a_retry(make_cron, sqlite_url):
    local, seen = make_cron(sqlite_url, grace=30), []

    @local.hook(timeout=1, retries=1, backoff=0)
    def job():
        for number in current_run().each(range(2)):
            seen.append((current_run().attempt, number))
            wait_until(lambda: len(seen) > 1 or current_run().cancelled)

    local.schedule(job)
    wait_until(lambda: local.run_due() and not local.events())
    assert seen == [(1, 0), (2, 1)]


# Each third item lasts until the run is stopping, so no signal can come too late.
NEWSLETTER = """
import time
from scheduler import current_run

def send(reader):
    with open("sent", "a") as file:
        print(reader, file=file)
    while reader % 3 == 1 and reader < LAST_WAIT and not current_run().stopping:
        time.sleep(0.01)

def plain():
    for reader in current_run().each(range(10)):
        send(reader)

async def in_a_task():
    async for reader in current_run().each(range(10)):
        send(reader)
"""
KINDS = {
    "plain": "cron.hook('job', **POLICIES)(plain)",
    "async": "cron.hook('job', **POLICIES)(in_a_task)",
    "isolated": "cron.hook('job', isolate=True, **POLICIES)(plain)",
}


@pytest.fixture
def newsletter(local, sqlite_url, tmp_path):
    def newsletter(kind, last_wait=9, **policies):
        source = f"POLICIES, LAST_WAIT = {policies!r}, {last_wait}\n{NEWSLETTER}\n{KINDS[kind]}"
        write_app(tmp_path, sqlite_url, source)
        return lambda: list(map(int, (tmp_path / "sent").read_text().split()))

    (tmp_path / "sent").touch()
    local.schedule("job")
    return newsletter


@pytest.mark.parametrize("kind", KINDS)
def test_each_reader_gets_one_across_three_sigterms(local, spawn, newsletter, kind):
    sent = newsletter(kind)
    for reader in (1, 4, 7):
        worker = spawn(["hookcron", "work"])
        wait_until(lambda reader=reader: reader in sent())
        worker.send_signal(signal.SIGTERM)
        assert (worker.wait(60), sent()[-1]) == (0, reader)
    assert spawn(["hookcron", "tick"]).wait(60) == 0
    assert sent() == list(range(10))
    assert [(run.status, run.attempt) for run in local.runs()] == [("succeeded", 1)] + [("snoozed", 1)] * 3


@pytest.mark.parametrize("kind", ["plain", "isolated"])
def test_each_reader_gets_one_across_budgets_that_are_too_short(local, spawn, newsletter, kind):
    sent = newsletter(kind, last_wait=3)
    wait_until(lambda: spawn(["hookcron", "tick", "--budget=1s"]).wait(60) == 0 and not local.events(), 120)
    assert sent() == list(range(10))
    assert {run.status for run in local.runs()[1:]} == {"snoozed"}


def test_after_a_kill_only_the_item_in_hand_repeats(local, spawn, newsletter):
    sent = newsletter("plain", retries=1, backoff=0, last_wait=3)
    worker = spawn(["hookcron", "work"])
    wait_until(lambda: 1 in sent())
    worker.kill_group()
    newsletter("plain", retries=1, backoff=0, last_wait=0)
    spawn(["hookcron", "work", "--interval=0.1s"])
    wait_until(lambda: local.runs(status="succeeded"))
    assert sent() == [0, 1, *range(1, 10)]
