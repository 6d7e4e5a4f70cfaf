"""What a pass does now and then, after it has set the due hooks going."""

import logging
import time
from collections.abc import Collection, Iterator
from functools import partial

from scheduler.dispatch.passes import Pass
from scheduler.errors import SchedulerError
from scheduler.logs import QuietLog
from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.store.pruning import Pruning, Survey
from scheduler.times import HOUR, SECOND

_SEEN_EVERY = 20 * SECOND
# Under a minute, so that a system cron which comes a moment early does not miss its turn.
_CHORES_EVERY = 50 * SECOND
_KEEP_CANCELLATIONS = HOUR
# A one-shot trigger must clear a minute's worth. A background pass holds up the next, which can go on for it.
_AWAITED_SECONDS = 5.0
_BACKGROUND_SECONDS = 0.25
# SQLite's waiting writers poll, and would never get in between batches that follow at once.
_BREATH_SECONDS = 0.01


class Housekeeping:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._seen: tuple[int, int] = (0, 0)
        self._surveyed_at = 0
        self._quiet = QuietLog()

    def tend(self, known: Collection[str], now: int, during: Pass) -> None:
        """Never fails the pass: what is left undone is done by a later one."""
        try:
            self._mark_seen(known, now)
            self._take_turn(now, during)
        except Exception as error:
            kind, unexpected = type(error).__name__, not isinstance(error, SchedulerError)
            self._quiet.log(kind, logging.WARNING, "housekeeping failed: %s", error, traceback=unexpected)

    def _mark_seen(self, known: Collection[str], now: int) -> None:
        seen_at, hooks = self._seen
        if not 0 <= now - seen_at < _SEEN_EVERY or hooks != len(known):
            self._store.write(lambda session: self._store.hooks.mark_seen(session, known, now, _SEEN_EVERY))
            self._seen = (now, len(known))

    def _take_turn(self, now: int, during: Pass) -> None:
        if 0 <= now - self._surveyed_at < _CHORES_EVERY or during.stopped:
            return
        self._surveyed_at = now
        store, pruning = self._store, Pruning(self._store)
        survey = store.read(pruning.survey)
        turn = survey.turn or 0
        if abs(now - turn) < _CHORES_EVERY or not (self._is_untallied(survey) or self._is_untidy(survey, now)):
            return
        if survey.turn is None or survey.watermark is None:
            store.write(pruning.add_marks)
        if not store.write(lambda session: pruning.move_turn(session, turn, now)):
            return
        deadline = time.monotonic() + (_AWAITED_SECONDS if during.awaited else _BACKGROUND_SECONDS)
        for _ in self._chores(pruning, survey, now):
            if time.monotonic() > deadline or during.stopped:
                # The next pass, on any host, goes on from here.
                self._surveyed_at = 0
                store.write(lambda session: pruning.move_turn(session, now, 0))
                return
            if not store.dialect.is_server:
                time.sleep(_BREATH_SECONDS)

    def _is_untallied(self, survey: Survey) -> bool:
        return survey.straggler is not None or (survey.last_run or 0) > (survey.watermark or 0)

    def _is_untidy(self, survey: Survey, now: int) -> bool:
        aged = isinstance(survey.oldest, int) and survey.oldest < now - self._settings.keep_runs
        return aged or survey.cancellation is not None

    def _chores(self, pruning: Pruning, survey: Survey, now: int) -> Iterator[None]:
        """A transaction for each batch. It yields between them, where it may be broken off."""
        write = self._store.write
        while survey.cancellation is not None and write(pruning.drop_cancelled_retries):
            yield
        while self._is_untallied(survey) and write(partial(pruning.tallies.roll_up, now=now)):
            yield
        prune, after = partial(pruning.prune_runs, before=now - self._settings.keep_runs), 0
        while (last := write(partial(prune, after_id=after))) is not None:
            after = last
            yield
        forget = partial(pruning.drop_cancellations, before=now - _KEEP_CANCELLATIONS)
        while survey.cancellation is not None and write(forget):
            yield
