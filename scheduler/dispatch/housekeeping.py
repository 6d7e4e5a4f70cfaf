"""What a pass does now and then, after it has set the due hooks going."""

from collections.abc import Collection

from scheduler.settings import Settings
from scheduler.store import Store
from scheduler.times import SECOND

_SEEN_EVERY = 20 * SECOND


class Housekeeping:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._seen: tuple[int, int] = (0, 0)

    def tend(self, known: Collection[str], now: int) -> None:
        seen_at, hooks = self._seen
        if not 0 <= now - seen_at < _SEEN_EVERY or hooks != len(known):
            self._store.write(lambda session: self._store.hooks.mark_seen(session, known, now, _SEEN_EVERY))
            self._seen = (now, len(known))
