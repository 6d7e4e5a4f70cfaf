"""The command that ``spawn="process"`` runs, checked as far as it can be without running it."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple

from scheduler.app import Scheduler
from scheduler.domain.names import split_app
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.system.forks import python_executable


class Command(NamedTuple):
    argv: list[str]
    folder: str


def tick_command(
    cron: Scheduler,
    given: Sequence[str] | None,
    queues: Collection[str] | None = None,
    program: Callable[[], list[str]] | None = None,
) -> Command:
    """``program`` gives the words for ``python -m`` that reach a framework's own hookcron command."""
    if given is not None:
        return Command(_checked(given), os.getcwd())
    words = ["scheduler", "--app", _app(cron)] if program is None else program()
    # Web servers add to sys.path by options of their own, which the child would not see.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    options = ["--queue", ",".join(sorted(queues))] if queues else []
    return Command(["env", f"PYTHONPATH={path}", python_executable(), "-m", *words, "tick", *options], os.getcwd())


def _checked(given: Sequence[str]) -> list[str]:
    if isinstance(given, str | bytes) or not given:
        raise InvalidInput('command must be a list of words, such as ["hookcron", "--app", "jobs:cron", "tick"]')
    argv = [os.fspath(word) for word in given]
    if shutil.which(argv[0]) is None:
        raise ConfigurationError(f"spawn='process' cannot find the program {argv[0]!r}: give its full path")
    return argv


def _app(cron: Scheduler) -> str:
    homes = [
        (module.__name__, name) for module in _modules() for name, value in vars(module).copy().items() if value is cron
    ]
    usable = [f"{module}:{name}" for module, name in homes if _can_import(module)]
    stated = os.environ.get("HOOKCRON_APP", "").strip()
    module, name = split_app(stated)
    if usable:
        # HOOKCRON_APP may be meant for another Scheduler.
        return stated if f"{module}:{name}" in usable else usable[0]
    if stated and _can_import(module):
        return stated
    if stated:
        reason = f"HOOKCRON_APP names {module!r}, which is not in {os.getcwd()} or installed"
    elif homes:
        reason = f"this Scheduler lives in {homes[0][0]!r}, which cannot be imported by that name"
    else:
        reason = "no module holds this Scheduler in a global variable"
    raise ConfigurationError(
        f"spawn='process' needs a Scheduler that a child process can import, but {reason}. Put it and its hooks "
        "in a module such as jobs.py, or name one with HOOKCRON_APP=MODULE:NAME, or pass command=[...]"
    )


def _modules() -> Iterator[ModuleType]:
    """Importers before what they import, since importing those registers every hook again."""
    importing = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            importing.append(sys.modules.get(frame.f_globals.get("__name__", "")))
        frame = frame.f_back
    # A module moves to the end of sys.modules when its import is complete. A lazy one would load at a touch.
    candidates = [*reversed(importing), *reversed(sys.modules.copy().values())]
    return (module for module in candidates if module is not None and type(module) is ModuleType)


def _can_import(module: str) -> bool:
    package = module.partition(".")[0]
    if package in ("", "__main__", "__mp_main__"):
        return False
    return bool(
        PathFinder.find_spec(package, [os.getcwd()]) or any(finder.find_spec(package, None) for finder in sys.meta_path)
    )
