"""``Scheduler()`` with no URL: one store for the app, wherever and however it is started."""

import os
import runpy
import sys

import pytest

from scheduler import ConfigurationError, Scheduler

APP = """
from scheduler import Scheduler
cron = Scheduler()

@cron.hook(every="daily")
def newsletter():
    print("sent")

if __name__ == "__main__":
    cron.run_due()
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def stores(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("hookcron.db"))


@pytest.fixture
def load(monkeypatch, tmp_path):
    """`load(path, cwd=)` runs the file as a module, and returns its Scheduler."""
    made = []

    def load(path, cwd=tmp_path):
        monkeypatch.chdir(cwd)
        made.append(runpy.run_path(os.fspath(path))["cron"])
        return made[-1]

    yield load
    for cron in made:
        cron.close()


@pytest.mark.parametrize("is_package", [True, False])
def test_a_script_a_module_and_a_tick_from_three_folders_send_one_newsletter(spawn, tmp_path, is_package):
    site = tmp_path / "site"
    app = write(site / "shop" / "jobs.py", APP)
    if is_package:
        write(site / "shop" / "__init__.py")
    starts = [
        ([app], tmp_path),
        (["-m", "shop.jobs"], site),
        (["-m", "scheduler", "--app", "jobs", "tick"], app.parent),
    ]
    processes = [spawn([sys.executable, *map(str, words)], cwd=cwd) for words, cwd in starts]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert sum(process.output().count("sent") for process in processes) == 1
    assert stores(tmp_path) == ["site/hookcron.db" if is_package else "site/shop/hookcron.db"]


def test_a_store_in_the_working_directory_is_never_left_behind(load, tmp_path, make_cron, monkeypatch):
    app = write(tmp_path / "site" / "jobs.py", APP)
    make_cron(f"sqlite:///{tmp_path}/hookcron.db").schedule("order")
    with pytest.raises(ConfigurationError, match="the working directory has another") as refusal:
        load(app).events()
    assert stores(tmp_path) == ["hookcron.db"]

    monkeypatch.setenv("HOOKCRON_URL", str(refusal.value).partition("as in ")[2].partition(". If")[0])
    assert [event.hook for event in load(app).events()] == ["order"]


def test_the_store_that_an_app_already_has_in_its_own_folder_stays_in_use(load, tmp_path, make_cron):
    make_cron(f"sqlite:///{tmp_path}/hookcron.db").schedule("order")
    for package in ("shop", "shop/mail"):
        write(tmp_path / package / "__init__.py")
    assert [event.hook for event in load(write(tmp_path / "shop/mail/jobs.py", APP)).events()] == ["order"]


def test_an_installed_app_must_name_its_store(load, tmp_path):
    cron = load(write(tmp_path / "lib" / "site-packages" / "jobs.py", APP))
    with pytest.raises(ConfigurationError, match=r"is installed.*HOOKCRON_URL"):
        cron.schedule("order")
    assert stores(tmp_path) == []


def test_a_prompt_opens_the_store_of_its_folder_and_makes_none(tmp_path, monkeypatch, make_cron):
    def typed():
        return eval("Scheduler()", {"__name__": "__main__", "Scheduler": Scheduler})

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigurationError, match="not called from a file"):
        typed().schedule("order")
    assert stores(tmp_path) == []

    make_cron("sqlite:///hookcron.db").schedule("order")
    cron = typed()
    assert len(cron.events()) == 1
    cron.close()


def test_a_host_that_discards_its_disks_gets_no_default_store(load, tmp_path, monkeypatch):
    monkeypatch.setenv("DYNO", "web.1")
    with pytest.raises(ConfigurationError, match=r"on Heroku.*HOOKCRON_URL"):
        load(write(tmp_path / "jobs.py", APP)).schedule("order")


def test_a_flask_script_that_is_started_from_another_folder_makes_no_second_store(spawn, tmp_path):
    source = "from flask import Flask\nfrom scheduler.integrations.flask import HookCron\n"
    script = write(tmp_path / "site" / "app.py", source + "HookCron(Flask(__name__)).schedule('order')")
    at_home, elsewhere = (spawn([sys.executable, str(script)], cwd=cwd) for cwd in (script.parent, tmp_path))
    assert (at_home.wait(120), elsewhere.wait(120)) == (0, 1)
    assert "set HOOKCRON_URL" in elsewhere.output()
    assert stores(tmp_path) == ["site/instance/hookcron.db"]
