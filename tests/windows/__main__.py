"""Runs the race and pytest on the Windows Python in .venv-windows. Arguments go to pytest, and leave the race out."""

import os
import shutil
import subprocess
import sys

from tests.support.processes import ROOT
from tests.support.servers import MariaDB, PostgreSQL
from tests.support.servers.base import scratch_directory

HOME = ROOT / ".venv-windows"


def in_wine(path):
    return f"Z:{path}".replace("/", "\\")


def wine(*arguments):
    """Through pipes, since Python under Wine cannot start with every other kind of standard stream."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", HOME / "python/python.exe", *arguments], cwd=ROOT, **pipes) as process:
        process.stdin.close()
        while output := process.stdout.read1():
            os.write(1, output)
    return process.returncode


def main(arguments):
    if not shutil.which("wine"):
        return "wine is missing: install Debian's wine and wine64"
    os.environ.update(
        WINEPREFIX=str(HOME / "wine"),
        PYTEST_DEBUG_TEMPROOT=in_wine(scratch_directory(durable=False)),
        WINEPATH=in_wine(HOME / "python/Library/bin"),  # The DLLs of SQLite and OpenSSL
        WINEDEBUG="-all",
        WINEDLLOVERRIDES="mscoree,mshtml=",  # Or Wine offers to download .NET and a browser.
    )
    race = 0 if arguments else wine("-m", "examples.race")
    with MariaDB() as mariadb, PostgreSQL() as postgresql:
        os.environ.update(HOOKCRON_TEST_MARIADB_URL=mariadb.url, HOOKCRON_TEST_POSTGRESQL_URL=postgresql.url)
        return wine("-m", "pytest", *(arguments or ["-n", "3", "--dist", "worksteal"])) or race


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
