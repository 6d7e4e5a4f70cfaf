"""From what the user gave to a URL that we can serve."""

import os
import re
from typing import Any

import sqlalchemy as sa

from scheduler.errors import ConfigurationError
from scheduler.store.connection.url_options import translate_options
from scheduler.system.platforms import path_in_url

_SPELLINGS = {
    "mysql": "mysql+pymysql",
    "mysql2": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
}
_DRIVERS = {
    "sqlite": ("pysqlite",),
    "mysql": ("pymysql", "mysqldb"),
    "mariadb": ("pymysql", "mysqldb"),
    "postgresql": ("psycopg", "psycopg2"),
}
# libpq's way to name a primary and its replicas, which SQLAlchemy cannot read.
_SEVERAL_HOSTS = re.compile(r"(postgres[\w+]*://(?:[^@]*@)?)([^/?@]*,[^/?@]*)((?:/[^?@]*)?)(?:\?(.*))?", re.IGNORECASE)
_EXAMPLES = "sqlite:////srv/site/hookcron.db, mysql://user:password@host/db or postgresql://user:password@host/db"


def url_in_environment() -> str | None:
    return os.environ.get("HOOKCRON_URL", "").strip() or None


def parse_url(given: Any) -> sa.URL:
    if hasattr(given, "sync_engine"):
        raise ConfigurationError("the store needs a blocking driver: pass a URL, not an AsyncEngine")
    is_engine = isinstance(given, sa.Engine)
    if is_engine:
        given = _engine_url(given)
    try:
        url = sa.make_url(_hosts_as_options(given.strip()) if isinstance(given, str) else given)
    except (sa.exc.ArgumentError, ValueError):
        # The text may hold a password, so it is not repeated.
        raise ConfigurationError(f"the database URL cannot be read; write it like {_EXAMPLES}") from None
    scheme = url.drivername.lower()
    url = url.set(drivername=_SPELLINGS.get(scheme, scheme))
    backend, _, driver = url.drivername.partition("+")
    if backend not in _DRIVERS:
        raise ConfigurationError(f"{backend!r} is not a supported database; write a URL like {_EXAMPLES}")
    if driver and driver not in _DRIVERS[backend]:
        raise ConfigurationError(
            f"the store cannot use the driver {driver!r}: write {backend}+{_DRIVERS[backend][0]}:// instead"
        )
    if "@" in (url.host or ""):
        raise ConfigurationError("the database URL has an @ in its password: write it as %40")
    if backend == "sqlite":
        return _sqlite_file(url)
    if is_engine:
        return url  # It makes the connections, perhaps with a creator= that alone knows where they lead.
    url = translate_options(url)
    if backend == "postgresql" and "," in _hosts(url) and "target_session_attrs" not in url.query:
        url = url.update_query_dict({"target_session_attrs": "read-write"})  # Else libpq settles for a replica.
    if backend != "postgresql" and not url.database and not url.query:
        raise ConfigurationError(f"the URL {label(url)} names no database: end it with /NAME")
    return url


def _hosts_as_options(text: str) -> str:
    if (found := _SEVERAL_HOSTS.fullmatch(text)) is None:
        return text
    start, hosts, database, options = found.groups()
    each = [sa.make_url(f"postgresql://{host.strip()}") for host in hosts.split(",")]
    names, ports = ",".join(url.host or "" for url in each), ",".join(str(url.port or 5432) for url in each)
    return f"{start}{database or '/'}?host={names}&port={ports}&{options or ''}"


def _hosts(url: sa.URL) -> str:
    return ",".join(url.normalized_query.get("host", ()))


def _engine_url(engine: sa.Engine) -> sa.URL:
    url = engine.url.set(drivername=f"{engine.dialect.name}+{engine.dialect.driver}")
    if engine.dialect.name == "sqlite" and not url.database:  # In memory, unless a creator= opens a file.
        with engine.connect() as connection:
            return url.set(database=connection.exec_driver_sql("PRAGMA database_list").all()[0].file)
    return url


def _sqlite_file(url: sa.URL) -> sa.URL:
    path = url.database or ":memory:"
    if url.host:
        raise ConfigurationError("a SQLite URL has three slashes, or four before an absolute path")
    if ":memory:" in path or url.query.get("mode") == "memory" or url.query.get("vfs") == "memdb":
        raise ConfigurationError(
            "an in-memory SQLite database cannot be shared or survive a restart: "
            "name a file, as in sqlite:////srv/site/hookcron.db"
        )
    if "uri" in url.query:
        path = path.removeprefix("file:")
    # Fixed now, so that neither a later chdir nor a symlink gives one store two sets of lock files.
    return sa.URL.create("sqlite", database=os.path.realpath(os.path.expanduser(path_in_url(path))))


def label(url: sa.URL) -> str:
    """For messages: without the password, and without the query, which may hold one."""
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    if "," in (hosts := _hosts(url)) and not url.host:
        return url.set(query={}, host="HOSTS").render_as_string(hide_password=True).replace("HOSTS", hosts)
    return url.set(query={}).render_as_string(hide_password=True)
