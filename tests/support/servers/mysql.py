"""MariaDB and MySQL."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pymysql
import pytest
from sqlalchemy import make_url

from tests.support.servers.base import LOGIN, DatabaseServer, find_program
from tests.support.waiting import wait_until

# Where .ci/run installs it, as root and as anyone else.
MYSQL_PREFIXES = [Path("/opt/hookcron-mysql"), Path.home() / ".cache/hookcron-mysql"]
LOCK_WAIT_TIMEOUT = 1205


class _MySQLFamily(DatabaseServer):
    scheme = "mysql+pymysql"
    _login = LOGIN

    def disconnect(self, url):
        """End every connection to the URL's database and return how many there were."""
        connections = self.admin(
            "SELECT id FROM information_schema.processlist WHERE db = %s", [make_url(url).database]
        )
        for (connection,) in connections:
            with contextlib.suppress(pymysql.MySQLError):  # it left meanwhile
                self.admin(f"KILL {connection}")
        return len(connections)

    def drop_database(self, url):
        def dropped():
            self.disconnect(url)
            try:
                with self._connect(None) as connection:
                    connection.query("SET lock_wait_timeout = 1")
                    connection.query(f"DROP DATABASE IF EXISTS {make_url(url).database}")
            except pymysql.OperationalError as error:
                if error.args[0] != LOCK_WAIT_TIMEOUT:
                    raise
                return False
            return True

        wait_until(dropped, message="a client keeps reconnecting to the database")

    def _connect(self, database):
        return pymysql.connect(
            unix_socket=str(self.directory / "socket"),
            user=self._superuser,
            database=database,
            autocommit=True,
            ssl_disabled=True,
        )

    def _create(self, name):
        self.admin(f"CREATE DATABASE {name}")

    def _ready(self):
        if not super()._ready():
            return False
        try:
            return self.admin("SELECT 1")
        except pymysql.OperationalError:
            return False

    def _provision(self):
        self.admin("CREATE USER %s IDENTIFIED BY %s", [self.user, self.password])
        self.admin(rf"GRANT ALL ON `test\_%`.* TO {self.user}")
        self._create("test_main")

    def _command(self):
        light = ["--innodb-buffer-pool-size=64M", "--innodb-flush-log-at-trx-commit=2", *self._light]
        return [
            self.program,
            "--no-defaults",
            f"--user={self._login}",
            f"--datadir={self.directory / 'data'}",
            f"--tmpdir={self.directory}",
            f"--socket={self.directory / 'socket'}",
            f"--pid-file={self.directory / 'pid'}",
            f"--bind-address={self.host}",
            f"--port={self.port}",
            "--skip-name-resolve",  # also keeps the passwordless superuser off the port
            "--performance-schema=OFF",
            "--max-connections=300",
            "--max-connect-errors=1000000",
            "--innodb-use-native-aio=OFF",
            *self._own_options,
            *([] if self.durable else light),
        ]


class MariaDB(_MySQLFamily):
    name = "mariadb"
    _superuser = _MySQLFamily._login
    _own_options = ("--character-set-server=utf8mb4",)  # as Debian configures it
    _light = (
        "--innodb-log-file-size=16M",
        "--innodb-doublewrite=OFF",
        "--key-buffer-size=1M",
        "--aria-pagecache-buffer-size=8M",
    )

    def _find(self):
        return find_program("mariadbd", "Debian's mariadb-server")

    def _initialisation(self, data):
        return [
            find_program("mariadb-install-db", "Debian's mariadb-server"),
            "--no-defaults",
            f"--datadir={data}",
            f"--auth-root-socket-user={self._login}",
            "--skip-test-db",
            "--skip-name-resolve",
            "--innodb-log-file-size=16M",
        ]


class MySQL(_MySQLFamily):
    """Offers TLS, as an installed MySQL does; `Proxy.url_for` declines it."""

    name = "mysql"
    _superuser = "root"
    _own_options = ("--mysqlx=OFF",)
    _light = (
        "--innodb-redo-log-capacity=16M",
        "--innodb-log-buffer-size=4M",
        "--innodb-doublewrite=OFF",
        "--innodb-log-writer-threads=OFF",
        "--skip-log-bin",
    )

    def _find(self):
        if chosen := os.environ.get("HOOKCRON_TEST_MYSQLD"):
            return shutil.which(chosen) or pytest.fail(f"HOOKCRON_TEST_MYSQLD names no program: {chosen}")
        for candidate in ["mysqld", *(prefix / "bin/mysqld" for prefix in MYSQL_PREFIXES)]:
            program = shutil.which(candidate)
            # MariaDB installs a mysqld too.
            if program and b"MariaDB" not in subprocess.check_output([program, "--version"]):
                return program
        return pytest.skip("MySQL is missing: install conda-forge's mysql-server, set HOOKCRON_TEST_MYSQLD")

    def _initialisation(self, data):
        return [
            self.program,
            "--no-defaults",
            "--initialize-insecure",
            f"--user={self._login}",
            f"--datadir={data}",
            "--innodb-redo-log-capacity=16M",
            "--innodb-doublewrite=OFF",
            "--innodb-use-native-aio=OFF",
        ]
