"""What `lock=` takes, and how the HTTP lock meets its endpoint."""

import sys

import pytest
import sqlalchemy as sa

from scheduler import ConfigurationError, Scheduler
from scheduler.app import services_of
from tests.locks.conftest import due_hook
from tests.support.endpoint import TOKEN, post
from tests.support.processes import free_port


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("redis", "lock= takes"),
        ("etcd://:hunter2@127.0.0.1", "lock= takes"),
        (object(), "subclass of scheduler.locks.Lock"),
        ("redis://", "cannot be read"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://me:123#hunter2@127.0.0.1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:port", "cannot be read"),
        ("redis://:hunter2@127.0.0.1/locks", "number of a database"),
        ("memcached://me:hunter2@127.0.0.1", "one server and nothing else"),
        ("memcached://127.0.0.1,127.0.0.2", "one server and nothing else"),
        ("https://me:hunter2@127.0.0.1", "set HOOKCRON_TOKEN"),
        ("https://127.0.0.1/?token=hunter2", "set HOOKCRON_TOKEN"),
    ],
)
def test_a_bad_lock_is_refused_without_repeating_its_password(sqlite_url, given, why):
    with pytest.raises(ConfigurationError, match=why) as raised:
        Scheduler(sqlite_url, lock=given)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("token", "why"), [(" ", "set HOOKCRON_TOKEN"), ("hunter\n2", "line break"), ("hunter2", "16 characters")]
)
def test_the_http_lock_needs_a_token_that_can_be_sent(sqlite_url, monkeypatch, token, why):
    monkeypatch.setenv("HOOKCRON_TOKEN", token)
    with pytest.raises(ConfigurationError, match=why):
        Scheduler(sqlite_url, lock=f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("kind", "library", "extra"),
    [("redis", "redis", "redis"), ("memcached", "pymemcache.client.base", "memcached"), ("http", "urllib3", "web")],
)
def test_a_missing_client_names_the_extra(sqlite_url, monkeypatch, kind, library, extra):
    monkeypatch.delitem(sys.modules, f"scheduler.locks.{kind}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigurationError, match=rf"install hookcron\[{extra}\]"):
        Scheduler(sqlite_url, lock=f"{kind}://127.0.0.1:{free_port()}")


def test_a_client_is_loaded_only_if_chosen_and_connects_only_when_used(spawn, tmp_path):
    process = spawn(f"""
        import sys
        from scheduler import Scheduler

        Scheduler()
        assert not {{"redis", "pymemcache", "urllib3"}} & set(sys.modules)
        asked = []
        sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and asked.append(args))
        for scheme in ("redis", "rediss", "memcached", "http", "https"):
            Scheduler(lock=scheme + "://127.0.0.1:{free_port()}", lock_ca_file="not-yet-there.pem")
        assert not asked
    """)
    assert process.wait(60) == 0
    assert list(tmp_path.iterdir()) == []


def test_a_url_and_a_token_may_be_typed_untidily(make_site, lock_url, name, monkeypatch):
    monkeypatch.setenv("HOOKCRON_TOKEN", f"{TOKEN}\n")
    scheme, _, rest = lock_url.partition(":")
    with make_site(f" {scheme.upper()}:{rest}\n").lock(name):
        assert services_of(make_site(lock_url)).lock.acquire(name, 60) is None


def test_a_hook_is_held_off_by_its_name_at_the_endpoint(make_site, http_server, name):
    cron = make_site(f"{http_server.url}/")
    due_hook(cron, name)
    _, grant = post(f"{http_server.url}/lock/acquire", lock_key=name)
    assert cron.run_due().busy == (name,)
    post(f"{http_server.url}/lock/release", lock_key=name, owner=grant["owner"])
    assert cron.run_due().succeeded == 1


def test_namespaces_and_slots_show_in_the_key(make_site, http_server, name):
    cron = make_site(http_server.url, lock_namespace="shop:eu")
    cron.hook(name, concurrency=2)(print)
    with cron.lock(name):
        for key, status in [(f"shop%3Aeu:{name}", 409), (f"shop%3Aeu:{name}#1", 409), (name, 200)]:
            assert post(f"{http_server.url}/lock/acquire", lock_key=key)[0] == status


def test_a_client_may_use_the_endpoints_own_store(make_cron, http_server, name):
    cron, seen = make_cron(http_server.store_url, lock=http_server.url), []
    cron.hook(name)(lambda: seen.append(post(f"{http_server.url}/lock/acquire", lock_key=name)[0]))
    cron.schedule(name)
    assert (cron.run_due().succeeded, seen) == (1, [409])


def test_another_database_may_be_given_as_an_engine(make_site, sqlite_url, name):
    with make_site(sa.create_engine(sqlite_url)).lock(name):
        assert services_of(make_site(sa.make_url(sqlite_url))).lock.acquire(name, 60) is None
