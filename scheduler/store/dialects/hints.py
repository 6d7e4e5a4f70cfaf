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


class EqualByIndex(FunctionElement[Any]):
    """``column = value``, in a query that is ordered by that column and wants its first few rows.

    Where its statistics say that values repeat, PostgreSQL reads the table in the hope of early matches. Given a range,
    it must keep the order, and so takes the index.
    """

    inherit_cache = True


@compiles(EqualByIndex)
def _equal(element: EqualByIndex, compiler: SQLCompiler, **options: Any) -> str:
    column, value = element.clauses
    return compiler.process(column == value, **options)


@compiles(EqualByIndex, "postgresql")
def _between(element: EqualByIndex, compiler: SQLCompiler, **options: Any) -> str:
    column, value = element.clauses
    return compiler.process(column.between(value, value), **options)
