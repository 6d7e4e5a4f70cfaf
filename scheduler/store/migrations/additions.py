"""What a migration step may do: add a table, a column or an index. Names are given without the table prefix."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa


class Field(NamedTuple):
    name: str
    type: sa.types.TypeEngine[Any]
    nullable: bool
    default: int | None = None
    primary_key: bool = False
    autoincrement: bool = False

    def column(self) -> sa.Column[Any]:
        return sa.Column(
            self.name,
            self.type,
            nullable=self.nullable,
            server_default=None if self.default is None else str(self.default),
            primary_key=self.primary_key,
            autoincrement=self.autoincrement,
        )


def optional(name: str, kind: sa.types.TypeEngine[Any]) -> Field:
    return Field(name, kind, nullable=True)


def required(name: str, kind: sa.types.TypeEngine[Any], default: int | None = None) -> Field:
    return Field(name, kind, nullable=False, default=default)


def key(name: str, kind: sa.types.TypeEngine[Any], *, autoincrement: bool = False) -> Field:
    return Field(name, kind, nullable=False, primary_key=True, autoincrement=autoincrement)


@dataclass(frozen=True)
class AddTable:
    table: str
    fields: list[Field]
    _: KW_ONLY
    sqlite_autoincrement: bool = False


@dataclass(frozen=True)
class AddColumn:
    """The column must be optional or have a default, since older releases insert rows without it."""

    table: str
    field: Field


@dataclass(frozen=True)
class AddIndex:
    table: str
    name: str
    columns: list[str]
    _: KW_ONLY
    unique: bool = False
    where: str | None = None  # MySQL and MariaDB have no partial indexes, and index every row.
    sqlite_where: str | None = None  # For SQLite alone.


Addition = AddTable | AddColumn | AddIndex
