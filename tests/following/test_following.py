import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError, InvalidInput, Progress, Snooze, current_run
from tests.support.processes import ROOT
from tests.support.waiting import wait_until


@pytest.fixture
def local(make_cron, sqlite_url):
    return make_cron(sqlite_url)


def count(url, table):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.execute(sa.text(f"SELECT COUNT(*) FROM {table}")).scalar()


def test_a_checkpoint_passes_through_retries_and_snoozes_to_the_outcome(make_cron, store_url, clock):
    cron, seen = make_cron(store_url, clock=clock, keep_runs="1d"), []
    engine = sa.create_engine(store_url, poolclass=sa.NullPool)

    @cron.hook(retries=3, backoff=0, keep_result=True)
    def job():
        run = current_run()
        seen.append(run.last_checkpoint)
        if len(seen) == 1:
            run.checkpoint(1)
            with engine.begin() as connection:
                run.checkpoint(2, connection=connection)
            with engine.begin() as connection:
                run.checkpoint(3, connection=connection)
                raise OSError
        if len(seen) == 2:
            raise Snooze(1)
        return {"é": (1, 2)}

    event = cron.schedule(job, key="k")
    for _ in range(3):
        assert cron.outcome(event) is None
        pending = cron.schedule(job, key="k")
        cron.run_due()
        clock.advance(5)
    run = cron.outcome(event)
    assert (seen, run.result, run.event_id) == ([None, 2, 2], {"é": [1, 2]}, event.id)
    assert asyncio.run(cron.aoutcome(pending)) == run
    assert len(cron.runs(event=event)) == len(cron.runs(key="k")) == 3
    assert count(store_url, "hookcron_checkpoints") == 0
    clock.advance(2 * 86400)
    cron.run_due()
    assert count(store_url, "hookcron_run_details") == len(cron.runs()) == 1


def test_another_host_sees_progress_and_cancels(cron, make_cron, store_url):
    other = make_cron(store_url)

    @cron.hook(retries=2, backoff=0, on_failure="alert")
    def job():
        current_run().progress(1, 4, "é")
        wait_until(lambda: current_run().cancelled)
        raise OSError

    event = cron.schedule(job)
    with ThreadPoolExecutor(1) as pool:
        summary = pool.submit(cron.run_due)
        wait_until(lambda: [run.progress for run in other.runs()] == [Progress(1, 4, "é")])
        assert other.cancel_run(other.runs()[0].id)
        run = other.outcome(event, wait=30)
    assert (run.status, summary.result().cancelled, cron.events()) == ("cancelled", 1, [])
    assert not other.cancel_run(run.id)


def test_a_run_that_fails_before_it_hears_of_the_cancel_is_not_retried(local, make_cron, sqlite_url):
    @local.hook(retries=1)
    def job():
        make_cron(sqlite_url).cancel_run(current_run().id)
        raise OSError

    local.schedule(job)
    assert (local.run_due().cancelled, local.runs()[0].status, local.events()) == (1, "cancelled", [])


def test_an_async_callback_is_cancelled(local):
    @local.hook()
    async def job():
        local.cancel_run(current_run().id)
        await asyncio.sleep(600)

    local.schedule(job)
    assert local.run_due().cancelled == 1


@pytest.mark.parametrize(("cancel", "status", "alerts"), [(True, "cancelled", 0), (False, "crashed", 1)])
def test_a_process_that_does_not_know_the_hook_records_its_crash(local, sqlite_url, spawn, cancel, status, alerts):
    event = local.schedule("job")
    spawn(f"""
import os
from scheduler import Scheduler, current_run
cron = Scheduler({sqlite_url!r})
@cron.hook(on_failure="alert", retries={int(cancel)})
def job():
    if {cancel}:
        cron.cancel_run(current_run().id)
    os._exit(1)
cron.run_due()
""").wait(60)
    wait_until(lambda: local.run_due() and local.outcome(event))
    [run] = local.runs()
    assert (run.status, [(each.hook, each.args) for each in local.events()]) == (status, [("alert", [run.id])] * alerts)


def test_only_the_last_failure_alerts(cron):
    alerts = []
    cron.hook("alert")(lambda run_id: alerts.append(run_id))
    cron.hook("job", retries=1, backoff=0, on_failure="alert")(lambda: 1 / 0)
    event = cron.schedule("job")
    wait_until(lambda: cron.run_due() and alerts)
    assert (alerts, cron.events()) == ([cron.outcome(event).id], [])


