"""`hookcron serve`, as a process."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from tests.support.endpoint import TOKEN, post
from tests.support.processes import free_port
from tests.support.waiting import wait_until

APP = """
import os, time
from scheduler import Scheduler

cron = Scheduler(lock=os.environ.get("LOCK"), heartbeat=0.2)

@cron.hook
def slow():
    print("slow has started")
    while not os.path.exists("go-on"):
        time.sleep(0.02)
"""


@pytest.fixture
def serve(spawn, tmp_path, sqlite_url):
    (tmp_path / "site_app.py").write_text(APP)

    def start(*options, **env):
        env = {"HOOKCRON_APP": "site_app", "HOOKCRON_URL": sqlite_url, "HOOKCRON_TOKEN": TOKEN, **env}
        return spawn(["hookcron", "serve", *options], env=env)

    return start


def url_of(process):
    return process.wait_for_output("serving on ").split("serving on ")[1].split()[0]


@pytest.mark.parametrize("token", [None, " "])
def test_it_refuses_to_start_without_a_token(serve, token):
    process = serve("--port", free_port(), HOOKCRON_TOKEN=token)
    assert process.wait(60) == 2
    assert "set HOOKCRON_TOKEN" in process.stderr_text()


def test_a_port_that_is_taken_is_named(serve):
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        process = serve("--port", port)
        assert process.wait(60) == 2
    assert f"cannot listen on 127.0.0.1 port {port}" in process.output()
    assert "Traceback" not in process.output()


def test_it_listens_on_loopback_and_refuses_a_huge_request_unread(serve):
    process = serve("--port", 0)
    url = url_of(process)
    assert url.startswith("http://127.0.0.1:")
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(url).port), timeout=30) as client:
        client.sendall(b"POST /lock/acquire HTTP/1.1\r\nHost: x\r\nContent-Length: 500000000\r\n\r\n")
        assert b" 413 " in client.recv(1000)
    assert post(f"{url}/lock/acquire", lock_key="a", padding="x" * 70_000)[0] == 413
    assert post(f"{url}/lock/acquire", lock_key="a")[0] == 200
    process.terminate()
    assert process.wait(60) == 0
    assert TOKEN not in process.output()


def test_it_starts_though_the_store_is_down(serve):
    process = serve("--port", 0, HOOKCRON_URL=f"postgresql://app:hunter2@127.0.0.1:{free_port()}/site")
    assert post(f"{url_of(process)}/lock/acquire", lock_key="a")[0] == 503
    assert "until the store is back" in process.output() and "hunter2" not in process.output()


def test_sigterm_stops_the_claiming_and_lets_the_running_job_finish(serve, make_cron, sqlite_url, tmp_path):
    cron, port = make_cron(sqlite_url), free_port()
    cron.schedule("slow")
    cron.schedule("slow")
    process = serve("--port", port, LOCK=f"http://127.0.0.1:{port}")  # It is its own lock service.
    url = url_of(process)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(post, f"{url}/tick", wait="1")
        process.wait_for_output("slow has started")
        process.terminate()
        wait_until(lambda: post(f"{url}/tick")[0] == 503)
        status, lock = post(f"{url}/lock/acquire", lock_key="slow")
        assert status == 409
        wait_until(lambda: post(f"{url}/lock/acquire", lock_key="slow")[1]["expires_at"] > lock["expires_at"])
        (tmp_path / "go-on").touch()
        assert waiting.result()[1]["succeeded"] == 1
    assert process.wait(60) == 0
    assert ([run.status for run in cron.runs()], len(cron.events())) == (["succeeded"], 1)
