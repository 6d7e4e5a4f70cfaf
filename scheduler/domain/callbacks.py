"""A function that a hook calls: what it takes, and when two functions are the same one."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from scheduler.domain.annotations import Annotations, signature_of
from scheduler.errors import InvalidInput
from scheduler.system.importing import module_being_imported
from scheduler.system.logs import logger


@dataclass(frozen=True)
class Callback:
    function: Callable[..., Any]
    priority: int = 0
    app: str | None = field(default_factory=module_being_imported)  # The module whose import registered it.

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InvalidInput(f"a callback must be callable, not {type(self.function).__name__}")
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise InvalidInput("a callback cannot be a generator: calling it would run none of its body")
        if type(self.priority) is not int:
            raise InvalidInput(f"priority must be a whole number, not {self.priority!r}")

    @cached_property
    def signature(self) -> inspect.Signature | None:
        """A wrapper may supply arguments of its own, so its signature is the one that counts."""
        try:
            return signature_of(self.function, follow_wrapped=False)
        except ValueError:  # Some built-in functions have none.
            return None

    @cached_property
    def annotations(self) -> Annotations:
        """Read at first use, since an annotation may name a class that is defined further down."""
        return Annotations(self.function)

    def calls(self, function: Callable[..., Any]) -> bool:
        return self.function == function or are_copies(self.function, function)

    def check_arguments(self, hook: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            if self.signature is not None:
                self.signature.bind(*args, **kwargs)
        except TypeError as error:
            name = getattr(self.function, "__name__", "callback")
            raise InvalidInput(f"the arguments do not fit {name}{self.signature} of hook {hook!r}: {error}") from None
        if args or kwargs:
            self.annotations.restore(args, kwargs)


def are_copies(one: Callable[..., Any], other: Callable[..., Any]) -> bool:
    """Whether both come from one definition, in a file that was imported under two names."""
    first, second = inspect.unwrap(one), inspect.unwrap(other)
    if not (hasattr(first, "__code__") and hasattr(second, "__code__")) or first.__module__ == second.__module__:
        return False
    files = (os.path.realpath(each.__code__.co_filename) for each in (first, second))
    return first.__code__ == second.__code__ and len(set(files)) == 1


def is_second_import(function: Callable[..., Any], registered: Sequence[Callable[..., Any]]) -> bool:
    for other in registered:
        if are_copies(other, function):
            message = "one file is imported as both %s and %s, so its %s is registered only once: use one name"
            logger.warning(message, other.__module__, function.__module__, getattr(function, "__name__", "callback"))
            return True
    return False
