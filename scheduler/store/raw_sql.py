"""Statements that go straight to the driver. Every run pays for them, and SQLAlchemy would double their cost."""

from collections.abc import Callable, Sequence, Sized
from functools import cached_property, lru_cache
from typing import Any

import sqlalchemy as sa

from scheduler.store.base import StoreBase
from scheduler.store.conditions import startable, unpaused
from scheduler.store.connection.session import OwnSession
from scheduler.store.schema import Tables


class RawSQL:
    """A template has ``?`` for each value, and names tables and the dialect's phrases in braces."""

    def __init__(self, store: StoreBase) -> None:
        self._store = store
        self.text = lru_cache(maxsize=256)(self._text)

    def run(self, session: OwnSession, template: str, values: Sequence[Any]) -> Any:
        """Returns the cursor."""
        return session.run(self.text(template), values)

    def column(self, session: OwnSession, template: str, values: Sequence[Any]) -> list[Any]:
        return [row[0] for row in self.run(session, template, values).fetchall()]

    def delete(self, session: OwnSession, table: str, where: str, values: Sequence[Any]) -> int:
        """Returns how many rows it deleted."""
        return int(self.run(session, self.deletion(table, where), values).rowcount)

    def delete_ids(self, session: OwnSession, table: str, key: str, ids: Sequence[int]) -> None:
        """Deletes these rows without waiting for any other, which a caller's transaction may have locked."""
        self.run(session, self._store.dialect.delete_ids(f"{{{table}}}", key, len(ids)), ids)

    def deletion(self, table: str, where: str) -> str:
        """The template that deletes by primary key."""
        return f"{self._store.dialect.delete_by_key % {'table': f'{{{table}}}'}} WHERE {where}"

    def _text(self, template: str) -> str:
        for condition in (unpaused, startable):  # Each takes some milliseconds, which a short pass would notice.
            if f"{{{condition.__name__}}}" in template and condition.__name__ not in self._parts:
                self._parts[condition.__name__] = self._condition(condition)
        return template.replace("?", self._store.dialect.placeholder).format_map(self._parts).strip()

    @cached_property
    def _parts(self) -> dict[str, str]:
        store, dialect, tables = self._store, self._store.dialect, vars(self._store.tables)
        parts = {name: store.database.table_sql(table) for name, table in tables.items() if isinstance(table, sa.Table)}
        events, runs = store.tables.events.name, store.tables.runs.name
        indexes = {
            "by_line": f"{events}_by_lock_name",
            "by_event_key": f"{events}_by_key",
            "by_event": f"{runs}_by_event",
            "by_status": f"{runs}_by_status",
        }
        return (
            parts
            | {part: dialect.by_index.format(index) for part, index in indexes.items()}
            | {"now": dialect.now_sql, "skip_locked": dialect.skip_locked, "by_key": dialect.by_key}
        )

    def _condition(self, condition: Callable[[Tables, sa.FromClause], sa.ColumnElement[bool]]) -> str:
        """The text of a condition on the events ``e``, so that its rule is written once for both kinds of query."""
        database, events = self._store.database, self._store.tables.events.alias("e")
        query = sa.select(events.c.id).where(condition(self._store.tables, events))
        options: Any = {"schema_translate_map": {None: database.schema}, "render_schema_translate": True}
        text = query.compile(
            dialect=database.engine_dialect,
            compile_kwargs={"literal_binds": True},
            **options if database.schema else {},
        )
        return f"({str(text).partition('WHERE ')[2]})"


def placeholders(values: Sized, each: str = "?") -> str:
    return ", ".join([each] * len(values))


def as_text(name: str | bytes) -> str:
    """MySQL keeps names as bytes."""
    return name if isinstance(name, str) else name.decode(errors="replace")
