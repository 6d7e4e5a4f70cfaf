import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

SITE = """
import os, signal, threading
from scheduler import Scheduler
from scheduler.web import WSGIMiddleware
from werkzeug import Response, test

cron = Scheduler(os.environ["STORE"])
cron.hook("job", ping=os.environ["MONITOR"])(print)
test.Client(WSGIMiddleware(Response("home"), cron)).get("/").close()
cron.schedule("job")
while not cron.outcome(1):
    cron.run_due()
say = lambda: print("ending", flush=True)
"""


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("say()", 0),
        ("say(); signal.raise_signal(signal.SIGTERM); threading.Event().wait()", -15),
        # A child that waited would let the first ping time out and come again.
        ("if os.fork(): os.wait(); say()", 0),
    ],
    ids=["exit", "sigterm", "fork"],
)
def test_an_ending_process_waits_for_its_own_pings_only(spawn, sqlite_url, end, status):
    paths, answer = [], threading.Event()

    class Monitor(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path.partition("?")[0])
            answer.wait(30)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Monitor) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"STORE": sqlite_url, "MONITOR": f"http://127.0.0.1:{server.server_port}/job"}
        process = spawn(SITE + end, env=env)
        process.wait_for_output("ending")
        threading.Timer(0.5, answer.set).start()
        assert (process.wait(60), paths) == (status, ["/job/start", "/job"])
        server.shutdown()
