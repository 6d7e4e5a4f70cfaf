"""Scheduling, listing and cancelling, on every store."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from scheduler import EventExists, InvalidInput


def test_an_event_comes_back_as_it_was_scheduled(cron):
    args, kwargs = [1, "1", True, None, 1.5, {"é": ["\0", "🙂", "'; --%s :x"]}], {"big": 2**80}
    at = datetime(9999, 12, 31, 23, 59, 59, 999999, UTC)
    event = cron.schedule("sync", args, kwargs, at=at, key="k")
    assert cron.events() == [event]
    assert (event.hook, event.args, event.kwargs, event.due_at, event.key) == ("sync", args, kwargs, at, "k")


def test_names_and_keys_are_compared_exactly(cron):
    names = ["job", "JOB", "job ", "jób", "🙂" * 191, "a'b\"c\\%_ :d\n"]
    ran = []
    for name in names:
        cron.hook(name)(lambda name=name: ran.append(name))
        cron.schedule(name)
        cron.schedule("keyed", key=name)
    assert [len(cron.events(name)) for name in names] == [1] * 6
    assert [event.key for event in cron.events("keyed")] == names
    assert cron.cancel("keyed", key="job") == 1
    assert cron.run_due().succeeded == 6
    assert sorted(ran) == sorted(names)


def test_events_are_listed_by_due_time_across_pages(cron):
    cron.schedule_many("job", [{"args": [n], "at": 2000 - n // 700} for n in range(1200)])
    assert [event.args[0] for event in cron.events()] == [*range(700, 1200), *range(700)]
    assert len(cron.events(due_by=1999)) == 500
    assert [event.args for event in cron.events("job", args=[3])] == [[3]]
    assert len(cron.events(limit=2)) == 2


def test_the_default_time_is_now_or_the_next_match(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock, timezone="Europe/Paris")
    now = datetime.fromtimestamp(clock(), UTC)
    cron.add_schedule("often", "5m")
    assert cron.schedule("job").due_at == now
    assert cron.schedule("job", every="often").due_at == now
    assert cron.schedule("job", delay="1h30m").due_at == now + timedelta(minutes=90)
    assert cron.schedule("job", crontab="0 7 * * *").due_at == datetime(2025, 6, 16, 5, tzinfo=UTC)


def test_a_key_keeps_replaces_or_refuses(cron):
    first = cron.schedule("job", [1], at=100, key="k")
    assert cron.schedule("job", [2], at=200, key="k") == first
    with pytest.raises(EventExists, match="'k'"):
        cron.schedule("job", [2], key="k", if_exists="error")
    replaced = cron.schedule("job", [3], at=300, every="daily", key="k", if_exists="replace")
    assert cron.events() == [replaced]
    assert cron.schedule("other", key="k").id != first.id


@pytest.mark.parametrize("if_exists", ["keep", "replace", "error"])
def test_a_key_is_unique_under_races(cron, if_exists):
    cron.events()
    barrier, added, refused = threading.Barrier(6), [], []

    def race(racer):
        for key in range(8):
            barrier.wait(60)
            try:
                added.append(cron.schedule("job", [racer], key=str(key), if_exists=if_exists))
            except EventExists:
                refused.append(key)

    threads = [threading.Thread(target=race, args=[n]) for n in range(6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    stored = cron.events()
    assert sorted(event.key for event in stored) == list("01234567")
    assert (len(added), len(refused)) == ((8, 40) if if_exists == "error" else (48, 0))
    assert all(event in stored for event in added) or if_exists == "replace"


def test_cancel_matches_a_key_or_exact_arguments_or_everything(cron):
    for args in ([1], [True], [1.0], ["1"], [{"a": 1, "b": 2}]):
        cron.schedule("job", args)
    cron.schedule("job", key="k", every="hourly")
    cron.schedule("other", [1])
    assert cron.cancel("job", args=[1]) == 1
    assert cron.cancel("job", args=[{"b": 2, "a": 1}]) == 1
    assert cron.cancel("job", key="k", args=[1]) == 0
    assert cron.cancel("job", key="k") == 1
    assert cron.cancel("job") == 3
    assert [event.hook for event in cron.events()] == ["other"]


def test_bulk_scheduling_heeds_keys_and_is_all_or_nothing(cron):
    cron.schedule("job", ["old"], key="a")
    batch = [{"args": ["new"], "key": "a"}, {"args": ["new"], "key": "b"}, {"args": ["twin"], "key": "b"}]
    assert cron.schedule_many("job", batch) == 1
    assert {event.key: event.args for event in cron.events()} == {"a": ["old"], "b": ["new"]}
    assert cron.schedule_many("job", batch, if_exists="replace") == 2
    assert {event.key: event.args for event in cron.events()} == {"a": ["new"], "b": ["twin"]}
    with pytest.raises(EventExists):
        cron.schedule_many("job", [*([{}] * 1500), {"key": "a"}], if_exists="error")
    with pytest.raises(InvalidInput, match=r"events\[1\].*is no option; there are args"):
        cron.schedule_many("job", [{}, {"when": 3}])
    assert len(cron.events()) == 2


def test_the_largest_arguments_fit_every_store(cron):
    seen = []
    cron.hook("job")(seen.append)
    cron.schedule("job", ["x" * 1_048_000])
    cron.run_due()
    assert seen == cron.runs()[0].args == ["x" * 1_048_000]


def test_table_prefixes_keep_schedulers_apart(make_cron, store_url):
    one, two = make_cron(store_url, table_prefix="One_"), make_cron(store_url, table_prefix="two_")
    one.hook("job")(lambda: None)
    one.schedule("job")
    assert two.events() == []
    with two.lock("job"):
        assert one.run_due().succeeded == 1
