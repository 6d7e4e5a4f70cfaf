import asyncio
import threading
import time

from scheduler import current_run
from scheduler.app import services_of
from scheduler.integrations.asgi import running


def test_async_hooks_run_on_the_apps_loop_and_are_drained_on_it(make_cron, sqlite_url):
    cron, loops = make_cron(sqlite_url), []

    @cron.hook()
    async def slow():
        loops.append(asyncio.get_running_loop())
        while not services_of(cron).dispatcher.stopped:
            await asyncio.sleep(0.01)
        await cron.aschedule(slow)

    async def app():
        async with running(cron, interval=0.05, drain="1m"):
            await cron.aschedule(slow)
            while asyncio.get_running_loop() not in loops:
                await asyncio.sleep(0.01)
        assert await cron.acancel(slow) == 1
        return asyncio.get_running_loop()

    assert [asyncio.run(app()), asyncio.run(app())] == loops
    assert [run.status for run in cron.runs()] == ["succeeded"] * 2


def test_a_blocked_loop_does_not_stop_the_heartbeat(make_cron, sqlite_url):
    cron, rival = (make_cron(sqlite_url, lock="lease", lease=2) for _ in range(2))
    rival.hook("job")(lambda: None)

    async def app():
        done = asyncio.Event()

        @cron.hook()
        async def job():
            rival.schedule("job")
            until = time.monotonic() + 3  # Past lease and grace.
            while time.monotonic() < until:
                rival.run_due()
                time.sleep(0.2)
            done.set()
            assert len(cron.runs()) == 1
            current_run().fence()

        cron.schedule(job)
        async with running(cron, interval="1h", drain="1m"):
            await done.wait()
            cron.cancel(job)

    asyncio.run(app())
    assert cron.runs()[-1].status == "succeeded"


def test_it_can_be_disabled_like_the_middleware(make_cron, sqlite_url, monkeypatch):
    monkeypatch.setenv("HOOKCRON_DISABLE", "1")
    cron = make_cron(sqlite_url)

    async def app():
        before = set(threading.enumerate())
        async with running(cron):
            assert set(threading.enumerate()) <= before

    asyncio.run(app())
