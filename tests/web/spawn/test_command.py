"""Which command process mode runs, and what it refuses when the middleware is made."""

import importlib
import sys

import pytest

from scheduler import ConfigurationError, InvalidInput, Scheduler
from scheduler.web import WSGIMiddleware
from scheduler.web.spawn.command import tick_command

pytestmark = pytest.mark.posix

HOME = "from scheduler import Scheduler\nplanner = Scheduler()\n"
ASK = "from scheduler.web.spawn.command import tick_command\nargv = tick_command({}, None).argv\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes modules and imports the last."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def load(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_the_child_imports_the_module_that_holds_the_scheduler(load):
    front = load(shop_home=HOME, shop_front="import shop_home\n" + ASK.format("shop_home.planner"))
    assert front.argv[2:] == [sys.executable, "-m", "scheduler", "--app", "shop_home:planner", "tick"]


@pytest.mark.parametrize(
    ("stated", "chosen"),
    [("", "shop_front:planner"), ("shop_home:planner", "shop_home:planner"), ("json:other", "shop_front:planner")],
)
def test_the_outermost_holder_is_chosen_unless_hookcron_app_names_another(load, monkeypatch, stated, chosen):
    monkeypatch.setenv("HOOKCRON_APP", stated)
    front = load(shop_home=HOME, shop_front="from shop_home import planner\n" + ASK.format("planner"))
    assert front.argv[-2] == chosen
    assert tick_command(front.planner, None).argv[-2] == chosen


def test_a_scheduler_in_no_module_needs_hookcron_app(load, monkeypatch):
    load(shop_home=HOME)
    with pytest.raises(ConfigurationError, match=r"no module holds.*HOOKCRON_APP.*command="):
        WSGIMiddleware(None, Scheduler(), spawn="process")
    monkeypatch.setenv("HOOKCRON_APP", "shop_hmoe:planner")
    with pytest.raises(ConfigurationError, match="HOOKCRON_APP names 'shop_hmoe', which is not in"):
        WSGIMiddleware(None, Scheduler(), spawn="process")
    monkeypatch.setenv("HOOKCRON_APP", " shop_home.py:planner ")
    assert tick_command(Scheduler(), None).argv[-2] == "shop_home.py:planner"


def test_a_scheduler_in_a_script_is_refused_with_the_fix(spawn):
    script = spawn(HOME + "from scheduler.web import WSGIMiddleware\nWSGIMiddleware(None, planner, spawn='process')")
    assert script.wait(60) == 1
    assert "lives in '__main__'" in script.output()
    assert "a module such as jobs.py" in script.output()


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("hookcron tick", InvalidInput, "list of words"),
        ([], InvalidInput, "list of words"),
        (["hookcorn", "tick"], ConfigurationError, "cannot find the program 'hookcorn'"),
    ],
)
def test_a_command_that_cannot_run_is_refused(command, error, message):
    with pytest.raises(error, match=message):
        WSGIMiddleware(None, Scheduler(), spawn="process", command=command)
