"""With rate_by="lock_name", each name has an allowance of its own."""

import random

import pytest

from scheduler.domain.policies import Rate
from scheduler.store import rate_limits
from scheduler.store.claims import Claims
from scheduler.store.due_events import DueEvents
from tests.cli.commands import hookcron, listed
from tests.flow.test_lines import count
from tests.support.health import found, rows
from tests.support.racing import race
from tests.support.waiting import wait_until


def limited(cron, rate, **events):
    """Gives each name that many events. Returns the list of the names that have run."""
    calls = []
    cron.hook("sync", rate=rate, rate_by="lock_name", concurrency=4)(calls.append)
    for name, number in events.items():
        cron.schedule_many("sync", [{"args": [name], "lock_name": None if name == "none" else name}] * number)
    return calls


def test_each_name_has_its_allowance_in_any_span_and_events_without_one_share_theirs(timed, clock):
    calls = limited(timed, "2/m", small=1, none=5)
    timed.run_due()
    clock.advance(50)
    timed.schedule_many("sync", [{"args": ["small"], "lock_name": "small"}] * 4)
    started = [sorted(calls)]
    for step in (0, 9, 2, 50):
        calls.clear()
        clock.advance(step)
        assert timed.run_due().busy == ()
        started.append(sorted(calls))
    assert started == [["none", "none", "small"], ["small"], [], ["none", "none", "small"], ["small"]]


def test_a_large_customer_delays_no_other_and_costs_no_claims(timed, monkeypatch):
    calls = limited(timed, "2/h", large=1500, small=2)
    claims = count(monkeypatch, Claims, "finish_and_claim", lambda args, result: len(args[3]))
    for _ in range(3):
        timed.run_due()
    assert (sorted(calls), len(timed.runs())) == (["large", "large", "small", "small"], 4)
    assert sum(claims) == 5


def test_a_backlog_with_no_name_is_not_read_while_it_is_over_its_rate(timed, monkeypatch):
    calls = limited(timed, "2/h", none=1500, small=1)
    read = count(monkeypatch, DueEvents, "page", lambda args, result: len(result))
    timed.run_due()
    assert sorted(calls) == ["none", "none", "small"]
    assert sum(read) < 200


def test_a_name_that_is_over_its_rate_holds_up_no_other_hook_and_is_not_late(timed, clock):
    calls = limited(timed, "1/h", large=2)
    timed.hook("mail")(calls.append)
    timed.schedule("mail", ["mail"], lock_name="large")
    timed.run_due()
    assert calls == ["large", "mail"]
    timed.schedule("sync", ["small"], lock_name="small", delay=1)
    clock.advance(1)
    assert listed(timed, "event", "list", "--field=waits_for") == ["rate", None]
    timed.cancel("sync", args=["small"])
    for step, late in [(3000, []), (1000, ["sync"])]:
        clock.advance(step)
        assert [hook for kind, hook, _ in found(timed) if kind == "late"] == late


@pytest.mark.parametrize(("rate", "starts"), [("3/h", 1), ("1/s", 1), ("1/h", 0)])
def test_a_new_rate_applies_at_once(local, make_cron, sqlite_url, clock, rate, starts):
    limited(local, "2/h", large=9)
    local.run_due()
    clock.advance(5)
    limited(deployed := make_cron(sqlite_url, clock=clock), rate)
    assert deployed.run_due().ran == starts


def test_names_leave_nothing_behind_once_their_spans_have_passed(timed, clock, monkeypatch):
    monkeypatch.setattr(rate_limits, "_BATCH", 8)
    limited(timed, "5/h", **{f"customer{number}": 1 for number in range(20)})
    for step, left in [(0, 20), (100, 20), (3600, 0)]:
        clock.advance(step)
        timed.run_due()
        assert len(rows(timed, "name_rates")) == left


@pytest.mark.parametrize("trigger", ["tick", "work"])
def test_a_backlog_drains_at_its_rate(make_cron, sqlite_url, trigger):
    calls = limited(cron := make_cron(sqlite_url), "2/200ms", large=7, none=5)
    hookcron(cron, "tick") if trigger == "tick" else cron.start(3600)
    wait_until(lambda: len(calls) == 12)


RACE = """
import scheduler

def main(url, number, note):
    cron = scheduler.Scheduler(url)
    cron.hook("sync", rate="3/300ms", rate_by="lock_name", concurrency=8)(note)
    while cron.events(limit=1):
        assert not cron.run_due(budget=30).errors
"""


def test_the_allowance_holds_over_several_processes(cron, store_url, spawn, tmp_path):
    names = ["a", "b", None]
    cron.schedule_many("sync", [{"args": [n], "lock_name": names[n % 3]} for n in range(30)])
    assert sorted(race(spawn, tmp_path, RACE, store_url, processes=3)) == [[n] for n in range(30)]
    for name in names:
        starts = sorted(run.started_at for run in cron.runs() if run.lock_name == name)
        assert min((later - first).total_seconds() for first, later in zip(starts, starts[3:], strict=False)) >= 0.3


def test_a_large_allowance_keeps_its_row_short_and_is_never_exceeded():
    rate, chance, kept, starts, now = Rate(300, 30_000), random.Random(1), [], [], 0
    for _ in range(3000):
        now = max(now + chance.randrange(1, 150), rate_limits._next_starts(kept, rate, 1)[0])
        kept = rate_limits._still_counting([*kept, (now, 1)], rate, now)
        starts.append(now)
        assert len(kept) <= 100
    assert min(later - first for first, later in zip(starts, starts[300:], strict=False)) >= rate.span
    assert now < 1.05 * 10 * rate.span
