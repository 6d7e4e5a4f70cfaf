"""Starting what a button has queued, and saying who will run it or what it waits for."""

import os
import socket
from typing import Any

import psutil
from werkzeug.wrappers import Response

from scheduler.domain.times import SECOND
from scheduler.operations.reports.waiting import Waiting
from scheduler.stopping.worker import this_worker
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.wording import work


def start(ctx: PageContext, row: Any, more: str, *, key_paused: bool = False) -> Response:
    """``row`` is the event that was made due, or the run that was queued again."""
    services = ctx.services
    known = ctx.known(row.hook)
    with ctx.session() as session:
        reason = Waiting(ctx.store, session).reason(row.hook, 0, row.lock_name)
        leases = [] if known is None else ctx.store.leases.read(session, known.lock_name)
    if reason == "resume":
        waits = "The hook is paused, so it waits until you resume it."
    elif key_paused:
        waits = "Its key is paused, so it waits until you resume that."
    elif known is None or not services.registry.for_requests.admits(known):
        waits = who_runs(ctx, row.hook)
    else:
        triggered = start_pass(ctx)
        if len(leases) >= known.concurrency:
            waits = f"The hook is busy on {leases[0].holder}, so it waits for the first trigger after that."
        elif reason == "lock_name":
            waits = f"Its lock name “{row.lock_name}” is held, so it waits for the first trigger after that."
        elif reason == "rate":
            waits = "The hook has used up its rate, so it waits until the rate allows a start."
        elif triggered:
            return ctx.go_back(f"Queued {work(row)} to run now.{more} {who_runs(ctx, row.hook)}")
        else:
            waits = "It waits for the next trigger."
    return ctx.go_back(f"Queued {work(row)}. {waits}{more}", good=False)


def start_pass(ctx: PageContext) -> bool:
    services = ctx.services
    this_worker().serve(services)
    return services.dispatcher.trigger(only=services.registry.for_requests, run_again_if_busy=True, manual=True)


def who_runs(ctx: PageContext, hook: str) -> str:
    """A fix to a job's code reaches a process only when it restarts."""
    if (known := ctx.known(hook)) is None:
        return "This process does not know the hook, so it waits for a trigger in one that does."
    if not ctx.services.registry.for_requests.admits(known):
        return f"This process does not serve the queue “{known.queue}”, so it waits for a trigger that does."
    return this_process(ctx)


def this_process(ctx: PageContext) -> str:
    started = ctx.times.at(round(psutil.Process().create_time() * SECOND))
    return (
        f"The dashboard's process, {socket.gethostname()} (pid {os.getpid()}), runs it unless another trigger comes "
        f"first. That process started at {started}: restart it if the job's code has changed since."
    )
