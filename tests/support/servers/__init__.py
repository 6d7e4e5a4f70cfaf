"""Throwaway servers on loopback ports: `with PostgreSQL() as server: server.create_database()`."""

from tests.support.servers.caches import Memcached, Redis
from tests.support.servers.mysql import MariaDB, MySQL
from tests.support.servers.postgresql import PgBouncer, PostgreSQL

__all__ = ["MariaDB", "Memcached", "MySQL", "PgBouncer", "PostgreSQL", "Redis"]
