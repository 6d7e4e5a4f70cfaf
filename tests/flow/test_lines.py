"""A line that crosses hooks starves none of them, and costs next to nothing while it waits."""

import time

import pytest

from scheduler.app import services_of
from scheduler.store import due_events
from scheduler.store.claims import Claims
from scheduler.store.due_events import DueEvents
from tests.cli.commands import listed
from tests.support.waiting import wait_until


def for_each_customer(cron, hook, customers):
    cron.schedule_many(hook, [{"args": [n], "lock_name": f"customer:{n}"} for n in range(customers)])


def count(monkeypatch, owner, method, measure):
    """A list that gets the measure of each call's arguments and result."""
    real, counts = getattr(owner, method), []

    def counting(*args):
        result = real(*args)
        counts.append(measure(args, result))
        return result

    monkeypatch.setattr(owner, method, counting)
    return counts


def test_events_behind_another_hooks_cost_no_claims_and_keep_no_free_event_waiting(cron, holder, monkeypatch):
    mailed = []
    cron.hook("sync")(holder)
    cron.hook("mail", concurrency=4)(mailed.append)
    for hook in ("sync", "mail"):
        for_each_customer(cron, hook, 1500)
    cron.schedule("mail", ["no name"])
    cron.schedule("mail", ["free name"], lock_name="customer:new")
    claims = count(monkeypatch, Claims, "finish_and_claim", lambda args, result: len(args[3]))
    with holder.running(cron):
        wait_until(lambda: len(mailed) == 2)
        services_of(cron).dispatcher.stop()
    assert (sorted(mailed), sum(claims)) == (["free name", "no name"], 3)


@pytest.mark.parametrize("names", [1, 3000])
def test_later_passes_skip_what_still_waits_and_find_what_is_new(make_cron, sqlite_url, holder, monkeypatch, names):
    monkeypatch.setattr("scheduler.dispatch.backlog._REREADING_SHARE", 1e-9)  # However slow this machine is.
    elsewhere, cron, mailed = make_cron(sqlite_url), make_cron(sqlite_url), []
    elsewhere.hook("sync")(holder)
    cron.hook("mail")(mailed.append)
    for_each_customer(cron, "sync", names)
    cron.schedule_many("mail", [{"args": [n], "lock_name": f"customer:{n % names}"} for n in range(3000)])
    read = count(monkeypatch, DueEvents, "page", lambda args, result: len(result) * (args[2].hook == "mail"))
    with holder.running(elsewhere):
        for number, priority in enumerate([10, 10, 0, 20, 10]):
            cron.schedule("mail", ["new"], priority=priority)
            services_of(cron).dispatcher.trigger(run_again_if_busy=True)
            wait_until(lambda number=number: len(mailed) > number)
        services_of(elsewhere).dispatcher.stop()
    assert sum(read) < (500 if names == 1 else 6000)


@pytest.mark.parametrize("served", ["here", "elsewhere"])
def test_an_event_that_holds_up_another_hook_goes_ahead_in_its_own(cron, make_cron, store_url, served):
    calls, other = [], cron if served == "here" else make_cron(store_url)

    @cron.hook()
    def reindex(number):
        calls.append(number)
        if number == 0:
            cron.schedule("invoice", ["invoice"], lock_name="customer:299")
        if number == 299:
            cron.pause(reindex)
        time.sleep(0.1)

    other.hook("invoice")(calls.append)
    for_each_customer(cron, reindex, 300)
    other.start(0.1)
    if served == "elsewhere":
        cron.run_due()  # One pass, as a tick's, which began before there was an invoice.
    wait_until(lambda: "invoice" in calls)
    assert calls[-2:] == [299, "invoice"]
    assert len(calls) < 150


