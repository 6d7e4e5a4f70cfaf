"""Keeps apart the lines that two accounts have word for word, and so would give one name.

The store notes who first claimed each derived name. Another account adds a tag of its own to that name.
"""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass

from scheduler.store import Store
from scheduler.store.connection.session import Session

_KIND = "cron_owner"
_BITS = 28  # A shared value is one number, which holds the digests of an account and a path.


@dataclass(frozen=True)
class Ownership:
    account: int
    path: int
    claimed: frozenset[str] = frozenset()
    theirs: frozenset[str] = frozenset()

    @classmethod
    def of(cls, account: str, path: str | None) -> "Ownership":
        """``path`` is None for a pipe, whose path says nothing of whose it is."""
        return cls(_digest(account), _digest(path or account))

    def name_for(self, derived: str) -> str:
        return f"{derived}-{self.account:07x}" if derived in self.theirs else derived

    def read(self, store: Store) -> "Ownership":
        """A path is one crontab whoever reads it, as when hosts name the account differently, or root ticks by hand."""
        values = store.read(lambda session: store.shared_values.read(session, _KIND))
        owners = {name: divmod(value, 1 << _BITS) for name, value in values.items()}
        at_path = {account for account, path in owners.values() if path == self.path}
        account = self.account if self.account in at_path else min(at_path, default=self.account)
        theirs = frozenset(name for name, (owner, _) in owners.items() if owner not in (account, *at_path))
        return Ownership(account, self.path, frozenset(owners), theirs)

    def claim(self, store: Store, names: Collection[str]) -> None:
        """Those that nobody has. ``read`` then tells who came first."""

        def write(session: Session) -> None:
            for name in sorted(names):
                if not store.shared_values.lock(session, _KIND, name):
                    store.shared_values.set(session, _KIND, name, self.account << _BITS | self.path)

        store.write(write)


def _digest(text: str) -> int:
    return int(hashlib.sha256(os.fsencode(text)).hexdigest()[: _BITS // 4], 16)
