"""``current_run().each(queryset)``: its rows in order of primary key, after the last that was finished."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django.db.models import QuerySet

from scheduler.integrations.django.private_names import can_be_paged, in_order_of_primary_key

_PAGE = 500


def remaining_rows(items: object, key: Callable[[Any], Any] | None, after: Any) -> "Rows | None":
    """None leaves the items to the rules for any iterable, as for a queryset with its own order and a ``key``."""
    if not isinstance(items, QuerySet) or not can_be_paged(items) or (key is not None and items.ordered):
        return None
    return Rows(in_order_of_primary_key(items), tuple(after) if isinstance(after, list) else after)


class Rows:
    """Read a page at a time, so that memory stays flat and no cursor is open while the loop's body runs."""

    def __init__(self, queryset: "QuerySet[Any]", after: Any) -> None:
        self._queryset = queryset
        self._after = after
        self._last: Any = None
        self.count: int | None = None

    def key(self, row: Any) -> Any:
        return row.pk

    def __iter__(self) -> Iterator[Any]:
        while page := self._next_page():
            yield from page

    async def __aiter__(self) -> AsyncIterator[Any]:
        while page := await sync_to_async(self._next_page)():
            for row in page:
                yield row

    def _next_page(self) -> list[Any]:
        rest = self._queryset if self._after is None else self._queryset.filter(pk__gt=self._after)
        if self.count is None:
            # The end is fixed now, or a loop that adds rows would never reach it.
            self._last, self.count = rest.values_list("pk", flat=True).last(), rest.values("pk").distinct().count()
        if self._last is None:
            return []
        rows = {row.pk: row for row in rest.filter(pk__lte=self._last)[:_PAGE]}  # A join may repeat a row.
        self._after = next(reversed(rows), self._after)
        return list(rows.values())
