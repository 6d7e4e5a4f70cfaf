"""What this process knows: hooks with their callbacks and policies, schedule names and listeners."""

import random
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from scheduler.domain.arguments import Call, NotJson, dump_arguments, plain_arguments
from scheduler.domain.callbacks import Callback, are_copies, is_second_import
from scheduler.domain.commands import Command, name_on_host
from scheduler.domain.model import Finding, Run, Status
from scheduler.domain.names import check_name, check_plain_lock_name
from scheduler.domain.policies import Rate, check_flag
from scheduler.domain.recurrence import BUILT_IN_SCHEDULES, Recurrence
from scheduler.domain.surroundings import FrameworkTransaction, Remaining, Surroundings
from scheduler.domain.times import SECOND, Duration, parse_duration
from scheduler.errors import InvalidInput
from scheduler.system.importing import SetUp, check_importable
from scheduler.system.platforms import require_posix

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Function = Callable[..., Any]
Listener = Callable[[Run], Any]

DEFAULT_QUEUE = "default"
_DEFAULT_BACKOFF = 10 * SECOND
_LONGEST_BACKOFF = 6 * 3600 * SECOND


@dataclass(frozen=True)
class Hook:
    """Policies belong to the hook, whichever of its callbacks stated them."""

    name: str
    callbacks: tuple[Callback, ...] = ()
    stated: Mapping[str, Any] = field(default_factory=dict, repr=False)
    schedule: Recurrence | None = None
    retries: int = 0
    backoff: int | tuple[int, ...] = _DEFAULT_BACKOFF
    timeout: int | None = None
    expires: int | None = None
    catch_up: bool = False
    lock_name: str = ""
    concurrency: int = 1
    rate: Rate | None = None
    rate_by: Literal["lock_name"] | None = None
    formerly: tuple[str, ...] = ()
    queue: str = DEFAULT_QUEUE
    per_host: bool = False
    isolate: bool = False
    keep_result: bool = False
    on_failure: str | None = None
    ping: str | None = field(default=None, repr=False)  # a secret
    command: Command | None = None  # in place of callbacks

    def retry_delay(self, attempt: int) -> int | None:
        """How long after this attempt fails the next is due; None if it is the last."""
        if attempt > self.retries:
            return None
        if isinstance(self.backoff, tuple):
            return self.backoff[min(attempt, len(self.backoff)) - 1]
        delay = min(self.backoff << (attempt - 1), max(self.backoff, _LONGEST_BACKOFF))
        return delay + random.randint(0, delay // 4)

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.command is not None:
            self.command.argv(args, kwargs)
        for callback in self.callbacks:
            callback.check_arguments(self.name, args, kwargs)


@dataclass(frozen=True)
class HookFilter:
    """The hooks that a trigger serves: those among ``hooks`` that are also in one of ``queues``. None admits all."""

    hooks: frozenset[str] | None = None
    queues: frozenset[str] | None = None

    def admits(self, hook: Hook) -> bool:
        return (self.hooks is None or hook.name in self.hooks) and (self.queues is None or hook.queue in self.queues)

    def apply(self, hooks: Mapping[str, Hook]) -> Mapping[str, Hook]:
        """Returns ``hooks`` itself if it leaves none out."""
        if self.hooks is None and self.queues is None:
            return hooks
        kept = {name: hook for name, hook in hooks.items() if self.admits(hook)}
        return hooks if len(kept) == len(hooks) else kept


ALL_HOOKS = HookFilter()


class Registry:
    def __init__(self) -> None:
        # Replaced whole at each change, so that a pass in another thread reads a consistent view.
        self.hooks: Mapping[str, Hook] = {}
        self.per_host: dict[str, str] = {}  # For each per_host command, the name of its hook on this host.
        self.renamed: Mapping[str, str] = {}  # For each name in a ``formerly``, the name of its hook now.
        self.schedules = dict(BUILT_IN_SCHEDULES)
        self.listeners: dict[Status, list[Listener]] = {}
        self.surroundings = Surroundings()
        # Set by integrations: what surrounds each run and listener in its thread, and where coroutines run.
        self.contexts: list[Callable[[], AbstractContextManager[object]]] = []
        self.loop: AbstractEventLoop | None = None
        # Likewise: finds the framework's open transaction, which scheduling follows when given no connection.
        self.framework_transaction: Callable[[], FrameworkTransaction | None] = lambda: None
        # Likewise: makes the deferred writes of committed transactions whose process did not get to it.
        self.move_outboxes: Callable[[], None] = lambda: None
        # Likewise: what sets the framework up in an isolated run's process, and whether the app's tests are running.
        self.child_set_up: Callable[[], SetUp | None] = lambda: None
        self.under_test: Callable[[], bool] = lambda: False
        # Likewise, by hook: what checks an event's arguments where the callback takes any and passes them on.
        self.argument_checks: dict[str, Callable[[Sequence[Any], Mapping[str, Any]], None]] = {}
        # Likewise: takes the items and key= of each(), and the last finished key as JSON has it, or None at first.
        self.remaining: Callable[[Any, Function | None, Any], Remaining | None] = lambda items, key, after: None
        # Set by the test kit: each() hands over after so many items.
        self.interrupt_after: int | None = None
        # Set by the middleware: the hooks that a request may start in this process, by any route.
        self.for_requests = ALL_HOOKS
        # Set for a crontab file: what reads it again before each pass, and what is wrong with it.
        self.refresh: Callable[[], None] = lambda: None
        self.findings: Sequence[Finding] = ()
        self._plain_lock_names = False

    def require_plain_lock_names(self, required: bool) -> None:
        """Refuses the hooks, now and later, whose locks GET_LOCK cannot get as they are."""
        for hook in self.hooks.values() if required else ():
            check_plain_lock_name(hook.lock_name, hook.concurrency)
        self._plain_lock_names = required

    def add(self, name: str | None, function: Function, priority: int, policies: Mapping[str, Any]) -> None:
        name = check_name(self._default_name(function) if name is None else name, "hook name")
        hook = self.hooks.get(name) or Hook(name, lock_name=name)
        if hook.command is not None or name in self.per_host:
            raise InvalidInput(f"hook {name!r} is a command, so it cannot have a callback too")
        for policy, value in policies.items():
            if not _agree(hook.stated.get(policy, value), value):
                raise InvalidInput(f"the callbacks of hook {name!r} disagree about its {policy}: state it once")
        added = Callback(function, priority)
        if is_second_import(function, [old.function for old in hook.callbacks if old.priority == priority]):
            return
        others = [old for old in hook.callbacks if (old.function, old.priority) != (function, priority)]
        callbacks = tuple(sorted([*others, added], key=lambda callback: callback.priority))
        hook = replace(hook, callbacks=callbacks, stated={**hook.stated, **policies}, **policies)
        if hook.schedule is not None:
            hook.check_arguments((), {})
        if hook.isolate:
            require_posix(f"isolate=True (hook {name!r})", 'write isolate=os.name == "posix" to use a thread there')
        for callback in callbacks if hook.isolate else ():
            check_importable(callback.function, name)
        self._put(hook)

    def add_command(self, name: str, command: Command, policies: Mapping[str, Any], *, per_host: bool = False) -> None:
        given, per_host = check_name(name, "hook name"), check_flag(per_host, "per_host")
        require_posix(f"cron.command (hook {given!r})", "call subprocess.run in an ordinary hook")
        name = _on_this_host(given) if per_host else given
        old_names = policies.get("formerly", ()) if per_host else ()
        if old_names:
            policies = {**policies, "formerly": tuple(map(_on_this_host, old_names))}
        hook = Hook(name, command=command, per_host=per_host, stated=dict(policies), **{"lock_name": name, **policies})
        if (old := self.hooks.get(self.per_host.get(given, given)) or self.hooks.get(name)) is not None:
            alike = old.stated.keys() == policies.keys() and all(_agree(old.stated[k], policies[k]) for k in policies)
            if not (alike and (old.name, old.command) == (name, command)):  # One file may be imported twice.
                raise InvalidInput(f"there is already a hook called {given!r}: give the command another name")
        self._put(hook)
        if per_host:
            self.per_host |= dict.fromkeys((given, *old_names), name)

    def _put(self, hook: Hook) -> None:
        name = hook.name
        if self._plain_lock_names:
            check_plain_lock_name(hook.lock_name, hook.concurrency)
        for other in self.hooks.values():
            if other.lock_name == hook.lock_name and other.name != name and other.concurrency != hook.concurrency:
                raise InvalidInput(
                    f"hooks {other.name!r} and {name!r} share the lock {hook.lock_name!r}, "
                    "so they need the same concurrency"
                )
        if hook.rate_by is not None and hook.rate is None:
            raise InvalidInput(f'hook {name!r} has rate_by, so it needs a rate, such as rate="30/m"')
        self._refuse_name_clash(hook)
        self._refuse_alert_loop(hook)
        self._replace_hooks({**self.hooks, name: hook})

    def _replace_hooks(self, hooks: Mapping[str, Hook]) -> None:
        self.renamed = {old: hook.name for hook in hooks.values() for old in hook.formerly}
        self.hooks = hooks

    def _refuse_name_clash(self, hook: Hook) -> None:
        if hook.name in self.renamed:
            raise InvalidInput(f"{hook.name!r} is the former name of hook {self.renamed[hook.name]!r}: choose another")
        for old in hook.formerly:
            if old == hook.name or old in self.hooks:
                raise InvalidInput(f"hook {hook.name!r} cannot be formerly {old!r}: a hook still has that name")
            if (heir := self.renamed.get(old, hook.name)) != hook.name:
                raise InvalidInput(f"hooks {heir!r} and {hook.name!r} cannot both be formerly {old!r}")

    def _refuse_alert_loop(self, hook: Hook) -> None:
        own, alert = (hook.name, *hook.formerly), hook.on_failure
        while alert is not None and alert not in own and (other := self.hooks.get(self.renamed.get(alert, alert))):
            alert = hook.name if other.name == hook.name else other.on_failure
        if alert in own:
            raise InvalidInput(f"on_failure leads from hook {hook.name!r} back to itself, so it could fail for ever")

    def add_listener(self, status: Status, listener: Listener) -> None:
        listeners = self.listeners.setdefault(status, [])
        if not is_second_import(listener, listeners):
            listeners.append(listener)

    def _default_name(self, function: Function) -> str:
        name: str = getattr(function, "__name__", "")
        if not name.isidentifier():
            raise InvalidInput("this callback has no name of its own: write @cron.hook(name)")
        # Two modules with a cleanup() each do not mean one hook.
        for callback in self.hooks[name].callbacks if name in self.hooks else ():
            other = callback.function
            if are_copies(other, function):
                continue
            if getattr(other, "__name__", "") == name and other.__module__ != function.__module__:
                raise InvalidInput(
                    f"{other.__module__} and {function.__module__} both have a hook called {name!r}: "
                    "name each with @cron.hook(name), alike if they are meant to be one"
                )
        return name

    def remove(self, name: str, function: Function, priority: int) -> bool:
        """A hook that loses its last callback is no longer known, so its events wait."""
        hook = self.hooks.get(name)
        if hook is None:
            return False
        kept = tuple(old for old in hook.callbacks if not (old.priority == priority and old.calls(function)))
        hooks = {**self.hooks, name: replace(hook, callbacks=kept)}
        self._replace_hooks({known: value for known, value in hooks.items() if value.callbacks or value.command})
        return len(kept) < len(hook.callbacks)

    def name_of(self, hook: str | Function) -> str:
        if not callable(hook):
            if hook is None or isinstance(hook, Call):
                raise InvalidInput(
                    f"hook name must be text, not {type(hook).__name__}: pass the hook's name or its function, "
                    "without calling it. Only schedule() and then= take call(...)"
                )
            name = check_name(hook, "hook name")
            return self.per_host.get(name) or self.renamed.get(name, name)
        names = [
            known.name for known in self.hooks.values() if any(callback.calls(hook) for callback in known.callbacks)
        ]
        label = getattr(hook, "__name__", repr(hook))
        if not names:
            raise InvalidInput(f"{label} is not registered: decorate it with @cron.hook(), or pass a hook name")
        if len(names) > 1:
            raise InvalidInput(f"{label} is a callback of the hooks {names}: pass the name of one")
        return names[0]

    def dump_arguments(
        self, hook: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> tuple[Sequence[Any], tuple[str, str]]:
        """``args`` as JSON data, and both as the text to store. They must fit the hook, if it is known here."""
        known = self.hooks.get(hook)
        try:
            texts = dump_arguments(args, kwargs)
        except NotJson:
            readers = [callback.annotations for callback in known.callbacks] if known else []
            args, kwargs = plain_arguments(args, kwargs or {}, readers)
            texts = dump_arguments(args, kwargs)
        if known is not None:
            known.check_arguments(args, kwargs or {})
        return args, texts

    def add_schedule(self, name: str, interval: Duration) -> None:
        name, micros = check_name(name, "schedule name"), parse_duration(interval, "interval")
        if self.schedules.setdefault(name, micros) != micros:
            raise InvalidInput(f"the schedule {name!r} already exists with another interval")


def _on_this_host(name: str) -> str:
    return check_name(name_on_host(name, socket.gethostname()), "hook name with its host")


def _agree(stated: object, value: object) -> bool:
    if isinstance(stated, Recurrence) and isinstance(value, Recurrence):
        return stated.identity() == value.identity()
    return stated == value
