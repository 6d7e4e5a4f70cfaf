"""``lock_names="plain"``: GET_LOCK under the bare name, which a program in any language can take too."""

from collections.abc import Callable
from functools import partial

from scheduler.domain.names import check_plain_lock_name
from scheduler.errors import InvalidInput
from scheduler.locks.server import ServerLock
from scheduler.store.connection.session import OwnSession


class PlainServerLock(ServerLock):
    _ignores_case: bool | None = None

    def is_needed_for(self, name: str, held: str) -> bool:
        """Whether a run that has the lock ``held`` must take this one for its event's lock name."""
        try:
            check_plain_lock_name(name)
        except InvalidInput:
            return False  # Stored by an import or under the other setting. Only the store keeps its runs apart.
        return self._folded(name) != self._folded(held)

    def _key(self, session: OwnSession, name: str) -> bytes:
        if self._ignores_case is None:
            self._ignores_case = self.database.dialect.ignores_lock_case(session)
        # Names that are one lock to the server must be one in this process's own list too.
        return self._folded(name).encode()

    def _try_lock(self, session: OwnSession, name: str, key: bytes) -> Callable[[], None] | None:
        dialect = self.database.dialect
        return partial(dialect.unlock_named, session, name) if dialect.try_named_lock(session, name) else None

    def _folded(self, name: str) -> str:
        return name.lower() if self._ignores_case else name
