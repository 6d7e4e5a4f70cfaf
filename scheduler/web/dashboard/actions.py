"""The buttons of events, hooks and runs. Each changes the store, then sends the visitor back with a message."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from werkzeug.exceptions import GatewayTimeout
from werkzeug.wrappers import Response

from scheduler.errors import InvalidInput, StoreUnavailable
from scheduler.operations.reports.browsing import version_of
from scheduler.operations.reports.occurrences import Occurrences
from scheduler.scheduling.manual_runs import ManualRuns
from scheduler.scheduling.undo import Undo
from scheduler.store.answers import Answers
from scheduler.store.connection.session import Session
from scheduler.web.dashboard.page_context import Answer, PageContext
from scheduler.web.dashboard.starting import start
from scheduler.web.dashboard.wording import work

_WAIT_SECONDS = 10
_POLL_SECONDS = 0.1
_GONE = "That event is no longer pending: it has started, or was cancelled."
_REPEATED = "That was asked for already since the page was loaded, so it is not queued a second time."
_CHANGED = "That event has changed since the page was shown, so nothing was done. Reload the page to see it."


def run_now(ctx: PageContext, event_id: int) -> Response:
    """Only makes it due. It then runs like any event, so a busy hook or a crash cannot lose it."""
    store, manual, event = ctx.store, ManualRuns(ctx.store), _event(ctx, event_id)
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


def cancel_event(ctx: PageContext, event_id: int) -> Response:
    store, event = ctx.store, _event(ctx, event_id)
    if refusal := _refusal(ctx, event):
        return ctx.go_back(refusal, good=False)
    with ctx.session() as session:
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
    store = ctx.store
    if not store.write(lambda session: Undo(store).restore(session, event_id)):
        return ctx.go_back("There is nothing to undo: it was put back already, or over an hour has passed.", good=False)
    event = _event(ctx, event_id)
    return ctx.go_back(f"Event {event_id}{f' of {work(event)}' if event else ''} is back, with its old due time.")


def pause(ctx: PageContext) -> Response:
    hook, key, subject = _to_pause(ctx)
    ctx.services.scheduling.set_paused(hook, key, True)
    return ctx.go_back(f"Paused {subject} on every host. Its events wait, and a run in progress goes on.")


def resume(ctx: PageContext) -> Response:
    store, (hook, key, subject) = ctx.store, _to_pause(ctx)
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
    return ctx.store.read(lambda session: ctx.browsing.event(session, event_id))


def retry(ctx: PageContext, run_id: int) -> Response:
    store, run, restart = ctx.store, _finished(ctx, run_id), "restart" in ctx.request.args
    with ctx.session() as session:
        occurrence = Occurrences(store, session).of([run])[run_id]
    if occurrence.latest.id != run_id:
        message = f"Run {run_id} has been retried already, as run {occurrence.latest.id}, so nothing was queued."
        return ctx.go_back(message, good=False)
    if (waiting := occurrence.waiting) is not None and not restart:
        message = f"A retry of run {run_id} is queued already, due {ctx.times.relative(waiting.due_at)}."
        offer = "Run it now", f"/events/{waiting.id}/run?version={version_of(waiting)}"
        return ctx.go_back(message, good=False, offer=offer)
    event = ctx.site.cron.retry(run_id, restart=restart)
    how = "goes on from the checkpoint of" if occurrence.has_checkpoint and not restart else "repeats"
    return start(ctx, run, f" It {how} run {run_id}.", key_paused=event.paused)


def dismiss(ctx: PageContext, run_id: int) -> Response:
    run = _finished(ctx, run_id)
    if not ManualRuns(ctx.store).dismiss([run_id]):
        return ctx.go_back(f"Run {run_id} is not a failure that is still open, so nothing was done.", good=False)
    return ctx.go_back(f"Dismissed run {run_id} of {work(run)}. It stays in the history.")


def cancel_run(ctx: PageContext, run_id: int) -> Response:
    if not ctx.services.following.cancel_run(run_id):
        return ctx.go_back(f"Run {run_id} has already ended.", good=False)
    return ctx.go_back(f"Run {run_id} was asked to stop. It will not be retried.")


def _finished(ctx: PageContext, run_id: int) -> Any:
    run = ctx.store.read(lambda session: ctx.browsing.run(session, run_id))
    if run is None or run.finished_at is None:
        raise InvalidInput(f"there is no run {run_id}" if run is None else f"run {run_id} has not ended")
    return run


def remembered(action: Callable[..., Response]) -> Callable[..., Response]:
    """The same request gets the same answer, so a second press or a lost answer neither repeats nor hides anything."""

    def view(ctx: PageContext, *ids: int) -> Response:
        request = ctx.request
        if "shown" not in request.form:  # A question, or a script's request: only a page's form can come twice.
            return action(ctx, *ids)
        asked = ascii((request.full_path, sorted(request.form.items())))
        key, answers = hashlib.sha256(asked.encode()).hexdigest()[:32], Answers(ctx.store)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (turn := answers.ask(key)).is_first:
            if turn.answer is not None:
                message, good, offer = json.loads(turn.answer)
                return ctx.go_back(message, good=good, offer=offer)
            if time.monotonic() > deadline:
                raise GatewayTimeout(
                    "Your first press is still being carried out, or was cut off. "
                    "Try again, or reload the page to see what has been done."
                )
            time.sleep(_POLL_SECONDS)
        response = None
        try:
            return (response := action(ctx, *ids))
        finally:
            with suppress(StoreUnavailable):
                if isinstance(response, Answer):
                    answers.keep(key, json.dumps(response.said))
                else:  # An error or a question, which may be asked again.
                    answers.forget(key)

    return view
