"""Values that JSON lacks, such as a UUID or a dataclass: to JSON by their own type, and back by an annotation.

Pydantic does both. It is slow to import, so that waits until such a value or annotation is met.
"""

import dataclasses
import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import UUID

from scheduler.domain import limits
from scheduler.errors import InvalidInput

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Place = int | str  # An argument's position or keyword.

_SCALARS = (UUID, date, time, timedelta, Decimal, Enum)
_COLLECTIONS = (list, tuple, set, frozenset)


class Annotations:
    """The parameters of one callback that take such values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature, self._adapters = inspect.Signature(), dict[str, "TypeAdapter[Any]"]()
        try:
            self._signature = signature_of(function, follow_wrapped=False)
            if all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in self._parameters()):
                self._signature = signature_of(function, follow_wrapped=True)  # A decorator that hands all on.
        except ValueError:  # Some built-in functions have no signature.
            return
        for parameter in self._parameters():
            if (adapter := _adapter(_resolve(parameter, function))) is not None:
                self._adapters[parameter.name] = adapter

    def places(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Place, str]:
        """The arguments that go to such parameters, each with its parameter's name."""
        if not self._adapters:
            return {}
        try:
            bound = self._signature.bind(*range(len(args)), **{keyword: keyword for keyword in kwargs}).arguments
        except TypeError:  # A decorator supplies arguments of its own, so positions say nothing.
            return {name: name for name in self._adapters if name in kwargs}
        return {
            place: name
            for name, places in bound.items()
            if name in self._adapters
            for place in (places if isinstance(places, tuple | dict) else [places])
        }

    def restore(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Stored arguments as the callback takes them. InvalidInput names a parameter whose value does not fit."""
        positional, named = list(args), dict(kwargs)
        for place, name in self.places(args, kwargs).items():
            values: Any = positional if isinstance(place, int) else named
            values[place] = self.read(name, values[place])
        return positional, named

    def read(self, name: str, stored: object) -> Any:
        return _read(self._adapters[name], stored, f"the value for the parameter {name!r}")

    def _parameters(self) -> Iterator[inspect.Parameter]:
        return iter(self._signature.parameters.values())


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # By default it would evaluate the annotations, and fail on an unknown name.
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def _needs_annotation(kind: object) -> bool:
    """Whether this is a class whose values are stored as JSON, and read back by an annotation."""
    return isinstance(kind, type) and (issubclass(kind, _SCALARS) or _is_record(kind))


def holds_such_values(value: object) -> bool:
    """An empty set or tuple may be one of UUIDs, so it counts."""
    if type(value) in _COLLECTIONS and not value:
        return True
    return any(_needs_annotation(type(part)) for part in _parts(value))


def to_plain(value: object, where: str) -> Any:
    """The value as JSON data. It depends on no annotation, so every process stores and finds it alike."""
    from pydantic_core import to_jsonable_python

    def refuse(part: object) -> NoReturn:
        raise InvalidInput(f"it holds a value of type {type(part).__name__}{advice_for(part)}")

    try:
        plain = to_jsonable_python(value, round_trip=True, by_alias=False, fallback=refuse)
    except ValueError as error:
        raise InvalidInput(f"{where} cannot be stored as JSON: {error}") from None
    return sorted(plain, key=json.dumps) if isinstance(value, set | frozenset) else plain


def check_records(value: object, where: str) -> None:
    """Where no callback is known: refuses a dataclass or model that even its own class would not read back equal."""
    for part in _parts(value):
        kind: Any = type(part)
        if _is_record(kind) and (adapter := _adapter_of_class(kind)) is not None:
            check_comes_back(part, [_read(adapter, to_plain(part, where), where)], where)


def check_comes_back(value: object, copies: Sequence[object], where: str) -> None:
    if not any(_equal(value, copy) for copy in copies):
        raise InvalidInput(
            f"{where}, of type {type(value).__name__}, would not come back equal from JSON: annotate it and its "
            "fields with their exact types, and keep secrets and private attributes out of it"
        )


def advice_for(value: object) -> str:
    """The end of a message that refuses this value."""
    if isinstance(value, getattr(sys.modules.get("django.db.models"), "Model", ())):
        return ", a Django model, which would be stale when the job runs: pass its id"
    return ", which JSON cannot carry unchanged: use str, int, float, bool, None, list or dict"


def _is_record(kind: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return dataclasses.is_dataclass(kind) or issubclass(kind, base)


def _parts(value: object) -> Iterator[object]:
    """The value and what its containers hold, up to more than could be stored, since it may hold itself."""

    def walk() -> Iterator[object]:
        pending = [iter([value])]
        while pending:
            for part in pending.pop():
                yield part
                if isinstance(part, dict):
                    pending += iter(part), iter(part.values())
                elif isinstance(part, _COLLECTIONS):
                    pending.append(iter(part))

    return islice(walk(), limits.ARGUMENT_BYTES)


def _resolve(parameter: inspect.Parameter, function: Any) -> Any:
    """The parameter's annotation, if it names such a class. One that cannot be evaluated counts as none."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    names = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        annotation = typing.get_type_hints(alone, names, include_extras=True)["it"]
        if not _names_such_a_class(annotation):
            return None
        return annotation | None if parameter.default is None else annotation
    except Exception:  # An annotation is any expression.
        return None


def _names_such_a_class(annotation: Any, aliases: tuple[object, ...] = ()) -> bool:
    origin = typing.get_origin(annotation) or annotation
    if origin in aliases:  # An alias may refer to itself.
        return False
    inner = list(typing.get_args(annotation)[: 1 if origin is typing.Annotated else None])
    if hidden := getattr(origin, "__supertype__", None) or getattr(origin, "__value__", None):  # NewType, type X = Y
        inner, aliases = [*inner, hidden], (*aliases, origin)
    return _needs_annotation(origin) or any(_names_such_a_class(each, aliases) for each in inner)


def _adapter(annotation: Any) -> "TypeAdapter[Any] | None":
    """None also if the annotation has a part that Pydantic cannot read or resolve."""
    if annotation is None:
        return None
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()  # A model may have put that off.
    except (PydanticUserError, NameError):
        return None
    return adapter


_adapter_of_class = lru_cache(maxsize=256)(_adapter)


def _read(adapter: "TypeAdapter[Any]", stored: object, what: str) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_json(json.dumps(stored), by_name=True)
    except ValidationError as error:  # Its own text repeats the value, which must stay out of logs.
        first = error.errors()[0]
        inside = "".join(f"[{step!r}]" for step in first["loc"])
        raise InvalidInput(f"{what} does not fit its annotation{inside and ' at ' + inside}: {first['msg']}") from None


def _equal(given: Any, back: Any) -> bool:
    """Like ``==``, which is false for a time in the hour that a zone repeats, and for a class that has none."""
    if given == back:
        return True
    if isinstance(given, datetime) and isinstance(back, datetime):
        return given.isoformat() == back.isoformat()
    if isinstance(given, list | tuple) and isinstance(back, list | tuple | Iterator):
        return len(given) == len(back := list(back)) and all(map(_equal, given, back))
    if isinstance(given, dict) and isinstance(back, dict):
        return _equal(list(given.items()), list(back.items()))
    if type(given) is not type(back) or not _is_record(type(given)):
        return False
    if dataclasses.is_dataclass(given):
        names = [field.name for field in dataclasses.fields(given) if field.compare]
        return all(_equal(getattr(given, name), getattr(back, name)) for name in names)
    return _equal(dict(given), dict(back)) and given.__pydantic_private__ == back.__pydantic_private__
