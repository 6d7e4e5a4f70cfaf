"""The store of a ``Scheduler()`` that names none. It belongs to the app's code, not to the working directory."""

import inspect
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from scheduler.store.connection.urls import url_in_environment

_FILE = "hookcron.db"
# Hosts that give each instance a disk of its own and discard it, by a variable that they set.
_HOSTS_WITHOUT_A_DISK = {"DYNO": "Heroku", "K_SERVICE": "Cloud Run", "CLOUD_RUN_JOB": "Cloud Run"}


class DefaultStore(NamedTuple):
    url: str | sa.URL
    # Why it must not be used. That is raised at first use: a framework or the test kit may yet supply another store.
    objection: str | None = None


def default_store() -> DefaultStore:
    """Call it while the app's ``Scheduler()`` is being made."""
    if url := url_in_environment():
        return DefaultStore(url)
    source, here = _calling_file(), Path(os.path.realpath(_FILE))
    folder = None if source is None else _top_folder(source)
    path, objection = here if folder is None else folder / _FILE, None
    name_it = f"pass its URL to Scheduler() or set HOOKCRON_URL, as in sqlite:///{here.as_posix()}"
    if host := next((host for variable, host in _HOSTS_WITHOUT_A_DISK.items() if os.environ.get(variable)), None):
        objection = (
            f"on {host}, each instance would have a store of its own and lose it: set HOOKCRON_URL to a database"
        )
    elif folder is None:
        # At a prompt or under python -c there is no app to go by, but to open a store that exists makes no second one.
        if not os.path.exists(here):
            objection = f"Scheduler() was not called from a file, and there is no {here}. To make a store, {name_it}"
    elif _is_installed(folder):
        objection = f"{source} is installed, so it has no folder of its own for a store. To choose one, {name_it}"
    elif os.path.exists(here) and os.path.realpath(path) != str(here):
        objection = (
            f"this app's store is {path}, but the working directory has another, {here}. To go on with that one, "
            f"{name_it}. If it is not wanted, move it away"
        )
    return DefaultStore(sa.URL.create("sqlite", database=str(path)), objection)


def _calling_file() -> Path | None:
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "scheduler":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__package__") == "_pyrepl":  # The prompt has that package's __file__.
        return None
    file = frame.f_globals.get("__file__")
    return Path(file).resolve() if isinstance(file, str) and os.path.isfile(file) else None


def _top_folder(source: Path) -> Path:
    """The folder that holds the file's outermost package. It goes by the disk, since one file has many import names."""
    return next((folder for folder in source.parents if not (folder / "__init__.py").exists()), source.parent)


def _is_installed(folder: Path) -> bool:
    """Such a folder is shared by other apps, and is lost with its environment."""
    standard_library = os.path.realpath(sysconfig.get_path("stdlib"))
    return folder.is_relative_to(standard_library) or not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
