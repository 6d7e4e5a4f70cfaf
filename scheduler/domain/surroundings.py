"""What an app puts around its runs: carried variables, generators that are entered, and its framework's parts."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from scheduler.errors import InvalidInput
from scheduler.system.importing import module_being_imported

Around = Callable[[Any], Iterator[object] | AsyncIterator[object]]

_UNSET = object()


class FrameworkTransaction(Protocol):
    """A transaction that a framework has open around the caller."""

    def lend(self) -> AbstractContextManager[Any]:
        """Gives its connection as ``connection=`` takes one, or None."""

    def on_commit(self, write: Callable[[], object]) -> None: ...

    def defer(self, write: Mapping[str, Any]) -> None:
        """Keeps this JSON object, and if the transaction commits gives it to ``Writes.make_deferred``."""

    def keep(self, thing: object) -> None:
        """Holds a reference to it until the transaction ends."""


class Remaining(Protocol):
    """Items that have left out, by a filter of their own, those that ``each`` has finished. They keep their order."""

    count: int | None  # How many there are. It need be known only once the first has been given.

    def key(self, item: Any) -> Any: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __aiter__(self) -> AsyncIterator[Any]: ...


class Surroundings:
    def __init__(self) -> None:
        # Replaced whole at each change, since runs read them in other threads.
        self.variables: dict[str, ContextVar[Any]] = {}
        self.arounds: tuple[Around, ...] = ()
        # Each of those in words, and the module whose import added it: an isolated run's process needs the same.
        self.sources: dict[str, str | None] = {}

    def carry(self, variable: ContextVar[Any]) -> None:
        if not isinstance(variable, ContextVar):
            raise InvalidInput(f"carry() takes a contextvars.ContextVar, not {type(variable).__name__}")
        if self.variables.get(variable.name, variable) is not variable:
            raise InvalidInput(f"another variable called {variable.name!r} is carried already: rename one of them")
        self.variables = {**self.variables, variable.name: variable}
        self._note_source(f"carry({variable.name})", variable.name)

    def add_around(self, around: Around) -> None:
        if not (inspect.isgeneratorfunction(around) or inspect.isasyncgenfunction(around)):
            raise InvalidInput("@around takes a function that yields once, without @contextmanager")
        try:
            inspect.signature(around, follow_wrapped=False).bind(None)
        except TypeError:
            raise InvalidInput("an @around function takes one argument, the run") from None
        self.arounds = (*self.arounds, around)
        name = getattr(around, "__name__", "")
        self._note_source(f"around({name})", name)

    def _note_source(self, what: str, name: str) -> None:
        """Our integrations only watch, so a run may go without one that no import sets up."""
        if (module := module_being_imported()) is not None or not name.startswith("hookcron_"):
            self.sources.setdefault(what, module)

    def carried(self) -> dict[str, Any]:
        """The values of the variables that are set here."""
        return {name: value for name, each in self.variables.items() if (value := each.get(_UNSET)) is not _UNSET}

    def set_carried(self, values: Mapping[str, Any]) -> None:
        """A stored name that this process does not carry is ignored."""
        for name, value in values.items():
            if name in self.variables:
                self.variables[name].set(value)
