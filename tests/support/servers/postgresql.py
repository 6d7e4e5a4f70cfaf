"""PostgreSQL, and PgBouncer in front of it."""

import signal
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.support.processes import SIGQUIT
from tests.support.servers.base import DatabaseServer, Server, find_program


class PostgreSQL(DatabaseServer):
    name = "postgresql"
    scheme = "postgresql+psycopg"
    refuses_root = True
    stop_signal = signal.SIGINT
    # Ends every backend at once and leaves crash recovery to the next start. SIGKILL would orphan them.
    kill_signal = SIGQUIT

    def disconnect(self, url):
        """End every connection to the URL's database and return how many there were."""
        return len(
            self.admin(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE datname = %s AND backend_type = 'client backend'",
                [make_url(url).database],
            )
        )

    def drop_database(self, url):
        self.admin(f"DROP DATABASE IF EXISTS {make_url(url).database} WITH (FORCE)")

    def _find(self):
        newest_first = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
        return find_program("postgres", "Debian's postgresql", *newest_first)

    def _connect(self, database):
        return psycopg.connect(
            host=str(self.directory), port=self.port, user="postgres", dbname=database or "postgres", autocommit=True
        )

    def _create(self, name):
        self.admin(f"CREATE DATABASE {name} OWNER {self.user}")

    def _ready(self):
        try:
            return self.admin("SELECT 1")
        except psycopg.OperationalError:
            return False

    def _provision(self):
        self.admin(f"CREATE USER {self.user} PASSWORD '{self.password}'")
        self._create("test_main")

    def _initialisation(self, data):
        return [
            Path(self.program).resolve().with_name("initdb"),
            f"--pgdata={data}",
            "--username=postgres",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C.UTF-8",
            "--no-sync",
        ]

    def _command(self):
        light = ["--fsync=off", "--full-page-writes=off", "--shared-buffers=32MB", "--max-wal-size=128MB"]
        return [
            self.program,
            "-D",
            self.directory / "data",
            f"--listen-addresses={self.host}",
            f"--port={self.port}",
            f"--unix-socket-directories={self.directory}",
            "--max-connections=300",
            "--dynamic-shared-memory-type=mmap",
            *([] if self.durable else light),
        ]


class PgBouncer(Server):
    """Pools every database of a `PostgreSQL` in transaction mode."""

    name = "pgbouncer"
    refuses_root = True
    stop_signal = SIGQUIT  # from version 1.23, SIGTERM waits for clients

    def __init__(self, postgresql, *, pool_size=20, **settings):
        super().__init__(**settings)
        self.postgresql = postgresql
        self.pool_size = pool_size

    @property
    def url(self):
        return self.url_for(self.postgresql.url)

    def url_for(self, url):
        """Return the URL of the same database through the pooler."""
        return make_url(url).set(port=self.port).render_as_string(hide_password=False)

    def create_database(self):
        return self.url_for(self.postgresql.create_database())

    def _find(self):
        return find_program("pgbouncer", "Debian's pgbouncer")

    def _prepare(self):
        (self.directory / "users").write_text(f'"{self.postgresql.user}" "{self.postgresql.password}"\n')
        lines = [
            "[databases]",
            f"* = host={self.postgresql.host} port={self.postgresql.port}",
            "[pgbouncer]",
            f"listen_addr = {self.host}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            "auth_file = users",
            "pool_mode = transaction",
            f"default_pool_size = {self.pool_size}",
            "max_client_conn = 300",
            "server_login_retry = 1",
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def _command(self):
        return [self.program, "pgbouncer.ini"]
