"""Events with one lock name run one at a time and in order, as do the runs of a hook with one key."""

import pytest

from scheduler import LockBusy
from tests.support.health import everything
from tests.support.racing import race
from tests.support.waiting import wait_until


def recording(cron, *hooks, **policies):
    calls = []
    for hook in hooks:
        cron.hook(hook, **policies)(calls.append)
    return calls


def test_a_line_starts_by_priority_then_due_time_then_id_across_hooks(timed, clock):
    calls = recording(timed, "a", "b", concurrency=4)
    for hook, place, priority, age in [
        ("a", 5, 10, 1),
        ("b", 6, 10, 1),
        ("b", 3, 10, 9),
        ("a", 4, 10, 5),
        ("b", 1, -1, 0),
        ("a", 2, 0, 0),
        ("a", 7, 11, 99),
    ]:
        timed.schedule(hook, [place], at=clock() - age, priority=priority, lock_name="customer:1")
    assert timed.run_due().succeeded == 7
    assert calls == [1, 2, 3, 4, 5, 6, 7]
    assert {run.lock_name for run in timed.runs()} == {"customer:1"}


@pytest.mark.parametrize("obstacle", ["paused", "unknown", "over its rate", "waiting to retry", "not due"])
def test_an_event_that_cannot_start_does_not_hold_up_the_line(timed, obstacle):
    calls, first = recording(timed, "second"), {"priority": 0, "lock_name": "customer:1"}
    if obstacle != "unknown":
        timed.hook("first", rate="1/h" if obstacle == "over its rate" else None, retries=1, backoff=["1h"])(
            lambda x=1: 1 / x
        )
    if obstacle == "paused":
        timed.pause("first")
    if obstacle == "over its rate":
        timed.schedule("first")
        timed.run_due()
    timed.schedule("first", [0], delay=60 if obstacle == "not due" else 0, **first)
    timed.schedule("second", ["ran"], lock_name="customer:1")
    timed.run_due()
    assert calls == ["ran"]
    assert [(event.hook, event.priority, event.lock_name) for event in timed.events()] == [("first", 0, "customer:1")]


def test_a_run_keeps_out_its_name_and_nothing_else(timed, make_cron, store_url, clock, holder):
    timed.hook("hold")(holder)
    timed.schedule("hold", lock_name="customer:1")
    other = make_cron(store_url, clock=clock, threads=1)
    calls = recording(other, "sync")
    with holder.running(timed):
        other.schedule_many("sync", [{"args": [n], "lock_name": "customer:1"} for n in range(300)])
        for name in ("customer:2", "Customer:1", "customer:1 ", None):
            other.schedule("sync", [name], lock_name=name)
        other.run_due()
        assert calls == ["customer:2", "Customer:1", "customer:1 ", None]
        for cron in (timed, other):
            with pytest.raises(LockBusy), cron.lock("customer:1"):
                pass
    other.run_due()
    assert calls[4:] == list(range(300))
    with other.lock("customer:1"):
        pass


def test_cron_lock_keeps_the_events_of_its_name_out(timed, make_cron, store_url, clock):
    calls = recording(timed, "sync")
    for locker in (timed, make_cron(store_url, clock=clock)):
        timed.schedule("sync", ["waits"], lock_name="customer:1")
        timed.schedule("sync", ["free"], lock_name="customer:2")
        with locker.lock("customer:1"):
            timed.run_due()
            assert calls == ["free"]
        timed.run_due()
        assert calls == ["free", "waits"]
        calls.clear()


@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_event_named_after_its_own_hook_does_not_block_itself(timed, concurrency):
    calls = recording(timed, "sync", concurrency=concurrency, lock_name="shared")
    for name in ("sync", "shared"):
        timed.schedule("sync", [name], lock_name=name)
        timed.run_due()
    assert calls == ["sync", "shared"]


def test_a_name_that_is_a_hooks_waits_until_that_hook_is_idle(timed, holder):
    timed.hook("hold", concurrency=3)(holder)
    calls = recording(timed, "sync")
    timed.schedule("hold")
    with holder.running(timed):
        timed.schedule("sync", [1], lock_name="hold")
        timed.run_due(hooks="sync")
        assert calls == []
    timed.run_due()
    assert calls == [1]


def test_a_name_that_is_a_hooks_keeps_all_of_that_hook_out(timed, holder):
    timed.hook("hold")(holder)
    calls = recording(timed, "sync", concurrency=3)
    timed.schedule("hold", lock_name="sync")
    with holder.running(timed):
        timed.schedule("sync", [1])
        timed.run_due()
        assert calls == []
    timed.run_due()
    assert calls == [1]


def test_two_runs_with_one_key_never_overlap(timed, make_cron, store_url, clock, holder):
    timed.hook("sync", concurrency=4)(holder)
    timed.schedule("sync", ["first"], key="a")
    other = make_cron(store_url, clock=clock)
    calls = recording(other, "sync", concurrency=4)
    with holder.running(timed):
        other.schedule("sync", ["same key"], key="a")
        other.schedule("sync", ["other key"], key="b")
        other.run_due()
        assert calls == ["other key"]
    other.run_due()
    assert calls == ["other key", "same key"]


def test_many_names_leave_no_rows_and_no_files(timed, tmp_path):
    def traces():
        rows = {name: len(rows) for name, rows in everything(timed).items() if name not in ("runs", "tallies")}
        return rows, sorted(tmp_path.rglob("*"))

    recording(timed, "sync", concurrency=2)
    counts = []
    for start in (0, 200):
        timed.schedule_many(
            "sync", [{"args": [n], "lock_name": f"n{n}", "key": f"k{n}"} for n in range(start, start + 200)]
        )
        assert timed.run_due().succeeded == 200
        counts.append(traces())
    (before, files), (after, files_after) = counts
    assert files == files_after
    assert before["held_names"] == after["held_names"] == after["leases"] == 0
    assert sum(after.values()) <= sum(before.values()) + 5


RACE = """
import time, scheduler

def main(url, number, note):
    cron = scheduler.Scheduler(url, threads=4)

    def sync(name, place):
        note(name, place, "in")
        time.sleep(0.002)
        note(name, place, "out")

    for hook in "ab":
        cron.hook(hook, concurrency=6)(sync)
    while cron.events(limit=1):
        assert not cron.run_due().errors
"""


def test_processes_share_the_lines_without_an_overlap(cron, store_url, spawn, tmp_path):
    names = [f"customer:{n}" for n in range(5)]
    for place in range(12):
        cron.schedule_many("ab"[place % 2], [{"args": [name, place], "lock_name": name} for name in names])
    notes = race(spawn, tmp_path, RACE, store_url, processes=3)
    for name in names:
        assert [note[1:] for note in notes if note[0] == name] == [[n, way] for n in range(12) for way in ("in", "out")]


def test_the_line_moves_on_when_its_holder_is_killed(cron, store_url, spawn):
    calls = recording(cron, "sync")
    cron.schedule("hold", lock_name="customer:1")
    worker = spawn(f"""
        import time, scheduler
        cron = scheduler.Scheduler({store_url!r})
        cron.hook("hold")(lambda: (print("holding"), time.sleep(120)))
        cron.run_due()
    """)
    worker.wait_for_output("holding")
    cron.schedule("sync", [1], lock_name="customer:1")
    assert cron.run_due().ran == 0
    worker.kill_group()
    wait_until(lambda: cron.run_due().ran)
    assert calls == [1]
    assert [run.status for run in cron.runs()] == ["succeeded", "crashed"]
