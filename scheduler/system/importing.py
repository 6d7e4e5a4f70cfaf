"""What a new Python process must import to have this process's callbacks. These names never come from the store."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from scheduler.errors import InvalidInput

_SCRIPTS = ("__main__", "__mp_main__")


class SetUp(NamedTuple):
    """A call that sets a framework up in the new process."""

    module: str
    function: str
    argument: str | None


def module_being_imported() -> str | None:
    """The outermost one, which is the app: importing it again repeats all that it does, in the same order."""
    outermost, frame = None, inspect.currentframe()
    while frame is not None:
        name = frame.f_globals.get("__name__") if frame.f_code.co_name == "<module>" else None
        if name and name not in _SCRIPTS and getattr(sys.modules.get(name), "__spec__", None) is not None:
            outermost = name
        frame = frame.f_back
    return outermost


def check_importable(function: Callable[..., Any], hook: str) -> None:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    if not module or not name:
        reason = f"a {type(function).__name__} has no name to import it by"
    elif "<lambda>" in name:
        reason = "a lambda has no name to import it by"
    elif "<locals>" in name:
        reason = f"{name} is defined inside a function"
    elif inspect.ismethod(function) and not inspect.isclass(function.__self__):
        reason = f"{name} is a method of an object that exists only in this process"
    elif module in _SCRIPTS:
        reason = f"{name} is defined in the script that was started, and importing that would run it again"
    else:
        return
    raise InvalidInput(
        f"hook {hook!r} has isolate=True, so a child process must import its callback, but {reason}: "
        "define a function at the top level of a module, such as jobs.py"
    )


def look_up(module: str, name: str) -> Any:
    """Imports the module if need be. None if it has nothing by that dotted name."""
    found: Any = import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
