"""The package as a user installs it."""

import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from apscheduler.triggers.cron import CronTrigger

from scheduler import Scheduler
from tests.support.servers.base import find_program

ROOT = Path(__file__).parents[1]
JOBS = """
from scheduler import Scheduler
cron = Scheduler()

@cron.hook(every="hourly")
def greet():
    import scheduler
    print("hello from", scheduler.__file__)
"""


def run(*command, **options):
    options["env"] = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout as it stands."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("scheduler", "jobs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def commit(folder):
    find_program("git", "git")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=folder)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_once_installed_tick_runs_a_jobs_file_with_no_other_set_up(source, tmp_path, origin):
    if origin == "git":
        commit(source)
        requirement = f"git+file://{source}"
    else:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"scheduler"}
        assert "scheduler/py.typed" in names
        assert any(name.endswith(".html") for name in names)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-compile", requirement)
    (tmp_path / "jobs.py").write_text(JOBS)
    hookcron = tmp_path / "env/bin/hookcron"
    assert run(hookcron, "tick", cwd=tmp_path).startswith(f"hello from {tmp_path}/env")
    assert run(hookcron, "tick", cwd=tmp_path) == ""
    no_zone_files = ["env", "PYTHONTZPATH=", hookcron]
    summer = ["event", "schedule", "greet", "2099-07-01 09:00", "--timezone=europe/paris"]
    assert "09:00:00+02:00" in run(*no_zone_files, *summer, cwd=tmp_path)
    assert "greet" in run(hookcron, "event", "list", cwd=tmp_path)
    assert "serve" in run(hookcron, "--help", cwd=tmp_path)  # It loads every command, with no extra installed.

    def refusal(*arguments):
        with pytest.raises(subprocess.CalledProcessError) as failure:
            run(hookcron, *arguments, cwd=tmp_path, input="")
        return failure.value.stderr

    assert "greet" in run(hookcron, "export", cwd=tmp_path)
    assert "install hookcron[import]" in refusal("import", "-")
    assert "install hookcron[yaml]" in refusal("event", "list", "--format=yaml")
    with closing(Scheduler(f"sqlite:///{tmp_path}/hookcron.db")) as elsewhere:
        elsewhere.schedule("greet", trigger=CronTrigger(hour=3, timezone="UTC"))
    assert "install hookcron[apscheduler]" in refusal("export")


def test_importing_the_library_imports_no_framework_and_nothing_optional():
    code = "import sys, scheduler.cli, scheduler.web, scheduler.wp; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in run(sys.executable, "-c", code).split()}
    assert not loaded & {"django", "flask", "starlette", "werkzeug", "jinja2", "apscheduler", "rich", "redis", "pytest"}
