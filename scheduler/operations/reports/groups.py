"""How far the newest groups are. Counting one reads all of its members, so a large one is only sampled."""

import json
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.domain.model import Group
from scheduler.store import Store
from scheduler.store.connection.session import Session

_SHOWN = 5
_MEMBERS_READ = 10_000  # for all that are shown


class GroupProgress(NamedTuple):
    id: int
    hook: str
    then: str
    created_at: int
    total: int
    ended: int
    counts: Group | None  # None if ``ended`` is an estimate


def newest_groups(store: Store, session: Session, hook: str | None = None) -> tuple[list[GroupProgress], bool]:
    """Those that have not ended, or all of one hook's. Also returns whether there are more."""
    table = store.tables.groups
    wanted = table.c.summary_id.is_(None) if hook is None else table.c.hook == hook
    query = sa.select(table).where(wanted, table.c.waits_for.is_not(None)).order_by(table.c.id.desc())
    rows, found = session.execute(query.limit(_SHOWN + 1)).all(), []
    most = _MEMBERS_READ // max(sum(row.summary_id is None for row in rows[:_SHOWN]), 1)
    for row in rows[:_SHOWN]:
        if row.summary_id is None and row.total > most:
            counts, pending = None, store.groups.estimate_pending(session, row.id, one_in=row.total // most + 1)
        elif (counts := next(store.groups.find(session, table.c.id == row.id), None)) is not None:
            pending = counts.pending
        else:
            continue  # It has been pruned meanwhile.
        then, ended = json.loads(row.summary)["hook"], max(row.total - pending, 0)
        found.append(GroupProgress(row.id, row.hook, then, row.created_at, row.total, ended, counts))
    return found, len(rows) > _SHOWN
