"""Names that runs hold: an event's lock name, and its hook and key. The primary key admits one holder.

A name is held under the token of its holder's lease, and so for exactly as long as that lease. It needs no lock or
heartbeat of its own, and leaves nothing behind.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from scheduler.store.connection.session import OwnSession
from scheduler.store.raw_sql import RawSQL, as_text, placeholders

_HAS_LEASE = "EXISTS (SELECT 1 FROM {leases} l WHERE l.token = n.token)"


def name_of_key(hook: str, key: str) -> str:
    """A hash, since the two together may be longer than a name can be."""
    return "\x1f" + hashlib.blake2b(f"{hook}\0{key}".encode(), digest_size=16).hexdigest()


class HeldNames:
    def __init__(self, sql: RawSQL) -> None:
        self._sql = sql

    def holders(self, session: OwnSession, names: Sequence[str]) -> dict[str, str]:
        """The token for each of these names that is held. It frees those whose lease is gone."""
        return self.holders_and(session, names, None)[0]

    def holders_and(
        self, session: OwnSession, names: Sequence[str], other: tuple[str, Sequence[Any]] | None
    ) -> tuple[dict[str, str], bool]:
        """``holders``, and in the same request whether an ``other`` query, with its values, finds a row."""
        query = f"SELECT name, token, {_HAS_LEASE} FROM {{held_names}} n WHERE name IN ({placeholders(names)})"
        if other is not None:
            query += f" UNION ALL SELECT NULL, NULL, TRUE FROM ({other[0]}) other"
        holders, found = {}, False
        for name, token, has_lease in self._sql.run(session, query, [*names, *(other[1] if other else ())]).fetchall():
            if name is None:
                found = True
            elif has_lease:
                holders[as_text(name)] = token
            else:
                self.remove(session, [(as_text(name), token)])
        return holders, found

    def add(self, session: OwnSession, held: Sequence[tuple[str, str]]) -> None:
        """Each is a name and a token. The statement fails if another holder has just taken one."""
        rows, values = session.database.dialect.pairs(held)
        self._sql.run(session, f"INSERT INTO {{held_names}} (name, token) {rows}", values)

    def remove(self, session: OwnSession, held: Sequence[tuple[str, str]]) -> None:
        """Each is a name and a token."""
        names, tokens = [name for name, _ in held], list({token for _, token in held})
        where = f"name IN ({placeholders(names)}) AND token IN ({placeholders(tokens)})"
        self._sql.delete(session, "held_names", where, names + tokens)

    def remove_all_of(self, session: OwnSession, tokens: Collection[str]) -> None:
        # Read first, since a DELETE that scans would wait for other holders' rows on MySQL.
        query = f"SELECT name, token FROM {{held_names}} WHERE token IN ({placeholders(tokens)})"
        for name, token in self._sql.run(session, query, list(tokens)).fetchall():
            self.remove(session, [(as_text(name), token)])
