"""Ends the schedule of a line that has left its crontab, and starts that of a line that has come.

The store notes which hooks came from a file of this name, and who brought each. Files of one name may differ, during
a deploy or for good. So only the copy that brought a line removes it at once; others wait until no trigger has it.
"""

import hashlib
import os
import socket
from collections.abc import Collection, Mapping
from functools import partial

from scheduler.domain.commands import split_host
from scheduler.domain.registry import Hook
from scheduler.domain.settings import Settings
from scheduler.domain.times import MINUTE
from scheduler.scheduling.declarations import Declarations
from scheduler.store import Store
from scheduler.store.connection.session import Session
from scheduler.store.shared_values import REMOVED_HOOKS

# Longer than two turns of a system cron, and shorter than health's default patience with an unknown hook.
_UNSEEN = 3 * MINUTE
# A line that is back sooner than this makes up for an occurrence that it missed.
_BRIEFLY = 10 * MINUTE


class RemovedLines:
    def __init__(self, store: Store, settings: Settings, path: str, user: str) -> None:
        self._store = store
        self._declarations = Declarations(store, settings)
        self._kind = f"cron:{_digest(os.path.basename(path)).hex()[:11]}"
        self._copy = int.from_bytes(_digest(f"{socket.gethostname()}\0{user}\0{path}")[:7])

    def settle(self, hooks: Mapping[str, Hook], in_file: Collection[str], *, age: int, has_mistakes: bool) -> None:
        """``in_file`` also has the lines that other users run, and per_host lines without their hosts.

        ``age`` is the time since the file was modified. A mistake can hide any line's name, so it delays all removals.
        """
        store = self._store
        with store.session() as session:
            noted, now = store.shared_values.read(session, self._kind), store.now(session)
            removed, rows = store.shared_values.read(session, REMOVED_HOOKS), store.hooks.read(session)
            gone = [rows[name] for name in noted.keys() & rows.keys() if not _is_in(name, in_file)]
            # A new line may be an edit of one that is gone, and must not repeat an occurrence which that one has run.
            gone_ran_at = max((store.hooks.last_start(session, row) or 0 for row in gone), default=0)
        for name in hooks:
            if name not in noted or name in removed:
                # If it is still noted as ours, it never left this file: its trigger was only away.
                left_at = removed.get(name, now)
                afresh = noted.get(name) != self._copy and (now - left_at > _BRIEFLY or gone_ran_at > left_at)
                store.write(partial(self._note, name, afresh))
        for name, copy in noted.items():
            ours = copy == self._copy
            if has_mistakes or name in hooks or (not ours and (name in removed or _is_in(name, in_file))):
                continue
            row = rows.get(name)
            if row is None or ours or now - (row.seen_at or now) > _UNSEEN:
                self._declarations.reconcile({name: Hook(name, lock_name=name if row is None else row.lock_name)})
                store.write(partial(self._remove, name, ours))
        # Again and again, since a host with another file may have removed what this one has.
        self._declarations.reconcile(hooks, new_since=max(now - min(max(age, 0), MINUTE), gone_ran_at))

    def _note(self, name: str, start_afresh: bool, session: Session) -> None:
        store = self._store
        if start_afresh:
            store.hooks.change(session, name, declared_since=None)
        store.shared_values.remove(session, REMOVED_HOOKS, name)
        store.shared_values.set(session, self._kind, name, self._copy)

    def _remove(self, name: str, ours: bool, session: Session) -> None:
        """Retries go too, and events that were scheduled by hand."""
        store = self._store
        store.cancellations.cancel(session, name)
        store.shared_values.set(session, REMOVED_HOOKS, name, store.now(session))
        if ours:
            store.shared_values.remove(session, self._kind, name)


def _is_in(name: str, in_file: Collection[str]) -> bool:
    return name in in_file or split_host(name)[0] in in_file


def _digest(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()
