"""What a pass does besides running hooks: most of it only now and then."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from scheduler.dispatch.passes import Pass
from scheduler.domain.lifecycle import CLOCK_TOLERANCE, after_clock_error
from scheduler.domain.registry import Hook
from scheduler.domain.settings import Settings
from scheduler.domain.times import HOUR, SECOND, to_datetime
from scheduler.errors import SchedulerError
from scheduler.operations.reports.overview import readable_recurrence
from scheduler.operations.reports.suspect_events import SuspectEvents
from scheduler.scheduling.declarations import Declarations
from scheduler.store import Store
from scheduler.store.backfill import Backfill
from scheduler.store.connection.session import Session
from scheduler.store.failures import Failures
from scheduler.store.pruning import Pruning, Survey
from scheduler.store.shared_values import LOCK_KINDS, MANUAL_PASS
from scheduler.system.logs import QuietLog, logger

_SEEN_EVERY = 20 * SECOND
# Under a minute, so that a system cron which comes a moment early does not miss its turn.
_CHORES_EVERY = 50 * SECOND
_KEEP_CANCELLATIONS = HOUR
# A one-shot trigger must clear a minute's worth. A background pass holds up the next, which can go on for it.
_AWAITED_SECONDS = 5.0
_BACKGROUND_SECONDS = 0.25
# SQLite's waiting writers poll, and would never get in between batches that follow at once.
_PAUSE_SECONDS = 0.01


class Housekeeping:
    def __init__(self, store: Store, settings: Settings, lock_kind: str) -> None:
        self._store = store
        self._settings = settings
        self._lock_kind = lock_kind
        self._hooks: Collection[str] = ()
        self._declarations = Declarations(store, settings)
        self._seen: dict[frozenset[str], int] = {}  # When each set of hooks was last marked.
        self._asked_at = self._surveyed_at = 0
        self._quiet = QuietLog()

    def declare(self, hooks: Mapping[str, Hook]) -> None:
        self._declarations.reconcile(hooks)
        self._hooks = hooks

    def finish_groups(self) -> None:
        with self._never_failing():
            self._store.groups.finish_ready()

    def mark_seen(self, hooks: Collection[str], now: int) -> None:
        self._ask_to_keep_runs(now)
        names = frozenset(hooks)
        if names and not 0 <= now - self._seen.get(names, 0) < _SEEN_EVERY:
            with self._never_failing():
                self._store.write(partial(self._mark_seen, names, now))
                self._seen = {some: at for some, at in self._seen.items() if now - at < _SEEN_EVERY} | {names: now}

    def _mark_seen(self, names: Collection[str], now: int, session: Session) -> None:
        """A mark from the future is the sign that the clock was ahead, so that is mended before the mark is."""
        for hook in self._store.hooks.seen_after(session, now + CLOCK_TOLERANCE):
            if hook.name in names:
                self._undo_clock_error(session, hook.name, bool(hook.catch_up), now)
        self._store.hooks.mark_seen(session, names, now, _SEEN_EVERY)
        self._store.shared_values.set_unless_held(session, LOCK_KINDS, self._lock_kind, now)

    def _undo_clock_error(self, session: Session, hook: str, catch_up: bool, now: int) -> None:
        """With ``catch_up`` the occurrences in between have run, so the schedule stays, and health reports it."""
        for row in self._store.events.planned_ahead(session, hook, now):
            if row.retry_of:
                due_at = now + max(0, row.due_at - row.planned_at)
            elif catch_up or (recurrence := readable_recurrence(row.recurrence)) is None:
                continue
            else:
                due_at = after_clock_error(recurrence, row.due_at, now)
            if due_at != row.due_at:
                self._store.events.change(session, row.id, due_at=due_at, planned_at=now, earlier=None)
                message = "the clock was ahead, and left event %d of hook %r due at %s: it goes on at %s"
                logger.warning(message, row.id, hook, to_datetime(row.due_at), to_datetime(due_at))

    def _ask_to_keep_runs(self, now: int) -> None:
        """Before the pass claims, since it locks the hooks' rows, and a claim that counts a rate skips a locked one."""
        if not 0 <= now - self._asked_at < _CHORES_EVERY:
            with self._never_failing():
                Pruning(self._store).ask_to_keep(self._hooks, self._settings.keep_runs, now)
                self._asked_at = now

    def mark_manual(self, now: int) -> None:
        self._ask_to_keep_runs(now)
        with self._never_failing():
            self._store.write(lambda session: self._store.shared_values.set(session, MANUAL_PASS, "last", now))

    def tidy(self, now: int, current_pass: Pass) -> None:
        with self._never_failing():
            self._take_turn(now, current_pass)

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        """What is left undone is done by a later pass."""
        try:
            yield
        except Exception as error:
            kind, unexpected = type(error).__name__, not isinstance(error, SchedulerError)
            self._quiet.log(kind, logging.WARNING, "housekeeping failed: %s", error, traceback=unexpected)

    def _take_turn(self, now: int, current_pass: Pass) -> None:
        if 0 <= now - self._surveyed_at < _CHORES_EVERY or current_pass.stopped:
            return
        self._surveyed_at = now
        store, pruning = self._store, Pruning(self._store)
        survey = store.read(pruning.survey)
        turn = survey.turn or 0
        if abs(now - turn) < _CHORES_EVERY or not self._is_untidy(survey, now):
            return
        if survey.turn is None or survey.watermark is None:
            store.write(pruning.create_shared_values)
        if not store.write(lambda session: pruning.move_turn(session, turn, now)):
            return
        deadline = time.monotonic() + (_AWAITED_SECONDS if current_pass.awaited else _BACKGROUND_SECONDS)
        for _ in self._chores(pruning, survey, now):
            if time.monotonic() > deadline or current_pass.stopped:
                # The next pass, on any host, goes on from here.
                self._surveyed_at = 0
                store.write(lambda session: pruning.move_turn(session, now, 0))
                return
            if not store.dialect.is_server:
                time.sleep(_PAUSE_SECONDS)

    def _has_aged_runs(self, survey: Survey, now: int) -> bool:
        """Runs that were made under a clock that was ahead may hide old ones."""
        keep = min(survey.shortest_keep or self._settings.keep_runs, self._settings.keep_runs)
        return isinstance(survey.oldest, int) and not now - keep <= survey.oldest <= now + _CHORES_EVERY

    def _is_untidy(self, survey: Survey, now: int) -> bool:
        undoable = survey.undoable is not None and survey.undoable < now - _KEEP_CANCELLATIONS
        return (
            survey.has_uncounted_runs
            or self._has_aged_runs(survey, now)
            or undoable
            or (survey.name_rate is not None and survey.name_rate <= now)
            or survey.lacks_backfill
            or survey.cancellation is not None
            or SuspectEvents.need_scanning(survey.event_span)
        )

    def _chores(self, pruning: Pruning, survey: Survey, now: int) -> Iterator[None]:
        """A transaction for each batch. It yields between them, where it may be broken off.

        A chore that the survey rules out is skipped, since a one-shot trigger would pay for compiling its statements.
        """
        write = self._store.write
        while survey.cancellation is not None and write(pruning.drop_cancelled_retries):
            yield
        while survey.has_uncounted_runs and write(partial(pruning.run_stats.roll_up, now=now)):
            yield
        while survey.name_rate is not None and write(partial(self._store.rate_limits.drop_expired_names, now=now)):
            yield
        yield from Backfill(self._store).batches()
        if survey.undoable is not None:  # First, since these keep checkpoints from being pruned.
            write(partial(pruning.drop_undoable, before=now - _KEEP_CANCELLATIONS))
        if self._has_aged_runs(survey, now) or survey.ended_group is not None:
            yield from self._prune(pruning, survey, now)
        if survey.checkpoint is not None:
            write(pruning.drop_unused_checkpoints)
        forget = partial(pruning.drop_cancellations, before=now - _KEEP_CANCELLATIONS)
        while survey.cancellation is not None and write(forget):
            yield
        # For health, which does without them. Nothing yields from here on, since the next turn would start over.
        if survey.has_uncounted_runs:
            Failures(self._store).review()
        if SuspectEvents.need_scanning(survey.event_span):
            SuspectEvents(self._store).scan()

    def _prune(self, pruning: Pruning, survey: Survey, now: int) -> Iterator[None]:
        write = self._store.write
        cutoffs = self._store.read(partial(pruning.cutoffs, own_keep=self._settings.keep_runs, now=now))
        for hook, before in cutoffs.items():
            after = 0
            while (last := write(partial(pruning.prune_runs, hook=hook, before=before, after_id=after))) is not None:
                after = last
                yield
        if survey.ended_group is not None:
            write(partial(pruning.drop_groups, before=cutoffs[None]))
