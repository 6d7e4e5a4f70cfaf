"""During a deploy, old and new code run side by side with different policies for one hook."""

import pytest


@pytest.fixture(params=["old first", "new first"])
def in_either_order(request):
    return lambda old, new: (old, new) if request.param == "old first" else (new, old)


@pytest.mark.parametrize(("old", "new"), [(None, "crm"), ("crm", "erp")])
def test_a_change_of_lock_name_causes_no_overlap(timed, make_cron, store_url, clock, holder, in_either_order, old, new):
    running, waiting = in_either_order(old, new)
    other = make_cron(store_url, clock=clock)
    timed.hook("sync", lock_name=running)(holder)
    other.hook("sync", lock_name=waiting)(lambda: None)
    timed.schedule("sync")
    with holder.running(timed):
        other.schedule("sync")
        summary = other.run_due()
        assert (summary.ran, summary.busy) == (0, ("sync",))
    assert other.run_due().succeeded == 1


def test_a_change_of_concurrency_keeps_the_runs_of_a_key_apart(local, make_cron, sqlite_url, clock, holder):
    new, calls = make_cron(sqlite_url, clock=clock), []
    local.hook("sync")(holder)
    new.hook("sync", concurrency=4)(calls.append)
    local.schedule("sync", ["running"], key="a")
    with holder.running(local):
        for key in "ab":
            new.schedule("sync", [key], key=key)
        new.run_due()
        assert calls == ["b"]
    new.run_due()
    assert calls == ["b", "a"]


@pytest.mark.parametrize(("concurrency", "key"), [(1, None), (4, "a")])
def test_a_renamed_hook_and_its_old_code_keep_each_other_out(
    local, make_cron, sqlite_url, clock, holder, in_either_order, concurrency, key
):
    (running, policies), (waiting, others) = in_either_order(("digest", {}), ("newsletter", {"formerly": "digest"}))
    other = make_cron(sqlite_url, clock=clock)
    local.hook(running, concurrency=concurrency, **policies)(holder)
    other.hook(waiting, concurrency=concurrency, **others)(lambda: None)
    local.schedule(running, key=key)
    with holder.running(local):
        other.schedule(waiting, key=key)
        assert other.run_due().ran == 0
    assert other.run_due().succeeded == 1
