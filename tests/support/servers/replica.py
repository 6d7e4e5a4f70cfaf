"""A streaming replica of a PostgreSQL server."""

from pathlib import Path

from sqlalchemy import make_url

from tests.support.servers.postgresql import PostgreSQL
from tests.support.waiting import wait_until


class Replica(PostgreSQL):
    """If `synchronous`, the primary answers a commit only once the replica has it."""

    def __init__(self, primary, *, synchronous=False):
        super().__init__()
        self.primary, self.password, self._synchronous = primary, primary.password, synchronous

    def url_of_both(self, url):
        """Return the URL of the same database on whichever of the two takes writes, as an Engine reads it too."""
        hosts = "&".join(f"host={server.host}:{server.port}" for server in (self.primary, self))
        return f"{self.scheme}://{self.user}:{self.password}@/{make_url(url).database}?{hosts}"

    def fall_behind(self):
        """It catches up, and from then on gets nothing more."""
        [(position,)] = self.primary.admin("SELECT pg_current_wal_lsn()")
        wait_until(lambda: self.admin("SELECT pg_last_wal_replay_lsn() >= %s", [position])[0][0])
        _configure(self, "primary_conninfo", "")
        wait_until(lambda: not self.admin("SELECT 1 FROM pg_stat_wal_receiver"))

    def promote(self):
        assert self.admin("SELECT pg_promote()") == [(True,)]

    def _prepare(self):
        self._hand_over(self.directory)
        backup = [
            Path(self.program).resolve().with_name("pg_basebackup"),
            f"--host={self.primary.directory}",
            f"--port={self.primary.port}",
            "--username=postgres",
            f"--pgdata={self.directory / 'data'}",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]
        process = self._launch(backup, "backup")
        assert process.wait() == 0, process.output()

    def _provision(self):
        if self._synchronous:
            _configure(self.primary, "synchronous_standby_names", "*")
        state = "sync" if self._synchronous else "async"
        wait_until(lambda: self.primary.admin("SELECT sync_state FROM pg_stat_replication") == [(state,)])


def _configure(server, setting, value):
    server.admin(f"ALTER SYSTEM SET {setting} = '{value}'")
    server.admin("SELECT pg_reload_conf()")