def test_a_timeout_alerts_once_and_before_the_callback_ends(make_cron, sqlite_url):
    local = make_cron(sqlite_url, grace=30)
    local.hook("job", timeout=0.05, on_failure="alert")(lambda: wait_until(lambda: local.events("alert")))
    local.schedule("job")
    assert (local.run_due().timed_out, len(local.events("alert"))) == (1, 1)


@pytest.mark.parametrize(("value", "cause"), [({1}, "type set"), ("x" * 2**21, "limit")], ids=["set", "large"])
def test_a_result_that_cannot_be_kept_does_not_fail_the_run(local, value, cause):
    local.hook("job", keep_result=True, retries=1)(lambda: value)
    event = local.schedule("job")
    local.run_due()
    run = local.outcome(event)
    assert (run.status, run.result, cause in run.error) == ("succeeded", None, True)


def test_what_is_refused(local):
    @local.hook()
    def job():
        with pytest.raises(InvalidInput, match="numbers"):
            current_run().progress("1")
        with sa.create_engine("sqlite://").begin() as elsewhere, pytest.raises(ConfigurationError):
            current_run().checkpoint(1, connection=elsewhere)

    event = local.schedule(job, every="1h")
    assert local.run_due().succeeded == 1
    with pytest.raises(InvalidInput, match="recurs"):
        local.outcome(event)
    with pytest.raises(InvalidInput, match="no run 99"):
        local.cancel_run(99)
    with pytest.raises(InvalidInput, match="back to itself"):
        local.hook("loop", on_failure="loop")(print)


def test_pings_go_in_order_and_never_hold_up_a_run(local, caplog):
    paths, heard, answer = [], [], threading.Event()

    class Monitor(BaseHTTPRequestHandler):
        def do_GET(self):
            answer.wait(30)
            paths.append(self.path.partition("&rid=")[0])
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Monitor) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/secret?a=1"
        local.hook("job", ping=url)(lambda n: 1 / n)
        local.on("succeeded", "failed")(lambda run: heard.append(run.status))
        local.schedule_many("job", [{"args": [1]}, {"args": [0]}])
        assert (local.run_due().ran, paths) == (2, [])
        answer.set()
        wait_until(lambda: len(paths) == 4 and len(heard) == 2)
        server.shutdown()
    assert paths == ["/secret/start?a=1", "/secret?a=1", "/secret/start?a=1", "/secret/fail?a=1"]
    assert "missed a ping" in caplog.text
    assert "secret" not in caplog.text


def test_the_command_line_follows_and_cancels(spawn, tmp_path, sqlite_url, local):
    @local.hook()
    def job():
        current_run().progress(1, 2, "half")
        wait_until(lambda: current_run().cancelled)

    local.schedule(job)
    local.start()
    wait_until(local.runs)
    (tmp_path / "site_app.py").write_text(f"from scheduler import Scheduler\ncron = Scheduler({sqlite_url!r})")
    command = ["python", "-m", "scheduler", "--app", "site_app:cron", "runs"]
    follower = spawn([*command, "show", "1", "--follow"])
    wait_until(lambda: "1 of 2: half" in follower.output())
    assert (spawn([*command, "cancel", "1"]).wait(60), follower.wait(60)) == (0, 0)
    assert "cancelled" in follower.output()


def test_following_prints_a_commands_output_as_it_comes_and_once(spawn, tmp_path, sqlite_url, local):
    local.command("job", r"printf 'first\033[2J\n'; until [ -e go ]; do sleep 0.05; done; printf last", cwd=tmp_path)
    local.schedule("job")
    local.start()
    wait_until(local.runs)
    (tmp_path / "site_app.py").write_text(f"from scheduler import Scheduler\ncron = Scheduler({sqlite_url!r})")
    follower = spawn(["python", "-m", "scheduler", "--app", "site_app:cron", "runs", "show", "1", "-f"])
    follower.wait_for_output("first")
    (tmp_path / "go").touch()
    assert follower.wait(60) == 0
    printed, _, fields = follower.stdout_text().partition("id ")
    assert (printed, "succeeded" in fields, "first" in fields) == ("first\\x1b[2J\nlast\n", True, False)


def test_the_export_example_shows_a_bar_and_offers_the_file(spawn, sqlite_url):
    script = f"""
import runpy, time
client = runpy.run_path({str(ROOT / "examples/export_site/app.py")!r})["app"].test_client()
page = client.post("/exports").location
for wanted in ('max="200"', "Download"):
    while wanted not in client.get(page).text:
        time.sleep(0.05)
assert "order 200" in client.get("/files/orders-1.csv").text
"""
    assert spawn(script, env={"HOOKCRON_URL": sqlite_url}).wait(30) == 0
