"""The buttons. Each changes the store, then sends the visitor back with a message that says what happened."""

from typing import Any

from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput
from scheduler.store.manual_runs import ManualRuns
from scheduler.store.reports.browsing import Browsing
from scheduler.store.reports.waiting import Waiting
from scheduler.web.dashboard.page_context import PageContext

_GONE = "That event is no longer pending: it has started, or was cancelled."
_REPEATED = "That was asked for already since the page was loaded, so it is not queued a second time."


def run_now(ctx: PageContext, event_id: int) -> Response:
    """Only makes it due. It then runs like any event, so a busy hook or a crash cannot lose it."""
    store, manual, event = ctx.services.store, ManualRuns(ctx.services.store), _event(ctx, event_id)
    if event is None:
        return _back(ctx, _GONE, good=False)
    known = ctx.services.registry.hooks.get(event.hook)

    def make_due() -> bool:
        try:
            return store.write(lambda session: manual.make_due(session, event_id, known.expires if known else None))
        except InvalidInput as error:
            raise InvalidInput(f"event {event_id} cannot run: {error}") from None

    if event.recurrence is None:
        pending = make_due()
    else:
        with manual.once("run now", event_id, _shown_at(ctx)) as first:
            if not first:
                return _back(ctx, _REPEATED)
            pending = make_due()
    if not pending:
        return _back(ctx, _GONE, good=False)
    return _start(ctx, event, "" if event.recurrence is None else " Its schedule stays as it is.")


def retry(ctx: PageContext, run_id: int) -> Response:
    with ManualRuns(ctx.services.store).once("retry", run_id, _shown_at(ctx)) as first:
        if not first:
            return _back(ctx, _REPEATED)
        event = ctx.site.cron.retry(run_id)
    return _start(ctx, event, f" It has the arguments of run {run_id}.")


def cancel(ctx: PageContext, event_id: int) -> Response:
    store, event = ctx.services.store, _event(ctx, event_id)
    if event is not None and event.recurrence is not None and "confirmed" not in ctx.request.form:
        with store.session() as session:
            ctx.read_time(session)
            hook = store.hooks.get(session, event.hook)
        return ctx.render("cancel.html", event=event, declared=hook is not None and hook.event_id == event_id)
    if event is None or not store.write(lambda session: store.cancellations.cancel_events(session, [event_id])):
        return _back(ctx, _GONE, good=False)
    return _back(ctx, f"Cancelled event {event_id} of “{event.hook}”.")


def pause(ctx: PageContext) -> Response:
    ctx.site.cron.pause(hook := _hook(ctx))
    return _back(ctx, f"Paused “{hook}” on every host. Its events wait, and a run in progress goes on.")


def resume(ctx: PageContext) -> Response:
    ctx.site.cron.resume(hook := _hook(ctx))
    return _back(ctx, f"Resumed “{hook}”. What is due runs at the next trigger.")


def _start(ctx: PageContext, event: Any, more: str) -> Response:
    services, hook = ctx.services, event.hook
    known = services.registry.hooks.get(hook)
    with services.store.session() as session:
        reason = Waiting(services.store, session).reason(hook, 0, event.lock_name)
        leases = [] if known is None else services.store.leases.read(session, known.lock_name)
    if reason == "resume":
        waits = "The hook is paused, so it waits until you resume it."
    elif known is None:
        waits = "This process does not know the hook, so it waits for a trigger in one that does."
    elif not services.registry.for_requests.admits(known):
        waits = f"This process does not serve the queue “{known.queue}”, so it waits for a trigger that does."
    else:
        triggered = services.dispatcher.trigger(only=services.registry.for_requests, run_again_if_busy=True)
        if len(leases) >= known.concurrency:
            waits = f"The hook is busy on {leases[0].holder}, so it waits for the first trigger after that."
        elif reason == "lock_name":
            waits = f"Its lock name “{event.lock_name}” is held, so it waits for the first trigger after that."
        elif reason == "rate":
            waits = "The hook has used up its rate, so it waits until the rate allows a start."
        elif triggered:
            return _back(ctx, f"Queued “{hook}” to run now.{more}")
        else:
            waits = "It waits for the next trigger."
    return _back(ctx, f"Queued “{hook}”. {waits}{more}", good=False)


def _event(ctx: PageContext, event_id: int) -> Any:
    return ctx.services.store.read(lambda session: Browsing(ctx.services.store).event(session, event_id))


def _hook(ctx: PageContext) -> str:
    if (hook := ctx.hook()) is None:
        raise InvalidInput("name the hook in the address, with ?hook=")
    return hook


def _shown_at(ctx: PageContext) -> int:
    now = ctx.services.store.read(ctx.services.store.dialect.now)
    return min(ctx.number("shown") or now, now)


def _back(ctx: PageContext, message: str, *, good: bool = True) -> Response:
    return ctx.redirect(ctx.url(ctx.back), message, good=good)
