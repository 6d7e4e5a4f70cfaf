"""A lock service that is down, slow or odd means: do not run."""

import socket
import ssl
import threading
import time
import traceback

import pytest

from scheduler import ConfigurationError, LockUnavailable
from scheduler.locks import base
from tests.locks.conftest import EXPIRING, SERVICES, assert_stays_due, due_hook, only
from tests.support.processes import free_port
from tests.support.servers import Memcached, Redis


def answering(answer, heard=None):
    def talk(client):
        while request := client.recv(65536):
            if heard is not None:
                heard.append(request)
            # Once for each Redis command, as those may come together.
            client.sendall(answer * max(1, (b"\n" + request).count(b"\n*")))

    return talk


def http_answer(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{headers}\r\n{body}".encode()


@only(SERVICES)
def test_an_event_waits_for_a_service_that_is_down(make_site, make_proxy, lock_url, name, caplog):
    proxy = make_proxy(lock_url)
    cron = make_site(proxy.url_for(lock_url))
    proxy.cut()
    calls = assert_stays_due(cron, name, caplog, f"127.0.0.1:{proxy.port}")
    proxy.restore()
    assert (cron.run_due().succeeded, calls) == (1, [name])


@only(SERVICES)
def test_a_slow_service_is_given_up_on_and_its_late_grant_is_given_back(
    make_site, make_proxy, lock_url, name, caplog, monkeypatch
):
    proxy = make_proxy(lock_url)
    cron = make_site(proxy.url_for(lock_url), lease=600)
    proxy.blackhole()
    with monkeypatch.context() as patch:
        patch.setattr(base, "TIMEOUT_SECONDS", 0.2)
        before = set(threading.enumerate())
        calls = assert_stays_due(cron, name, caplog, "gave no answer within")
    (asking,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "hookcron-lock")
    proxy.restore()
    asking.join(30)
    assert (cron.run_due().succeeded, calls) == (1, [name])


@pytest.mark.slow
def test_an_answer_that_trickles_in_is_given_up_on_after_five_seconds(make_site, listen, name, caplog):
    done = threading.Event()

    def trickle(client):
        client.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        while not done.wait(0.2):
            client.sendall(b"z")

    cron, began = make_site(f"http://127.0.0.1:{listen(trickle)}"), time.monotonic()
    assert_stays_due(cron, name, caplog, "gave no answer within 5 s")
    done.set()
    assert time.monotonic() - began >= 5


@pytest.mark.parametrize(
    ("kind", "request_bytes"), [("redis", b"\r\nNX\r\n"), ("memcached", b"add hookcron"), ("http", b"lock_key=")]
)
def test_an_acquire_whose_answer_is_lost_is_not_sent_again(make_lock, make_proxy, service, request_bytes, name):
    proxy = make_proxy(service.port)
    lock = make_lock(proxy.url_for(service.url))
    dropped = proxy.drop_on(request_bytes, deliver=False)
    with pytest.raises(LockUnavailable):
        lock.acquire(name, 60)
    assert dropped.is_set()
    assert lock.acquire(name, 60)


@only(EXPIRING)
def test_renew_and_release_are_unsure_while_the_service_is_down(make_lock, make_proxy, service, name):
    proxy = make_proxy(service.port)
    held = make_lock(proxy.url_for(service.url)).acquire(name, 60)
    proxy.cut()
    for call in (held.renew, held.release):
        with pytest.raises(LockUnavailable):
            call()
    proxy.restore()
    assert held.renew()


@pytest.mark.parametrize(
    ("scheme", "answer", "why"),
    [
        ("redis", http_answer(400), "Protocol Error"),
        ("redis", b"+MAYBE\r\n", "unexpected answer"),
        ("redis", b"-READONLY You can't write against a read only replica.\r\n", "read only replica"),
        ("memcached", b"+OK\r\n", "MemcacheUnknownError"),
        ("memcached", b"SERVER_ERROR out of memory\r\n", "out of memory"),
        ("http", b"ERROR\r\n", "BadStatusLine"),
        ("http", http_answer(200, "<h1>Welcome</h1>"), "not with a JSON object"),
        ("http", http_answer(200, '["owner"]'), "not with a JSON object"),
        ("http", http_answer(200, '{"owner": true}'), "names no owner"),
        ("http", http_answer(409, "Conflict"), "not with a JSON object"),
        ("http", http_answer(201, '{"owner": "me"}'), "with 201"),
        ("http", http_answer(503, headers="Retry-After: 0\r\n"), "its store is down"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unexpected_answer_is_no_grant(make_site, listen, scheme, answer, why, name, caplog):
    assert_stays_due(make_site(f"{scheme}://127.0.0.1:{listen(answering(answer))}"), name, caplog, why)


def test_a_renewal_must_name_the_owner(make_lock, listen):
    answers = iter(['{"owner": "me"}', "{}"])
    port = listen(lambda client: answering(http_answer(200, next(answers)))(client))
    with pytest.raises(LockUnavailable, match="does not name the owner"):
        make_lock(f"http://127.0.0.1:{port}").acquire("job", 60).renew()


def test_a_redirect_is_not_followed(make_site, listen, name, caplog):
    heard = []
    elsewhere = listen(answering(http_answer(200, '{"owner": "me"}'), heard))
    port = listen(answering(http_answer(307, headers=f"Location: http://127.0.0.1:{elsewhere}/lock/acquire\r\n")))
    assert_stays_due(make_site(f"http://127.0.0.1:{port}"), name, caplog, "redirects are not followed")
    assert heard == []


def test_a_wrong_token_is_named(make_site, http_server, name, caplog, monkeypatch):
    monkeypatch.setenv("HOOKCRON_TOKEN", "the-token-of-last-year")
    assert_stays_due(make_site(http_server.url), name, caplog, "HOOKCRON_TOKEN is not the server's token")


def test_a_wrong_path_is_named(make_site, http_server, name, caplog):
    assert_stays_due(make_site(f"{http_server.url}/lock"), name, caplog, "where the hookcron app is mounted")


@pytest.mark.parametrize("url", ["redis://:hun%2Fter2@127.0.0.1:{}", "redis://127.0.0.1:{}?password=hun%2Fter2"])
def test_a_password_stays_out_of_errors_even_if_the_server_repeats_it(make_lock, listen, url):
    lock = make_lock(url.format(listen(answering(b"-ERR unknown command 'AUTH', with args: 'hun/ter2'\r\n"))))
    with pytest.raises(LockUnavailable, match="unknown command") as raised:
        lock.acquire("job", 60)
    assert "ter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.posix
def test_memcached_without_compare_and_swap_is_named(make_lock):
    with Memcached(options=["-C"]) as server, pytest.raises(LockUnavailable, match="without -C"):
        make_lock(server.url).acquire("job", 60).renew()


def test_memcached_does_not_take_a_long_ttl_for_a_date(make_lock, memcached_server):
    with pytest.raises(ConfigurationError, match="under 30 days"):
        make_lock(memcached_server.url).acquire("job", 31 * 86400)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A folder with a private CA, and its certificate for 127.0.0.1 alone."""
    import trustme  # It does not load under Wine.

    folder, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@pytest.fixture(params=["https", "rediss"])
def tls_url(request, authority, listen):
    certificate = authority / "server.pem"
    if request.param == "rediss":
        port = free_port()
        tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", certificate]
        with Redis(options=[*tls, "--tls-auth-clients", "no", "--requirepass", "p@ss"]):
            yield f"rediss://:p%40ss@127.0.0.1:{port}/3"
        return
    endpoint, context = request.getfixturevalue("http_server"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    def terminate_tls(raw):
        with (
            context.wrap_socket(raw, server_side=True) as client,
            socket.create_connection((endpoint.host, endpoint.port)) as server,
        ):
            heard = b""
            while b"lock_key=" not in heard and (part := client.recv(65536)):
                heard += part
            server.sendall(heard)
            while heard and (part := server.recv(65536)):
                client.sendall(part)

    yield f"https://127.0.0.1:{listen(terminate_tls)}"


@pytest.mark.posix
def test_tls_is_verified_against_the_private_ca(make_site, tls_url, authority, name, caplog):
    ca_file = str(authority / "ca.pem")
    assert_stays_due(make_site(tls_url), name, caplog, "CERTIFICATE_VERIFY_FAILED")
    misnamed = make_site(tls_url.replace("127.0.0.1", "localhost"), lock_ca_file=ca_file)
    assert_stays_due(misnamed, name, caplog, "Hostname mismatch")
    trusting = make_site(tls_url, lock_ca_file=ca_file)
    due_hook(trusting, name)
    assert trusting.run_due().succeeded == 1


@pytest.mark.posix
def test_a_missing_ca_file_is_named(make_site, tls_url, name):
    cron = make_site(tls_url, lock_ca_file="nowhere.pem")
    due_hook(cron, name)
    with pytest.raises(ConfigurationError, match=r"lock_ca_file names .*nowhere\.pem"):
        cron.run_due()
    assert len(cron.events()) == 1
