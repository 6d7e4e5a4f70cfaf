import contextlib
import shutil
import signal
import socket
import threading

import pytest
import redis
from pymemcache.client.base import Client
from sqlalchemy import NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import DBAPIError, OperationalError

from tests.support.servers import Memcached, PostgreSQL, Redis
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def execute(url, sql):
    with create_engine(url, poolclass=NullPool).begin() as connection:
        result = connection.execute(text(sql))
        return result.all() if result.returns_rows else None


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_store_starts_empty_on_the_server_that_its_id_names(store_url, database_server, request):
    engine = create_engine(store_url, poolclass=NullPool)
    assert inspect(engine).get_table_names() == []
    kind = "mariadb" if getattr(engine.dialect, "is_mariadb", False) else engine.dialect.name
    assert kind == request.node.callspec.id == (database_server.name if database_server else "sqlite")


def test_a_wrong_password_is_refused(server_url):
    with pytest.raises(OperationalError, match=r"Access denied|authentication failed"):
        execute(make_url(server_url).set(password="wrong"), "SELECT 1")


def test_commits_outlast_a_crash(server_url, database_server):
    execute(server_url, "CREATE TABLE notes (n INT)")
    execute(server_url, "INSERT INTO notes VALUES (1)")
    database_server.kill()
    assert not listening(database_server.port)
    database_server.start()
    assert execute(server_url, "SELECT n FROM notes") == [(1,)]


def test_a_database_is_dropped_despite_an_open_transaction(server_url, database_server):
    execute(server_url, "CREATE TABLE notes (n INT)")
    with create_engine(server_url, poolclass=NullPool).connect() as leaked:
        leaked.execute(text("INSERT INTO notes VALUES (1)"))
        database_server.drop_database(server_url)
        with pytest.raises(DBAPIError):
            leaked.execute(text("SELECT 1"))
    with pytest.raises(OperationalError, match=r"Unknown database|does not exist"):
        execute(server_url, "SELECT 1")


def test_a_durable_server_syncs_and_stops_despite_a_client():
    with PostgreSQL(durable=True) as server, contextlib.closing(server._connect(None)):
        assert server.admin("SHOW fsync") == [("on",)]
        server.stop()
        assert server.process.returncode == 0
        directory = server.directory
    assert not directory.exists()


def test_pgbouncer_gives_two_clients_one_backend(pgbouncer, make_database):
    engine = create_engine(pgbouncer.url_for(make_database("postgresql")), poolclass=NullPool)
    backends = set()
    with engine.connect() as first, engine.connect() as second:
        for connection in (first, second):
            backends.add(connection.scalar(text("SELECT pg_backend_pid()")))
            connection.commit()
    assert len(backends) == 1


def test_redis_keeps_its_data_over_a_crash():
    with Redis() as server, redis.Redis.from_url(server.url) as client:
        client.set("note", "kept")
        server.kill()
        server.start()
        client.connection_pool.disconnect()
        assert client.get("note") == b"kept"


def test_a_server_outlives_the_thread_that_started_it():
    with contextlib.closing(Memcached()) as server:
        starter = threading.Thread(target=server.start)
        starter.start()
        starter.join()
        with contextlib.closing(Client((server.host, server.port))) as client:
            client.set("note", "kept")
            assert client.get("note") == b"kept"


@pytest.mark.parametrize("kind", ["MariaDB", "PostgreSQL"])
def test_a_server_dies_with_a_killed_test_run(spawn, kind):
    run = spawn(f"""
        import signal
        from tests.support.servers import {kind}
        server = {kind}().start()
        print(server.port, server.directory, "started")
        signal.pause()
    """)
    port, directory = run.wait_for_output("started", timeout=120).split()[:2]
    assert listening(int(port))
    run.send_signal(signal.SIGKILL)
    wait_until(lambda: not listening(int(port)), message="the server lives on")
    shutil.rmtree(directory, ignore_errors=True)
