"""Advice for a query planner that cannot know better."""

from typing import Any

from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class Rarely(FunctionElement[Any]):
    """A condition that few rows meet.

    After ANALYZE, SQLite takes each of a column's few values to be common, and reads the whole table for it.
    """

    inherit_cache = True


@compiles(Rarely)
def _as_it_is(element: Rarely, compiler: SQLCompiler, **options: Any) -> str:
    return f"({compiler.process(element.clauses, **options)})"


@compiles(Rarely, "sqlite")
def _unlikely(element: Rarely, compiler: SQLCompiler, **options: Any) -> str:
    return f"unlikely({compiler.process(element.clauses, **options)})"
