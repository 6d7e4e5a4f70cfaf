"""The buttons of events and hooks. Each changes the store, then sends the visitor back with a message."""

from typing import Any

from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput
from scheduler.operations.reports.browsing import Browsing, version_of
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.scheduling.undo import Undo
from scheduler.store.connection.session import Session
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.starting import start
from scheduler.web.dashboard.wording import work

_GONE = "That event is no longer pending: it has started, or was cancelled."
_REPEATED = "That was asked for already since the page was loaded, so it is not queued a second time."
_CHANGED = "That event has changed since the page was shown, so nothing was done. Reload the page to see it."


def run_now(ctx: PageContext, event_id: int) -> Response:
    """Only makes it due. It then runs like any event, so a busy hook or a crash cannot lose it."""
    store, manual, event = ctx.services.store, ManualRuns(ctx.services.store), _event(ctx, event_id)
    if event is None:
        return ctx.go_back(_GONE, good=False)
    known = ctx.known(event.hook)

    def make_due(session: Session) -> str | None:
        row = manual.lock_event(session, event_id)
        if refusal := _refusal(ctx, row):
            return refusal
        try:
            manual.make_due(session, row, known.expires if known else None)
        except InvalidInput as error:
            raise InvalidInput(f"event {event_id} cannot run: {error}") from None
        return None

    if event.recurrence is None:
        refusal = store.write(make_due)
    else:
        with manual.once("run now", event_id, ctx.form_shown_at()) as first:
            if not first:
                return ctx.go_back(_REPEATED)
            refusal = store.write(make_due)
    if refusal:
        return ctx.go_back(refusal, good=False)
    return start(ctx, event, "" if event.recurrence is None else " Its schedule stays as it is.")


def cancel(ctx: PageContext, event_id: int) -> Response:
    store, event = ctx.services.store, _event(ctx, event_id)
    if refusal := _refusal(ctx, event):
        return ctx.go_back(refusal, good=False)
    with store.session() as session:
        ctx.read_time(session)
        hook = store.hooks.get(session, event.hook)
    declared = hook is not None and hook.event_id == event_id
    if event.recurrence is not None and "confirmed" not in ctx.request.form:
        return ctx.render("cancel.html", event=event, declared=declared)

    def remove(session: Session) -> str | None:
        row = ManualRuns(store).lock_event(session, event_id)
        if refusal := _refusal(ctx, row):
            return refusal
        if not declared:  # The next process to start stores a new one, which Undo would double.
            Undo(store).keep(session, row)
        store.cancellations.cancel_events(session, [event_id])
        return None

    if refusal := store.write(remove):
        return ctx.go_back(refusal, good=False)
    offer = None if declared else ("Undo", f"/events/{event_id}/restore")
    return ctx.go_back(f"Cancelled event {event_id} of {work(event)}.", offer=offer)


def restore(ctx: PageContext, event_id: int) -> Response:
    store = ctx.services.store
    if not store.write(lambda session: Undo(store).restore(session, event_id)):
        return ctx.go_back("There is nothing to undo: it was put back already, or over an hour has passed.", good=False)
    event = _event(ctx, event_id)
    return ctx.go_back(f"Event {event_id}{f' of {work(event)}' if event else ''} is back, with its old due time.")


def pause(ctx: PageContext) -> Response:
    hook, key, subject = _to_pause(ctx)
    ctx.services.scheduling.set_paused(hook, key, True)
    return ctx.go_back(f"Paused {subject} on every host. Its events wait, and a run in progress goes on.")


def resume(ctx: PageContext) -> Response:
    store, (hook, key, subject) = ctx.services.store, _to_pause(ctx)
    ctx.services.scheduling.set_paused(hook, key, False)
    row = store.read(lambda session: store.hooks.get(session, hook))
    if row is not None and row.paused:
        return ctx.go_back(
            f"Resumed {subject}, but the whole hook is paused too, so its events still wait.", good=False
        )
    return ctx.go_back(f"Resumed {subject}. What is due runs at the next trigger.")


def _to_pause(ctx: PageContext) -> tuple[str, str | None, str]:
    """The hook, the key if it is only one of the hook's, and their name in a message."""
    hook, key = ctx.named_hook(), ctx.request.args.get("key")
    return hook, key, f"“{hook}”" if key is None else f"the key “{key}” of “{hook}”"


def _refusal(ctx: PageContext, event: Any) -> str | None:
    """A script that names no version acts on the event as it is."""
    if event is None:
        return _GONE
    return None if ctx.request.values.get("version") in (None, version_of(event)) else _CHANGED


def _event(ctx: PageContext, event_id: int) -> Any:
    return ctx.services.store.read(lambda session: Browsing(ctx.services.store).event(session, event_id))
