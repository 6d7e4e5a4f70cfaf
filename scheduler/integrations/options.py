"""A framework's settings, read as the options of a Scheduler and its spawner."""

import atexit
import difflib
import inspect
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from typing import Any

from scheduler.app import Scheduler
from scheduler.errors import ConfigurationError

SCHEDULER = tuple(inspect.signature(Scheduler).parameters)
SPAWNER = ("spawn", "interval", "drain", "command", "queues")


def read_options(given: Mapping[Any, Any], known: Collection[str], spelling: str) -> dict[str, Any]:
    """By lower-case name, without those left empty. ``spelling`` formats a key as the user writes it."""
    options = {}
    for key, value in given.items():
        name = str(key).strip().lower()
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            fix = (
                f"did you mean {spelling.format(nearest[0].upper())}?"
                if nearest
                else f"the settings are {', '.join(sorted(known)).upper()}"
            )
            raise ConfigurationError(f"{spelling.format(key)} is not a setting: {fix}")
        if value is not None and value != "":  # As os.environ.get gives them.
            options[name] = value
    return options


def pick(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def throwaway_store() -> dict[str, Any]:
    """Options that keep an app's tests away from its real store and locks."""
    folder, pid = tempfile.mkdtemp(prefix="hookcron-test-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None)
    return {"url": f"sqlite:///{folder}/hookcron.db", "lock": None, "lock_names": "hashed"}
