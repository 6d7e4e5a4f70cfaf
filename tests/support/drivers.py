"""Database drivers that `make test` does not install, as they have to be compiled."""

import pytest


def require_mysqlclient():
    pytest.importorskip("MySQLdb", reason="mysqlclient is missing: run .venv/bin/pip install --group compiled")
