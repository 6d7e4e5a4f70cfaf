"""A Galera cluster of MariaDB nodes, with every address on loopback."""

import contextlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pymysql
import pytest
from sqlalchemy import make_url

from tests.support.processes import free_port
from tests.support.servers.mysql import MariaDB
from tests.support.waiting import wait_until

PROVIDER = Path("/usr/lib/galera/libgalera_smm.so")
# A joining node has a copy of the data already. This spares it rsync, and Galera itself sends what has happened since.
STATE_TRANSFER = """#!/bin/sh
case "$*" in
    *joiner*) echo "ready 127.0.0.1"; echo "{state} 0" ;;
    *) echo "continue"; echo "done {state}" ;;
esac
"""


class GaleraNode(MariaDB):
    """With a `seed`, it starts from a copy of that node's data and joins its cluster."""

    def __init__(self, seed=None):
        super().__init__()
        self.seed = seed
        self.group_address = f"{self.host}:{free_port()}"
        self._catch_up_address = f"{self.host}:{free_port()}"
        if seed:
            self.password = seed.password

    def url_for(self, url):
        """Return the URL of the same database on this node."""
        return make_url(url).set(port=self.port).render_as_string(hide_password=False)

    def status(self, name):
        return self.admin("SHOW STATUS LIKE %s", [f"wsrep_{name}"])[0][1]

    def copy_seed(self):
        """While the seed is stopped."""
        self._create_directory()
        shutil.copytree(self.seed.directory / "data", self.directory / "data")
        state = re.findall(r"(?:uuid|seqno): +(\S+)", (self.directory / "data/grastate.dat").read_text())
        for node in (self, self.seed):
            script = node.directory / "wsrep_sst_copied"
            script.write_text(STATE_TRANSFER.format(state=":".join(state)))
            script.chmod(0o755)

    @contextlib.contextmanager
    def lagging(self):
        """The node applies nothing meanwhile, and the others go on without it."""
        with contextlib.closing(self._connect(None)) as connection:
            connection.query("FLUSH TABLES WITH READ LOCK")
            yield
            connection.query("UNLOCK TABLES")

    def _find(self):
        if not PROVIDER.exists():
            pytest.skip("Galera is missing: install Debian's galera-4")
        return super()._find()

    def _ready(self):
        try:
            return super()._ready() and self.status("local_state_comment") == "Synced"
        except pymysql.MySQLError:
            return False

    def _command(self):
        provider = {
            "gmcast.listen_addr": f"tcp://{self.group_address}",
            "ist.recv_addr": self._catch_up_address,
            "ist.recv_bind": self.host,
            "gcache.size": "16M",
            "gcache.recover": "yes",
        }
        return [
            "env",
            f"PATH={self.directory}{os.pathsep}{os.environ['PATH']}",
            *super()._command(),
            "--binlog-format=ROW",
            "--innodb-autoinc-lock-mode=2",
            "--wsrep-on=ON",
            f"--wsrep-provider={PROVIDER}",
            f"--wsrep-provider-options={';'.join(f'{name}={value}' for name, value in provider.items())}",
            f"--wsrep-cluster-name=test-{self.password}",
            f"--wsrep-cluster-address=gcomm://{self.seed.group_address if self.seed else ''}",
            f"--wsrep-node-name=node-{self.port}",
            f"--wsrep-node-address={self.group_address}",
            f"--wsrep-node-incoming-address={self.host}:{self.port}",
            f"--wsrep-sst-receive-address={self.host}",
            "--wsrep-sst-method=copied",
        ]


class Galera(contextlib.ExitStack):
    """`with Galera() as cluster` starts three nodes. One that is killed cannot come back."""

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def create_database(self):
        """Return the URL of a new, empty database on each node."""
        url = self.nodes[0].create_database()
        known = "SELECT 1 FROM information_schema.schemata WHERE schema_name = %s"
        wait_until(lambda: all(node.admin(known, [make_url(url).database]) for node in self.nodes))
        return [node.url_for(url) for node in self.nodes]

    def _start(self):
        first = self.enter_context(GaleraNode())
        first.stop()
        self.nodes = [first, GaleraNode(first), GaleraNode(first)]
        for node in self.nodes[1:]:
            self.callback(node.close)
            node.copy_seed()
        first.start()
        with ThreadPoolExecutor() as threads:
            list(threads.map(GaleraNode.start, self.nodes[1:]))
