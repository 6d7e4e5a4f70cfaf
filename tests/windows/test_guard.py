"""Once and alone, with the locks, sockets and file names of Windows."""

from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from scheduler import LockBusy, StoreUnavailable
from scheduler.app import services_of
from scheduler.store.dialects import mysql
from tests.support.waiting import wait_until

pytestmark = pytest.mark.windows

HOLDING = """
    @cron.hook("job")
    def job(seconds):
        print("holding")
        time.sleep(seconds)
"""


@pytest.mark.parametrize("store", ["sqlite", "mariadb", "postgresql"], indirect=True)
def test_a_holder_keeps_others_out_and_is_taken_over_at_once_when_killed(cron, write_app, command):
    write_app(HOLDING, lease=600, grace=600)
    cron.hook("job")(lambda seconds: None)
    cron.schedule("job", [600])
    holder = command("tick")
    holder.wait_for_output("holding", 60)
    cron.schedule("job", [0])
    assert cron.run_due().busy == ("job",)

    holder.kill()
    wait_until(lambda: cron.run_due().succeeded)
    assert [(run.args[0], run.status) for run in cron.runs()] == [(0, "succeeded"), (600, "crashed")]


def test_the_file_lock_keeps_a_hook_whose_holder_is_silent(make_cron, store, write_app, command):
    # A call that keeps the GIL stops the heartbeat.
    write_app(
        HOLDING.replace("time.sleep(", "__import__('ctypes').PyDLL('kernel32').Sleep(1000 * "), lease=1, heartbeat=0.2
    )
    cron = make_cron(**store)
    cron.schedule("job", [600])
    command("tick").wait_for_output("holding", 60)
    with pytest.raises(LockBusy), cron.lock("job", wait=4):  # Longer than lease and grace
        pass
    assert [run.status for run in cron.runs()] == ["running"]


def test_a_writer_waits_for_the_writers_mutex(cron, store):
    cron.schedule("job")
    mutex = filelock.FileLock(store["url"].removeprefix("sqlite:///") + ".locks/writers", preserve_lock_file=True)
    with ThreadPoolExecutor() as pool:
        with mutex:
            writing = pool.submit(cron.schedule, "other")
            with pytest.raises(TimeoutError):
                writing.result(1)
        assert writing.result(30).hook == "other"


@pytest.mark.parametrize("store", ["mariadb", "postgresql"], indirect=True)
def test_a_silent_server_is_given_up(make_cron, make_proxy, store, monkeypatch):
    monkeypatch.setitem(mysql._CONNECT_OPTIONS, "read_timeout", 10)  # It alone ends a handshake that gets no answer.
    proxy = make_proxy(store["url"])
    cron = make_cron(proxy.url_for(store["url"]), table_prefix=store["table_prefix"])
    monkeypatch.setattr("scheduler.store.connection.database._STATEMENT_SECONDS", 1)
    cron.schedule("job")
    with pytest.raises(StoreUnavailable), services_of(cron).store.session() as session:
        proxy.blackhole()
        session.run("SELECT 1")
    proxy.restore()
    assert len(cron.events()) == 1

    monkeypatch.setattr("scheduler.store.connection.database._PING_SECONDS", 1)
    proxy.blackhole()  # With a connection in the pool
    with pytest.raises(StoreUnavailable):
        cron.events()


@pytest.mark.parametrize(
    "url", ["sqlite:///{path}", "sqlite:////{slashed}", "sqlite:///{upper}", "sqlite:///file:///{slashed}?uri=true"]
)
def test_each_spelling_of_a_path_names_the_same_store(make_cron, tmp_path, url):
    path = tmp_path / "Données du site" / "site.db"
    path.parent.mkdir()
    make_cron(f"sqlite:///{path.as_posix()}").schedule("job")
    cron = make_cron(url.format(path=path, slashed=path.as_posix(), upper=str(path).upper()))
    assert [event.hook for event in cron.events()] == ["job"]


@pytest.mark.parametrize(("typed", "stored"), [("utc", "UTC"), ("Europe/paris", "Europe/Paris")])
def test_a_zone_is_stored_as_other_hosts_spell_it(cron, typed, stored):
    cron.schedule("job", crontab="0 9 * * *", timezone=typed)
    assert stored in repr(cron.events())
