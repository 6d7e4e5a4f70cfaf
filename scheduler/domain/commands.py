"""A hook that is a program: what is run, where, and how an event's arguments reach it."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scheduler.domain.policies import check_flag
from scheduler.errors import InvalidInput

Word = str | os.PathLike[str]

# Linux starts no program that has a longer argument.
_WORD_BYTES = 128 * 1024 - 1


@dataclass(frozen=True)
class Command:
    program: str | tuple[str, ...]  # Text goes to the shell; words do not.
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    inherit_env: bool = True  # If not, ``env`` is the whole environment.
    shell: str = "/bin/sh"
    stdin: bytes = b""
    detach: bool = False  # What it leaves running is let go, and not waited for.
    label: str = field(default="The command", compare=False)  # How a message begins that names it.
    # Gets each run's output and exit code, in the run's thread, once its processes are gone.
    on_exit: Callable[[str, int], object] | None = field(default=None, compare=False)
    # False for a crontab's lines. cron ignores the status, and lines such as `test -x a && a` rely on that.
    logs_exit_status: bool = True

    def argv(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """Shell text finds the arguments in "$1", "$2" and so on. One that is not text arrives as JSON."""
        if kwargs:
            raise InvalidInput(f"a command takes no keyword arguments, such as {next(iter(kwargs))!r}: pass args")
        texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in args)
        words = [_check_word(text, "an argument of a command") for text in texts]
        if isinstance(self.program, str):
            return [self.shell, "-c", self.program, self.shell, *words]
        return [*self.program, *words]

    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.env} if self.inherit_env else dict(self.env)


def parse_command(
    command: str | Sequence[Word], cwd: Word | None, env: Mapping[str, Word] | None, detach: bool = False
) -> Command:
    program: str | tuple[str, ...]
    if isinstance(command, str):
        program = _check_word(command, "command")
    elif isinstance(command, list | tuple):
        program = tuple(_check_word(word, "a word of command") for word in command)
    else:
        raise InvalidInput(f"command must be text for the shell or a list of words, not {type(command).__name__}")
    if not program or not (program if isinstance(program, str) else program[0]).strip():
        raise InvalidInput("command is empty")
    if env is not None and not isinstance(env, Mapping):
        raise InvalidInput(f"env must be a dict of variables, not {type(env).__name__}")
    variables = {_check_variable(name): _check_word(value, f"env[{name!r}]") for name, value in (env or {}).items()}
    return Command(
        program,
        None if cwd is None else os.path.expanduser(_check_word(cwd, "cwd")),
        variables,
        detach=check_flag(detach, "detach"),
    )


def name_on_host(name: str, host: str) -> str:
    """A ``per_host`` command is a hook of its own on each host."""
    return f"{name}@{host}"


def split_host(name: str) -> tuple[str, str]:
    """The command and the host. The command is empty for a name that has no host."""
    command, _, host = name.rpartition("@")
    return command, host


def _check_variable(name: object) -> str:
    text = _check_word(name, "a name in env")
    if not text or "=" in text:
        raise InvalidInput("a name in env is empty or holds '='")
    return text


def _check_word(value: object, what: str) -> str:
    """No message repeats the value, which may be a secret."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}")
    try:
        size = len(os.fsencode(text))
    except UnicodeError:
        raise InvalidInput(f"{what} holds a character that this system cannot pass to a program") from None
    if "\0" in text:
        raise InvalidInput(f"{what} holds NUL, which cannot be passed to a program")
    if size > _WORD_BYTES:
        raise InvalidInput(f"{what} has {size:,} bytes; the limit is {_WORD_BYTES:,}")
    return text