def test_a_single_event_does_not_wait_behind_another_hooks_backlog_to_have_its_line_moved(local):
    calls = []
    for hook in ("sync", "mail", "invoice"):
        local.hook(hook)(lambda number, hook=hook: calls.append((hook, number)))
    for hook in ("sync", "mail"):
        for_each_customer(local, hook, 100)
    local.schedule("sync", ["urgent"], priority=0)
    local.schedule("invoice", [99], lock_name="customer:99")
    local.cancel("mail", args=[99])
    assert local.run_due().succeeded == 201
    assert [number for hook, number in calls if hook == "sync"].index("urgent") == 0
    assert [number for hook, number in calls if hook == "sync"].index(99) <= 2


def test_the_list_says_that_an_event_waits_behind_another_hooks(timed):
    for hook in ("reindex", "invoice"):
        timed.hook(hook)(print)
    timed.run_due()
    for hook in ("reindex", "invoice"):
        timed.schedule(hook, lock_name="customer:1")
    assert listed(timed, "event", "list", "--field=waits_for") == [None, "lock_name"]
    timed.pause("reindex")
    assert listed(timed, "event", "list", "--field=waits_for") == ["resume", None]


def test_a_corrupt_event_of_another_hook_holds_up_no_line(local):
    for hook in ("first", "second"):
        local.hook(hook)(print)
    local.run_due()
    corrupt, store = local.schedule("first", lock_name="customer:1"), services_of(local).store
    store.write(lambda session: store.events.change(session, corrupt.id, args="{oops"))
    local.schedule("second", lock_name="customer:1")
    assert local.run_due(hooks="second").succeeded == 1


def test_frequent_passes_do_not_overlook_a_line_that_has_moved(make_cron, sqlite_url, holder, monkeypatch):
    monkeypatch.setattr("scheduler.dispatch.backlog._REREADING_SHARE", 1e-9)  # As if each pass followed at once.
    monkeypatch.setattr("scheduler.dispatch.backlog._LONGEST_MEMORY_SECONDS", 2)
    elsewhere, cron, mailed = make_cron(sqlite_url), make_cron(sqlite_url), []
    elsewhere.hook("sync")(holder)
    cron.hook("mail")(mailed.append)
    for hook, each, first in [("sync", 1, [None]), ("mail", 100, [])]:
        names = [*first, *["large"] * each, "small", *["larger"] * each]
        cron.schedule_many(hook, [{"args": [name], "lock_name": name} for name in names])
    cron.schedule("mail", ["no name"])

    def has_mailed(name):
        services_of(cron).dispatcher.trigger(run_again_if_busy=True)
        return name in mailed

    with holder.running(elsewhere):
        wait_until(lambda: has_mailed("no name"))
        cron.cancel("sync", args=["small"])
        wait_until(lambda: has_mailed("small"), timeout=15)
        services_of(elsewhere).dispatcher.stop()


def test_long_lines_are_not_read_to_their_end(cron, monkeypatch):
    """Every pass of every process asks what its events wait for."""
    cron.hook("sync")(print)
    cron.run_due()
    cron.schedule_many("sync", [{"lock_name": f"customer:{n % 3}"} for n in range(300)])
    for_each_customer(cron, "mail", 4)
    store, rows = services_of(cron).store, count(monkeypatch, due_events, "as_text", lambda args, name: 1)
    with store.session() as session:
        scope = due_events.Scope("mail", now := store.now(session))
        events = store.due_events.page(session, scope, due_events.BEGINNING, 4, [])
        assert store.due_events.behind_others(session, scope, events, now) == set(events[:3])
    assert 3 <= sum(rows) < 30


def test_mariadb_finds_the_first_of_a_line_without_sorting_it(make_cron, make_database):
    cron = make_cron(make_database("mariadb"))
    cron.hook("sync")(print)
    cron.run_due()
    cron.schedule_many("sync", [{"lock_name": "customer"}] * 50)
    store = services_of(cron).store
    with store.session() as session:
        now, sorted_rows = store.now(session), "SHOW SESSION STATUS LIKE 'Sort_rows'"
        before = session.run(sorted_rows).fetchall()
        assert store.due_events.first_in_lines(session, [("customer", due_events.Scope("sync", now))], now) != [None]
        assert session.run(sorted_rows).fetchall() == before
