"""An event's arguments as JSON: what is accepted, and when two lists are the same."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, ParamSpec

from scheduler.domain import limits
from scheduler.domain.annotations import (
    Annotations,
    Place,
    advice_for,
    check_comes_back,
    check_records,
    holds_such_values,
    to_plain,
)
from scheduler.errors import InvalidInput

P = ParamSpec("P")

_encode = json.JSONEncoder(separators=(",", ":")).encode
_encode_sorted = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


@dataclass(frozen=True, slots=True)
class Call:
    """A hook with its arguments, as ``call`` makes it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def call(function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Call:
    """Stands for a hook and its arguments in ``schedule``, so that a type checker can check them. It runs nothing."""
    if not callable(function):
        raise InvalidInput(f"call() takes a hook's function, not {type(function).__name__}: write call(send, 42)")
    return Call(function, args, kwargs)


class NotJson(InvalidInput):
    """A value has a type that JSON lacks."""


def plain_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], readers: Sequence[Annotations]
) -> tuple[list[Any], dict[str, Any]]:
    """Makes JSON data of the values that a callback will read back equal; of all such values if none is known."""
    _check(dict.fromkeys(kwargs), ["kwargs"], limits.ARGUMENT_BYTES)
    positional, named = list(args), dict(kwargs)
    places = [(reader, reader.places(args, kwargs)) for reader in readers]
    given: list[tuple[Place, Any]] = [*enumerate(args), *kwargs.items()]
    for place, value in given:
        values: Any = positional if isinstance(place, int) else named
        path: list[object] = ["args" if values is positional else "kwargs", place]
        try:
            _check(value, [*path], limits.ARGUMENT_BYTES)
        except NotJson as error:
            where, annotated = _place(path), [(reader, names[place]) for reader, names in places if place in names]
            if not (annotated or holds_such_values(value)):
                raise
            if readers and not annotated:
                raise InvalidInput(
                    f"{error}; or annotate the parameter with a type that exists at run time and Pydantic can read"
                ) from None
            if isinstance(value, Sized) and len(value) > limits.ARGUMENT_BYTES:
                raise _too_large() from None
            values[place] = plain = to_plain(value, where)
            _check(plain, path, limits.ARGUMENT_BYTES)
            if annotated:
                check_comes_back(value, [reader.read(name, plain) for reader, name in annotated], where)
            else:
                check_records(value, where)
    return positional, named


def plain_args(args: Sequence[Any]) -> Sequence[Any]:
    """An ``args=`` that chooses events, as it would be stored."""
    try:
        dump_arguments(args)
    except NotJson:
        args = plain_arguments(args, {}, ())[0]
        dump_arguments(args)
    return args


def dump_arguments(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> tuple[str, str]:
    """Both as ASCII JSON, refusing whatever would not come back as it went in."""
    if not isinstance(args, list | tuple):
        raise InvalidInput(f"args must be a list or tuple, not {type(args).__name__}: write args=[value]")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InvalidInput(f"kwargs must be a dict, not {type(kwargs).__name__}")
    positional, named = list(args), dict(kwargs or {})
    _check(named, ["kwargs"], _check(positional, ["args"], limits.ARGUMENT_BYTES))
    try:
        texts = _encode(positional), _encode(named)
    except ValueError as error:
        raise InvalidInput(f"the arguments cannot be stored as JSON: {error}") from None
    if len(texts[0]) + len(texts[1]) > limits.ARGUMENT_BYTES:
        raise _too_large()
    return texts


def dump_value(value: object, what: str) -> str:
    """A result or a checkpoint as ASCII JSON, by the rules for arguments. A tuple is taken too, as a list."""
    _check(value, [what], limits.ARGUMENT_BYTES, (list, dict, tuple))
    try:
        text = _encode(value)
    except ValueError as error:
        raise InvalidInput(f"the {what} cannot be stored as JSON: {error}") from None
    if len(text) > limits.ARGUMENT_BYTES:
        raise _too_large(what)
    return text


def load_arguments(args: str, kwargs: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        positional, named = json.loads(args), {} if kwargs == "{}" else json.loads(kwargs)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"its arguments are not JSON ({error})") from None
    if not isinstance(positional, list) or not isinstance(named, dict):
        raise InvalidInput("its arguments are not a JSON array and a JSON object")
    return positional, named


def dump_carried(values: object, arguments: tuple[str, str]) -> str | None:
    """The values of ``cron.carry`` by name, as the text to store beside these arguments."""
    if not isinstance(values, dict):
        raise InvalidInput(f"carried must be a JSON object, not {type(values).__name__}")
    if not values:
        return None
    text = dump_value(values, "carried context")
    if len(text) + sum(map(len, arguments)) > limits.ARGUMENT_BYTES:
        raise _too_large("event, with its carried values,")
    return text


def load_carried(text: str | None) -> dict[str, Any]:
    try:
        return {} if text is None else {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise InvalidInput("its carried values are not a JSON object") from None


def canonical(value: object) -> str:
    """Equal for equal arguments, whatever the order of keys; 1, 1.0, "1" and True all differ."""
    return _encode_sorted(value)


def digest(hook: str, args: Sequence[Any]) -> int:
    """A 64-bit number that an index can find a hook's arguments by."""
    hashed = hashlib.blake2b(canonical([hook, args]).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)


def _check(value: Any, path: list[object], room: int, containers: tuple[type, ...] = (list, dict)) -> int:
    """Returns the room that is left, so that a huge value is refused without being walked whole."""
    room -= len(value) if type(value) is str else 1
    if room < 0:
        raise _too_large(path[0])
    if type(value) in containers:
        if len(path) > limits.ARGUMENT_DEPTH:
            raise InvalidInput(f"{path[0]} is nested deeper than the limit of {limits.ARGUMENT_DEPTH} levels")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and type(key) is not str:
                raise NotJson(f"{_place(path)} has the key {key!r}, and JSON keys must be text")
            path.append(key)
            room = _check(item, path, room, containers)
            path.pop()
    elif type(value) is float:
        if not math.isfinite(value):
            raise InvalidInput(f"{_place(path)} is {value}, which JSON cannot carry")
    elif value is not None and type(value) not in (str, int, bool):
        raise NotJson(f"{_place(path)} is of type {type(value).__name__}{advice_for(value)}")
    return room


def _place(path: list[object]) -> str:
    return f"{path[0]}" + "".join(f"[{step!r}]" for step in path[1:])


def _too_large(what: object = "args") -> InvalidInput:
    subject = "the arguments pass" if what in ("args", "kwargs") else f"the {what} passes"
    return InvalidInput(
        f"{subject} the limit of {limits.ARGUMENT_BYTES} bytes of JSON: store the data elsewhere and pass its id"
    )
