"""Each limit admits its stated size, refuses the next, and refuses a huge input at little cost."""

import re

import pytest
from werkzeug.test import Client

from scheduler import InvalidInput, Scheduler, current_run
from scheduler.domain import limits
from scheduler.web import create_app
from tests.support.processes import ROOT

MEMORY_BYTES = 512 * 1024 * 1024
CPU_SECONDS = 20


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def request(cron, path, **options):
    client = Client(create_app(cron, token="secret-of-some-length"))
    answer = client.open(path, headers={"Authorization": "Bearer secret-of-some-length"}, **options)
    if answer.status_code in (400, 413):
        raise InvalidInput(answer.text)
    assert answer.status_code == 200, answer.text


def post(cron, size):
    body = "lock_key=a&padding=".ljust(size, "x")
    request(cron, "/lock/acquire", method="POST", data=body, content_type="application/x-www-form-urlencoded")


# A limit's name, and a function that gives the scheduler an input of a given size.
INPUTS = [
    ("NAME_LENGTH", lambda cron, size: cron.schedule("é" * size)),
    ("NAME_LENGTH", lambda cron, size: cron.schedule("job", key="k" * size)),
    ("ARGUMENT_BYTES", lambda cron, size: cron.schedule("job", ["x" * (size - len('[""]{}'))])),
    ("ARGUMENT_DEPTH", lambda cron, size: cron.schedule("job", nested(size))),
    ("CONCURRENCY", lambda cron, size: cron.hook(f"slots {size}", concurrency=size)(print)),
    ("RETRIES", lambda cron, size: cron.hook(f"retries {size}", retries=size)(print)),
    ("RETRIES", lambda cron, size: cron.hook(f"backoff {size}", backoff=[1] * size)(print)),
    ("RATE_STARTS", lambda cron, size: cron.hook(f"rate {size}", rate=f"{size}/h")(print)),
    ("REQUEST_BYTES", post),
    ("PAGE_SIZE", lambda cron, size: request(cron, f"/events?size={size}")),
]


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.isupper()])
def test_the_manual_states_the_limit(name):
    numbers = re.findall(r"\d+(?:,\d{3})*", (ROOT / "docs/reference/limits.md").read_text())
    assert f"{getattr(limits, name):,}" in numbers


@pytest.mark.parametrize(("name", "give"), INPUTS, ids=[name for name, _ in INPUTS])
def test_the_limit_is_admitted_and_one_more_is_refused_by_name(make_cron, sqlite_url, name, give):
    cron, limit = make_cron(sqlite_url), getattr(limits, name)
    give(cron, limit)
    stored = cron.events()

    with pytest.raises(InvalidInput, match=rf"\b({limit}|{limit:,})\b"):
        give(cron, limit + 1)

    assert cron.events() == stored


def test_a_long_traceback_keeps_its_ends(make_cron, sqlite_url):
    cron = make_cron(sqlite_url)

    @cron.hook()
    def fail():
        raise ValueError("x" * 10 * limits.ERROR_LENGTH + "the end")

    cron.schedule(fail)
    cron.run_due()

    [run] = cron.runs()
    assert limits.ERROR_LENGTH - 100 < len(run.error) <= limits.ERROR_LENGTH
    assert re.fullmatch(r"Traceback.*\[\d+ characters cut\].*the end", run.error, re.DOTALL)


def test_the_limits_of_a_checkpoint_a_result_and_a_progress_message(make_cron, sqlite_url):
    cron, largest = make_cron(sqlite_url), "x" * (limits.ARGUMENT_BYTES - len('""'))

    @cron.hook(keep_result=True)
    def job(extra):
        run = current_run()
        run.progress(1, message="é" * (limits.PROGRESS_MESSAGE_LENGTH + 1))
        run.checkpoint(largest)
        with pytest.raises(InvalidInput, match=str(limits.ARGUMENT_BYTES)):
            run.checkpoint(largest + "x")
        return run.last_checkpoint + extra

    cron.schedule_many(job, [{"args": [""]}, {"args": ["x"]}])
    assert cron.run_due().succeeded == 2

    over, within = cron.runs()
    assert (within.result == largest, over.result, str(limits.ARGUMENT_BYTES) in over.error) == (True, None, True)
    assert within.progress.message == "é" * limits.PROGRESS_MESSAGE_LENGTH


def refuse_huge_inputs(url):
    """In a process of its own, which the system ends if it passes either cap."""
    import resource  # POSIX only

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    cron = Scheduler(url)
    for name, give in INPUTS:
        with pytest.raises(InvalidInput):
            give(cron, max(50 * getattr(limits, name), 200_000))
    endless = []
    endless.append(endless)
    # The first two are small in memory, and would be terabytes as JSON.
    for args in ([["x" * 1000] * 100_000] * 100_000, [[[None] * 10_000] * 10_000] * 10_000, endless):
        with pytest.raises(InvalidInput, match="limit"):
            cron.schedule("job", args)
    for option in ("delay", "every", "crontab"):
        with pytest.raises(InvalidInput):
            cron.schedule("job", **{option: "1 " * 10_000_000})
    assert cron.events() == []


def test_huge_inputs_are_refused_under_a_cap_on_memory_and_time(spawn, sqlite_url):
    process = spawn(f"from tests.test_limits import refuse_huge_inputs; refuse_huge_inputs({sqlite_url!r})")
    assert process.wait(120) == 0, process.output()[-4000:]
