"""For tests/flow/. Selection._provide_slots gives each run its own slot first, then passes both over, in every pass."""


def test_two_events_that_each_name_the_others_hook_both_run(local):
    for hook, other in ("ab", "ba"):
        local.hook(hook)(print)
        local.schedule(hook, lock_name=other)
    assert sum(local.run_due().ran for _ in range(3)) == 2


def test_two_events_that_name_their_own_hook_in_two_ways_both_run(local):
    local.hook("sync", concurrency=3, lock_name="shared")(print)
    for name in ("sync", "shared"):
        local.schedule("sync", lock_name=name)
    assert sum(local.run_due().ran for _ in range(3)) == 2
