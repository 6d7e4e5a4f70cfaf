import os
import secrets
import sys
import textwrap

import pytest

# A console's Ctrl-C can be sent only from a process that is attached to it.
_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture
def press_ctrl_c(spawn):
    def press(process):
        sender = spawn([sys.executable, "-S", "-c", _PRESS, process.pid])
        assert sender.wait(60) == 0, sender.output()

    return press


@pytest.fixture
def store(request, sqlite_url):
    """The URL and table prefix of an empty store. `make windows` starts the servers, outside Wine."""
    kind = getattr(request, "param", "sqlite")
    url = sqlite_url if kind == "sqlite" else os.environ.get(variable := f"HOOKCRON_TEST_{kind.upper()}_URL")
    return {
        "url": url or pytest.skip(f"set {variable} to a database's URL"),
        "table_prefix": f"t{secrets.token_hex(4)}_",
    }


@pytest.fixture
def cron(make_cron, store):
    return make_cron(**store)


@pytest.fixture
def write_app(tmp_path, store):
    def write(source, **settings):
        head = "import os, pathlib, subprocess, sys, time, scheduler\n"
        head += f"cron = scheduler.Scheduler(**{store | settings!r})\n"
        (tmp_path / "site_app.py").write_text(head + textwrap.dedent(source), encoding="utf-8")

    return write


@pytest.fixture
def command(spawn):
    return lambda *arguments, **options: spawn(
        [sys.executable, "-m", "scheduler", "--app", "site_app:cron", *arguments], **options
    )
