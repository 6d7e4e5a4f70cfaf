"""Names that end as a slot's lock does."""

from contextlib import ExitStack

from scheduler.locks import Lock
from scheduler.locks.base import LeaseOnly


def test_a_hook_named_like_another_hooks_slot_is_independent_of_it(make_cron, sqlite_url):
    cron, names = make_cron(sqlite_url), ["sync#1", "sync#1#0", "sync#1#1"]
    cron.hook("sync", concurrency=3)(lambda: None)
    with ExitStack() as held:
        held.enter_context(cron.lock("sync"))
        for name in names:
            cron.hook(name, concurrency=2)(lambda: None)
            held.enter_context(cron.lock(name))
        cron.hook("sync#2")(lambda: None)
        cron.schedule("sync#2")
        assert cron.run_due().succeeded == 1


def test_other_names_keep_the_locks_of_release_1(make_cron, sqlite_url):
    asked, names = [], ["sync", "sync#", "sync#0", "sync#01", "sync#1a", "sync#1\n", "sync#\N{ARABIC-INDIC DIGIT ONE}"]

    class Recording(Lock):
        def acquire(self, name, ttl):
            asked.append(name)
            return LeaseOnly().acquire(name, ttl)

    cron = make_cron(sqlite_url, lock=Recording())
    for name in [*names, "sync#10"]:
        with cron.lock(name):
            pass
    assert asked == [*names, "sync#10#0"]
