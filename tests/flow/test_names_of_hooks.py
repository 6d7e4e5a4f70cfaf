"""Lock names that span hooks, or that are themselves the names of hooks."""

import random

import pytest


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_line_goes_on_whichever_hook_is_asked_first(local, order):
    seen = []
    for hook in "ab":
        local.hook(hook)(lambda hook=hook: seen.append(hook))
    for hook in order:
        local.schedule(hook, lock_name="customer")
    local.run_due()
    assert seen == list(order)


def test_one_pass_drains_many_lines_that_cross_hooks_in_their_order(make_cron, store_url):
    cron, seen, chance = make_cron(store_url, threads=8), [], random.Random(1)
    for hook in "ab":
        cron.hook(hook, concurrency=4)(lambda *args: seen.append(args))
    events = [(f"customer:{chance.randrange(10)}", chance.randrange(3), number) for number in range(120)]
    for event in events:
        cron.schedule(chance.choice("ab"), event, at=1, lock_name=event[0], priority=event[1])
    assert cron.run_due().succeeded == len(events)
    assert sorted(seen, key=lambda event: event[0]) == sorted(events)


def test_two_events_that_each_name_the_others_hook_both_run(local):
    for hook, other in ("ab", "ba"):
        local.hook(hook)(print)
        local.schedule(hook, lock_name=other)
    assert local.run_due().ran == 2


def test_two_events_that_name_their_own_hook_in_two_ways_both_run(local):
    local.hook("sync", concurrency=3, lock_name="shared")(print)
    for name in ("sync", "shared"):
        local.schedule("sync", lock_name=name)
    assert local.run_due().ran == 2
