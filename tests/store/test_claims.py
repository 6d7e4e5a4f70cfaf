"""MySQL's claim of several statements in one request."""

import socket
import struct

import pytest
import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.errors import StoreUnavailable
from scheduler.store.claim_conditions import Claim
from scheduler.store.claim_statements import RunStart
from scheduler.store.due_events import BEGINNING, Scope
from scheduler.store.leases import LeaseKey
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("server_url", ["mariadb", "mysql"], indirect=True)
LEASE = LeaseKey("job", 0, "0" * 32)


def test_a_client_that_is_gone_before_the_answer_has_claimed_nothing(make_cron, server_url):
    cron = make_cron(server_url)
    cron.schedule_many("job", [{}] * 20)
    store = services_of(cron).store
    observer = store.database.dedicated(10)
    store.leases.take(observer, [LEASE], "host", 1, 10**9)
    now = store.now(observer)

    for event in store.due_events.page(observer, Scope("job", now), BEGINNING, 20, []):
        session = store.database.dedicated(10)
        assert session.takes_several
        raw, gone = session.raw, f"SELECT 1 FROM information_schema.processlist WHERE id = {session.raw.thread_id()}"

        def vanish(raw=raw, **_):
            raw._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raw._force_close()
            raise raw.OperationalError(2013, "gone")

        raw._read_query_result = vanish
        with pytest.raises(StoreUnavailable), session:
            start = RunStart(event.id, event.revision, "job", now, False, now, None, 0, None, *LEASE, "host", 1)
            store.claims.finish_and_claim(session, [], [Claim(start)], int)
        wait_until(lambda gone=gone: not observer.run(gone).fetchall(), interval=0.005)
    observer.close()

    assert (len(cron.runs()), len(cron.events())) == (0, 20)


def test_an_engine_that_allows_one_statement_a_request_claims_with_several(make_cron, server_url):
    engine, seen = sa.create_engine(server_url), []
    cron = make_cron(engine)
    cron.hook("job")(lambda number: seen.append(number))
    cron.schedule_many("job", [{"args": [number]} for number in range(3)])
    session = services_of(cron).store.database.dedicated(10)
    session.close()

    cron.run_due()

    assert not session.takes_several
    assert seen == [0, 1, 2]
    assert [run.status for run in cron.runs()] == ["succeeded"] * 3
    assert cron.events() == []
    cron.close()
    engine.dispose()


def test_a_claim_starts_though_the_connection_drops_just_after_its_commit(make_cron, server_url, make_proxy):
    """The commit also carried a finish that came too late, so the worker goes on to ask about that."""
    proxy = make_proxy(server_url)
    cron, seen, dropped = make_cron(proxy.url_for(server_url), lease=10), [], []

    @cron.hook()
    def job(number):
        seen.append(number)
        if number == 1:
            with sa.create_engine(server_url, poolclass=sa.NullPool).begin() as connection:
                connection.exec_driver_sql("UPDATE hookcron_runs SET status = 'crashed', finished_at = 1")
            dropped.append(proxy.drop_on(b"hookcron_runs.status, hookcron_runs.finished_at", deliver=False))

    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    cron.run_due()
    assert dropped[0].is_set()
    assert seen == [1, 2]
