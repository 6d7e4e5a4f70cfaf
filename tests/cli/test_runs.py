import pytest

from tests.cli.commands import hookcron, listed


def with_history(cron, clock):
    @cron.hook("sync")
    def sync(number):
        if number == 2:
            raise ValueError("no\x1b[2J\nstatus         succeeded")

    cron.hook("mail")(lambda number: None)
    for number, hook in enumerate(["sync", "sync", "mail"], 1):
        cron.schedule(hook, [number], key=f"k{number}")
        cron.run_due()
        clock.advance(3600)
    return cron


@pytest.fixture
def cron(make_cron, sqlite_url, clock):
    return with_history(make_cron(sqlite_url, clock=clock), clock)


def test_the_filters_on_every_store(make_cron, store_url, clock, monkeypatch):
    monkeypatch.setattr("scheduler.store.base._PAGE", 2)
    cron = with_history(make_cron(store_url, clock=clock), clock)
    for options, ids in [
        ([], [3, 2, 1]),
        (["--hook=sync"], [2, 1]),
        (["--status=Failed, timed-out"], [2]),
        (["--key=k3"], [3]),
        (["--host=another"], []),
        (["--since=2 hours ago"], [3, 2]),
        (["--until=2 hours ago"], [1]),
        (["--limit=1"], [3]),
    ]:
        assert listed(cron, "runs", "list", "--field=id", *options) == ids, options
        assert hookcron(cron, "runs", "list", "--format=count", *options).stdout == f"{len(ids)}\n"
    cron.schedule("mail", [4])
    assert "Ran 1 event" in hookcron(cron, "event", "run", "--due-now").stdout


def test_a_list_that_is_cut_says_so(cron, monkeypatch):
    monkeypatch.setattr("scheduler.cli.runs._DEFAULT_LIMIT", 2)
    result = hookcron(cron, "runs", "list", "--format=ids")
    assert (result.stdout, "--all" in result.stderr) == ("3 2\n", True)
    assert hookcron(cron, "runs", "list", "--format=ids", "--all").output == "3 2 1\n"


def test_show_gives_arguments_holder_timings_and_traceback(cron):
    out, run = hookcron(cron, "runs", "show", 2).stdout, cron.runs(status="failed")[0]
    fields = {line[:15].strip(): line[15:] for line in out.splitlines() if line[:1].strip()}
    assert (fields["status"], fields["args"], fields["host"]) == ("failed", "[2]", run.host)
    assert (fields["started_at"], fields["duration"]) == ("2025-06-15T16:06:40+00:00", "0.0")
    assert "Traceback" in out and "ValueError: no\\x1b[2J\n" in out
    assert listed(cron, "runs", "show", 2)[0]["error"] == run.error
    assert "no run 9" in hookcron(cron, "runs", "show", 9, status=2).stderr


def test_retry_queues_the_arguments_once(cron):
    hookcron(cron, "runs", "retry", 2, 9, status=2)
    assert cron.events() == []
    hookcron(cron, "runs", "retry", 2)
    hookcron(cron, "runs", "retry", 2)
    assert [(event.hook, event.args, event.attempt) for event in cron.events()] == [("sync", [2], 2)]
