"""The site's own tables, and transactions on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from jobs import settings
from jobs.app import cron
from scheduler import current_run

DEFAULT_LOCALE = "en"

metadata = sa.MetaData()

# What translators edit. Each edit raises the revision.
translations = sa.Table(
    "site_translations",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("locale", sa.String(8), nullable=False),
    sa.Column("name", sa.String(100), nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("revision", sa.Integer, nullable=False),
    sa.UniqueConstraint("locale", "name"),
    mysql_charset="utf8mb4",
)
# The copy that readers see.
published = sa.Table(
    "site_published",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("locale", sa.String(8), nullable=False),
    sa.Column("name", sa.String(100), nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("revision", sa.Integer, nullable=False),
    mysql_charset="utf8mb4",
)
subscribers = sa.Table(
    "site_subscribers",
    metadata,
    sa.Column("email", sa.String(254), primary_key=True),
    sa.Column("locale", sa.String(8), nullable=False),
    sa.Column("unsubscribed", sa.Boolean, nullable=False, default=False),
)
deliveries = sa.Table(
    "site_deliveries",
    metadata,
    sa.Column("edition", sa.Date, primary_key=True),
    sa.Column("email", sa.String(254), primary_key=True),
)
customers = sa.Table(
    "site_customers",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("plan", sa.Text, nullable=False),
    mysql_charset="utf8mb4",
)


@contextmanager
def open_site() -> Iterator[sa.Engine]:
    """The site's database, with its tables made if need be."""
    url = settings.site_url()
    engine = sa.create_engine(url, connect_args={"timeout": 30} if url.get_backend_name() == "sqlite" else {})
    try:
        if not metadata.tables.keys() <= set(sa.inspect(engine).get_table_names()):
            # Several hooks start together in a first pass, and create_all checks before it creates.
            with cron.lock("site_tables", wait="1m"):
                metadata.create_all(engine)
        yield engine
    finally:
        engine.dispose()


@contextmanager
def fenced(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction that a run which has lost its hook cannot begin."""
    with engine.begin() as connection:
        current_run().fence(connection if engine.url == settings.store_url() else None)
        yield connection
