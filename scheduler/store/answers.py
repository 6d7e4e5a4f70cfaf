"""What the dashboard answered to each press of the last day, for whichever process gets that request again."""

from typing import NamedTuple

import sqlalchemy as sa

from scheduler.domain.times import DAY
from scheduler.store.base import StoreBase
from scheduler.store.connection.session import Session

_KEPT = DAY
_PRUNED_AT_ONCE = 100


class Turn(NamedTuple):
    is_first: bool
    answer: str | None  # None while the first is being carried out


class Answers:
    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self._table = store.tables.answers

    def ask(self, request: str) -> Turn:
        """Whoever is first must ``keep`` an answer, or ``forget`` the request."""
        table, dialect, this = self._table, self._store.dialect, self._table.c.request == request

        def take_turn(session: Session) -> Turn:
            session.execute(dialect.upsert(table, ("request",)), {"request": request, "asked_at": 0})
            row = session.execute(sa.select(table).where(this).with_for_update()).one()
            if row.asked_at:
                return Turn(False, row.answer)
            session.execute(table.update().where(this).values(asked_at=(now := dialect.now(session))))
            old = sa.select(table.c.request).where(table.c.asked_at < now - _KEPT).limit(_PRUNED_AT_ONCE)
            if spent := session.execute(old.with_for_update(skip_locked=True)).scalars().all():
                session.execute(table.delete().where(table.c.request.in_(spent)))
            return Turn(True, None)

        return self._store.write(take_turn)

    def keep(self, request: str, answer: str) -> None:
        update = self._table.update().where(self._table.c.request == request).values(answer=answer)
        self._store.write(lambda session: session.execute(update))

    def forget(self, request: str) -> None:
        self._store.write(lambda session: session.execute(self._table.delete().where(self._table.c.request == request)))
