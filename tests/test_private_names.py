"""Names that libraries do not promise to keep, and that have no public equivalent. A failure means one changed."""

import asyncio
import inspect
import multiprocessing
import os
import ssl
from concurrent.futures import ProcessPoolExecutor

import pymysql
import pytest
from sqlalchemy import make_url
from sqlalchemy.util import await_only, greenlet_spawn

from scheduler.store.dialects.pymysql import Connection, socket_descriptor


def test_asyncio_lets_the_running_loop_be_hidden_and_restored():
    async def hide():
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        try:
            with pytest.raises(RuntimeError):
                asyncio.get_running_loop()
        finally:
            asyncio._set_running_loop(loop)
        return asyncio.get_running_loop() is loop

    assert asyncio.run(hide())


def test_sqlalchemy_lets_blocking_code_await():
    assert asyncio.run(greenlet_spawn(lambda: await_only(asyncio.sleep(0, "awaited")))) == "awaited"


def test_pymysql_asks_our_connection_for_its_tls_context():
    first, second = (Connection(ssl_mode="REQUIRED", defer_connect=True) for _ in range(2))
    assert isinstance(first.ctx, ssl.SSLContext) and first.ctx is second.ctx


def test_pymysql_reads_the_servers_greeting_before_it_logs_in():
    source = inspect.getsource(pymysql.Connection.connect)
    assert source.index("self._get_server_information()") < source.index("self._request_authentication()")


def test_pymysql_shows_its_socket(make_database):
    url = make_url(make_database("mariadb"))
    with pymysql.connect(**url.translate_connect_args(username="user")) as raw:
        assert socket_descriptor(raw) > 2


@pytest.mark.slow
def test_django_tells_its_test_environment_its_test_blocks_and_its_sync_thread(spawn):
    process = spawn("""
        import asyncio, threading, django
        from asgiref.sync import sync_to_async
        from django.conf import settings
        from django.db import connection, transaction
        from django.test import TestCase, utils
        from scheduler.integrations.django import private_names

        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
        django.setup()
        assert not private_names.has_test_environment()
        utils.setup_test_environment()
        assert private_names.has_test_environment()

        TestCase.setUpClass()
        assert connection.in_atomic_block and not private_names.has_own_atomic_block(connection)
        with transaction.atomic():
            assert private_names.has_own_atomic_block(connection)

        threads = []
        note = lambda: threads.append(threading.current_thread())
        with private_names.own_sync_thread(note):
            asyncio.run(sync_to_async(note)())
        assert threads[0] is threads[1] and not threads[0].is_alive()
    """)
    assert process.wait(60) == 0, process.output()


@pytest.mark.posix
def test_a_process_pool_lists_its_processes():
    with ProcessPoolExecutor(1) as pool:
        assert pool.submit(os.getpid).result() in pool._processes
    with multiprocessing.Pool(1) as pool:
        assert [member.pid for member in pool._pool] == [pool.apply(os.getpid)]
