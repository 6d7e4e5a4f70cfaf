import socket

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from tests.support.processes import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def link(make_proxy):
    """A proxy and both ends of a working connection through it."""
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        proxy = make_proxy(listener.getsockname()[1])
        client = socket.create_connection(("127.0.0.1", proxy.port), timeout=30)
        with client, listener.accept()[0] as server:
            server.settimeout(30)
            client.sendall(b"hello")
            assert server.recv(64) == b"hello"
            yield proxy, client, server


@pytest.mark.posix
def test_a_cut_closes_both_sides_and_refuses_until_restored(link):
    proxy, client, server = link
    proxy.cut()
    assert client.recv(64) == server.recv(64) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", proxy.port))
    proxy.restore()
    socket.create_connection(("127.0.0.1", proxy.port)).close()


@pytest.mark.parametrize("packet", [b"late", b""], ids=["data", "close"])
def test_a_black_hole_holds_everything_until_restored(link, packet):
    proxy, client, server = link
    proxy.blackhole()
    client.sendall(packet)
    client.close()
    server.settimeout(0.2)
    with pytest.raises(TimeoutError):
        server.recv(64)
    proxy.restore()
    server.settimeout(30)
    assert server.recv(64) == packet
    assert server.recv(64) == b""


@pytest.mark.parametrize("deliver", [True, False], ids=["delivered", "lost"])
def test_a_dropped_commit_lands_only_if_delivered(server_url, make_proxy, deliver):
    proxy = make_proxy(server_url)
    engine = create_engine(proxy.url_for(server_url), poolclass=NullPool)

    def commit(sql):
        with engine.begin() as connection:
            connection.execute(text(sql))

    def notes():
        with engine.connect() as connection:
            return set(connection.scalars(text("SELECT n FROM notes")))

    dropped = proxy.drop_on(b"COMMIT", deliver=deliver, after=b"INSERT INTO notes")
    commit("CREATE TABLE notes (n INT)")
    assert not dropped.is_set()
    with pytest.raises(DBAPIError):
        commit("INSERT INTO notes VALUES (1)")
    assert dropped.is_set()
    commit("INSERT INTO notes VALUES (2)")
    wait_until(lambda: notes() == ({1, 2} if deliver else {2}), message=notes)
