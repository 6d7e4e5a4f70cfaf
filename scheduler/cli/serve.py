"""``serve``: the HTTP app on a server of its own."""

import logging
import os
import time
from typing import Any
from wsgiref.types import WSGIApplication

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.output import Exit, fail
from scheduler.cli.running import check_store, leave, running_hooks, show_logs
from scheduler.domain import limits
from scheduler.domain.registry import ALL_HOOKS
from scheduler.system.forks import start_thread
from scheduler.system.logs import logger
from scheduler.web import create_app

# A tick with wait=1 keeps a thread while its jobs run, and renewals must not queue behind a few of those.
_THREADS = 32
_LAST_ANSWERS_SECONDS = 5


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@pass_cron
def serve(cron: Scheduler, host: str, port: int) -> None:
    """Serve the lock endpoint, /tick, health, metrics and the dashboard.

    It needs a token in HOOKCRON_TOKEN, and makes a pass only when asked for one. SIGTERM stops the claiming and
    lets running jobs finish. It exits 4 to end a stuck run, so have it restarted.

    \b
    Example:
      HOOKCRON_TOKEN=$(cat token.txt) hookcron serve --port 8377
    """
    token = os.environ.get("HOOKCRON_TOKEN", "").strip()
    if not token:
        raise fail("serve needs a token: set HOOKCRON_TOKEN, for one to the output of openssl rand -hex 32")
    app = create_app(cron, token=token)
    services = services_of(cron)
    services.registry.for_requests = ALL_HOOKS  # The app's middleware may have loaded, but this is no web worker.
    show_logs(logging.INFO)
    with running_hooks(cron):
        server = _listen(app, host.strip(), port)
        check_store(cron, "requests get 503 until the store is back")
        serving = start_thread("serve", server.run)
        listening = getattr(server, "effective_listen", None) or [(server.effective_host, server.effective_port)]
        for address, number in listening:
            logger.info("serving on http://%s:%s", f"[{address}]" if ":" in address else address, number)
        while serving.is_alive() and not services.dispatcher.stopped:
            time.sleep(0.1)
        # It answers until the last job ends, since that job may be renewing its lock here.
        cron.stop()
        server.task_dispatcher.shutdown(timeout=_LAST_ANSWERS_SECONDS)
    leave(cron, Exit.OK if serving.is_alive() else Exit.FAILED)


def _listen(app: WSGIApplication, host: str, port: int) -> Any:
    try:
        from waitress.server import create_server
    except ModuleNotFoundError:
        raise fail("serve needs waitress: install hookcron[web]") from None
    if not host:  # To the server it would mean every interface.
        raise fail("--host is empty: give an address, such as 127.0.0.1 or 0.0.0.0")
    try:
        # Waitress reads a whole body before the app sees it; between the two limits the app refuses, in JSON.
        return create_server(
            app,
            host=host,
            port=port,
            threads=_THREADS,
            ident="hookcron",
            asyncore_use_poll=True,
            max_request_body_size=16 * limits.REQUEST_BYTES,
        )
    except (OSError, ValueError) as error:
        raise fail(f"cannot listen on {host} port {port}: {error}") from None
