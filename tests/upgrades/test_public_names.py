"""What a program written against release 2 may use is listed in `release_2_names.txt`, and is all still there."""

from pathlib import Path

from scheduler import current_run

RELEASED = set(Path(__file__).with_name("release_2_names.txt").read_text().splitlines())
# The changelog gives the step for each.
CHANGED_DEFAULTS = {
    *(f"scheduler.Scheduler.cancel({name}=None)" for name in ("key", "args")),
    *(f"scheduler.web.{kind}Middleware(drain=5)" for kind in ("ASGI", "WSGI")),
    "scheduler.integrations.asgi.running(drain=5)",
}


def test_no_released_name_argument_flag_or_route_has_gone(new):
    spelt_out = {"scheduler.Scheduler.aschedule(*)"}  # as args and kwargs
    assert sorted(RELEASED - spelt_out - CHANGED_DEFAULTS - set(new.run("public_names.py").splitlines())) == []


def test_the_list_is_that_of_release_2(release):
    assert set(release(2).run("public_names.py").splitlines()) == RELEASED


def test_a_run_still_knows_what_it_knew_in_release_2(make_cron, sqlite_url):
    """These attributes belong to the instance, so the list cannot show them."""
    cron, seen = make_cron(sqlite_url), []
    names = ["id", "hook", "args", "kwargs", "key", "attempt", "missed", "due_at"]
    cron.hook("job")(lambda *args, **kwargs: seen.extend(getattr(current_run(), name) for name in names))
    cron.schedule("job", [1], {"a": 2}, key="k")
    cron.run_due()
    assert seen == [getattr(cron.runs()[0], name) for name in names]
