"""Under gevent our threads are greenlets: they share one real thread, and they live on in a forked child."""

from tests.support.waiting import wait_until

PRELUDE = """
from gevent import monkey; monkey.patch_all()
import asyncio, os, time
import gevent
from scheduler import Scheduler
cron = Scheduler(os.environ["STORE"], lease=60, heartbeat=0.2, grace=0.5)
"""

ASYNC_CALLBACK = """
def page():
    # Django refuses every query in a thread whose event loop is running.
    seen.append(asyncio._get_running_loop())

@cron.hook("job")
async def job():
    loop = asyncio.get_running_loop()
    gevent.spawn(page).join()
    await asyncio.to_thread(page)
    await cron.aschedule("other")
    assert asyncio.get_running_loop() is loop

seen = []
cron.schedule_many("job", [{}, {}])
assert cron.run_due().succeeded == 2
gevent.spawn(page).join()
assert seen == [None] * 5, seen
"""

FORK_AND_DIE = """
@cron.hook("job")
def job():
    time.sleep(0.5)
    if os.fork() == 0:
        time.sleep(120)
    time.sleep(0.3)
    os.kill(os.getpid(), 9)

cron.schedule("job")
cron.run_due()
"""


def test_an_async_callback_leaves_no_running_loop_for_pages_to_find(spawn, sqlite_url):
    process = spawn(PRELUDE + ASYNC_CALLBACK, env={"STORE": sqlite_url})
    assert process.wait(60) == 0


def test_a_forked_child_does_not_keep_its_dead_parents_hook(spawn, make_cron, make_database):
    url = make_database("mariadb")
    assert spawn(PRELUDE + FORK_AND_DIE, env={"STORE": url}).wait(60) == -9
    cron = make_cron(url)
    wait_until(lambda: cron.run_due().crashed, timeout=20)


def test_a_checkpoint_is_saved_when_gevent_patches_after_the_import(spawn, sqlite_url):
    """As under gunicorn --preload."""
    script = f"""
        from scheduler import Scheduler, current_run
        cron = Scheduler({sqlite_url!r})
        cron.hook("job")(lambda: current_run().checkpoint(1))
        from gevent import monkey; monkey.patch_all()
        cron.schedule("job")
        assert cron.run_due().succeeded == 1
    """
    assert spawn(script).wait(30) == 0
