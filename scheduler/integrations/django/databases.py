"""The store that one of Django's databases implies."""

from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from django.conf import settings
from django.db import connections

from scheduler.errors import ConfigurationError
from scheduler.store.dialects import dialect_for

_DRIVERS = {
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",  # Also when it was installed as MySQLdb.
}
# These shape the ORM's cursors and values. The rest say how to reach the server.
_FOR_THE_ORM = ("conv", "context", "cursor_factory", "cursorclass", "prepare_threshold", "charset", "collation")


def drivername(database: Any) -> str | None:
    """SQLAlchemy's name for a connection's driver, if it is for a server that can hold the store."""
    return _DRIVERS.get(getattr(getattr(database, "Database", None), "__name__", ""))


def store_for(alias: str) -> sa.URL | sa.Engine:
    database: Any = connections[alias]
    if database.vendor == "sqlite":
        # A file of its own: SQLite has one writer, and the site must not wait for the heartbeat.
        if database.is_in_memory_db() or not database.settings_dict["NAME"]:
            raise ConfigurationError(f'DATABASES["{alias}"] names no file to put the store beside: set HOOKCRON["URL"]')
        path = Path(str(database.settings_dict["NAME"]).removeprefix("file:").partition("?")[0])
        return sa.URL.create("sqlite", database=str(path.with_name(f"{path.stem}.hookcron{path.suffix}")))
    if (name := drivername(database)) is None:
        raise ConfigurationError(
            f'DATABASES["{alias}"] is not SQLite, MySQL, MariaDB or PostgreSQL, so it cannot hold the store: '
            'set HOOKCRON["URL"], or name another alias in HOOKCRON["DATABASE"]'
        )
    url = _url(name, database.get_connection_params())
    timeouts = dialect_for(url, 1).engine_options(url)["connect_args"]

    def connect() -> Any:
        # Asked for each time, since a backend may put a short-lived token in them.
        given = connections[alias].get_connection_params()
        raw = database.Database.connect(**timeouts | {k: v for k, v in given.items() if k not in _FOR_THE_ORM})
        if role := settings.DATABASES[alias].get("OPTIONS", {}).get("assume_role"):
            with closing(raw.cursor()) as cursor:
                cursor.execute("SELECT set_config('role', %s, false)", [role])
            raw.commit()
        return raw

    return sa.create_engine(url, creator=connect, poolclass=sa.NullPool)


def _url(name: str, given: dict[str, Any]) -> sa.URL:
    """It only names the store in messages; the connections are made from Django's own parameters."""
    host = str(given.get("host", ""))
    database = given.get("database") or given.get("dbname") or given.get("db")
    return sa.URL.create(
        name,
        username=given.get("user"),
        host=host if host and not set(host) & set("/@,") else None,
        port=int(port) if (port := str(given.get("port"))).isdigit() else None,
        database=database,
        query={key: str(given[key]) for key in ("read_default_file", "service") if key in given},
    )
