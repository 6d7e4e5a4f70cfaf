"""What an operator does by hand: running an event early, and retrying or dismissing a run. Each counts once."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from scheduler.domain.arguments import digest, load_arguments
from scheduler.domain.times import DAY
from scheduler.errors import InvalidInput, StoreUnavailable
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.dialects.base import chunks
from scheduler.store.events import NewEvent, is_cancelled, not_cancelled, to_event
from scheduler.store.failures import Failures, may_be_given_up

_REMEMBERED = 7 * DAY
_LAST_PASS = {"kind": "manual pass", "name": "last"}
_IN_ONE_COMMIT = 100


class ManualRuns:
    def __init__(self, store: Store) -> None:
        self._store = store

    @contextmanager
    def once(self, kind: str, number: int, shown_at: int) -> Iterator[bool]:
        """Yields whether this is the first such request since the page was shown, by the database's time.

        A key on the queued event would not do: a quick job is over before the second click arrives.
        """
        store, name = self._store, str(number)

        def record_request(session: Session) -> int | None:
            last = store.shared_values.lock(session, kind, name)
            if last >= shown_at:
                return None
            now = store.dialect.now(session)
            store.shared_values.set(session, kind, name, max(shown_at, now))
            store.shared_values.forget(session, kind, below=now - _REMEMBERED)
            return last

        last = store.write(record_request)
        try:
            yield last is not None
        except Exception:
            if last is not None:
                with suppress(StoreUnavailable):
                    store.write(lambda session: store.shared_values.set(session, kind, name, last))
            raise

    def note_pass(self, session: Session, now: int) -> None:
        upsert = self._store.dialect.upsert(self._store.tables.marks, ("kind", "name"), ("value",))
        session.execute(upsert, {**_LAST_PASS, "value": now})

    def last_pass(self, session: Session) -> int | None:
        marks = self._store.tables.marks
        return session.execute(sa.select(marks.c.value).filter_by(**_LAST_PASS)).scalar()

    def dismiss(self, run_ids: Collection[int]) -> int:
        """Returns how many were unresolved failures."""
        return self._store.write(lambda session: Failures(self._store).resolve(session, run_ids, "dismissed"))

    def retry_failures(self, run_ids: Collection[int]) -> int:
        """Returns how many were given up. The occurrences of one event share a retry."""
        runs, retried = self._store.tables.runs, 0
        queued: set[tuple[int, int]] = set()

        def retry(session: Session, ids: Collection[int]) -> list[tuple[int, int]]:
            query = sa.select(runs).where(runs.c.id == sa.bindparam("run"), may_be_given_up(runs)).with_for_update()
            works: list[tuple[int, int]] = []
            for run in filter(None, (session.execute(query, {"run": run_id}).first() for run_id in ids)):
                if (work := (run.origin_id, hash((run.args, run.kwargs)))) in queued or work in works:
                    Failures(self._store).resolve(session, [run.id], "retried")
                else:
                    self.retry(session, run)
                works.append(work)
            return works

        for some in chunks(sorted(set(run_ids), reverse=True), _IN_ONE_COMMIT):
            works = self._store.write(partial(retry, ids=some))
            queued.update(works)
            retried += len(works)
        return retried

    def retry(self, session: Session, run: Any) -> None:
        """Queues the next attempt, as the hook's policy would: with the run's key, and as part of its event."""
        store = self._store
        try:
            of_digest = digest(run.hook, load_arguments(run.args, run.kwargs)[0])
        except InvalidInput as error:
            raise InvalidInput(f"run {run.id} cannot be retried: {error}") from None
        # An attempt at an event that was cancelled would be dropped, so it becomes an event of its own.
        alone = session.execute(sa.select(is_cancelled(store.tables, run.origin_id, of_digest))).scalar()
        copied = {name: getattr(run, name) for name in ("hook", "args", "kwargs", "event_key", "priority", "lock_name")}
        session.execute(
            store.dialect.upsert(store.tables.events, ("hook", "event_key", "retry_of"), ("due_at", "origin_id"))
            if run.event_key is not None
            else store.tables.events.insert(),
            {
                **copied,
                "due_at": store.now(session),
                "digest": of_digest,
                "attempt": run.attempt + 1,
                "retry_of": run.id,
                "origin_id": None if alone else run.origin_id,
            },
        )
        Failures(store).resolve(session, [run.id], "retried")

    def lock_event(self, session: Session, event_id: int) -> Any:
        """Its whole row, if it is pending. No claim takes it until the transaction ends."""
        events = self._store.tables.events
        query = sa.select(events).where(events.c.id == event_id, not_cancelled(self._store.tables))
        return session.execute(query.with_for_update(of=events)).first()

    def make_due(self, session: Session, row: Any, expires: int | None) -> None:
        """Leaves a run of this locked event waiting for the next pass."""
        store, event_id = self._store, row.id
        recurrence, now = to_event(row).recurrence, store.now(session)
        if row.due_at <= now:
            latest = row.due_at if recurrence is None else recurrence.advance(row.due_at, now).latest
            if expires is None or now - latest < expires:
                return
        if recurrence is None:
            store.events.change(session, event_id, due_at=now)
        else:
            # A one-off beside it keeps the schedule where it is. Its origin makes the two go one at a time,
            # and be cancelled together.
            key = f"run now of event {event_id}"
            new = NewEvent(row.hook, now, row.args, row.kwargs, row.digest, None, key, 1, row.priority, row.lock_name)
            extra = store.events.add(session, new)
            store.events.change(session, extra.id, origin_id=event_id, due_at=now)
