"""The runner for hooks that are processes, and so can be killed: commands, and callbacks with ``isolate=True``."""

import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from scheduler.domain.commands import Command
from scheduler.domain.model import Status
from scheduler.domain.registry import Hook, Registry
from scheduler.domain.settings import Settings
from scheduler.domain.times import describe_duration
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.execution.bounded_output import BoundedOutput
from scheduler.execution.current_run import CurrentRun
from scheduler.execution.forwarded_logs import LogReceiver
from scheduler.execution.isolation import child_argv, dump_request, load_ending
from scheduler.execution.runner import SUCCEEDED, Ending, Runner
from scheduler.system.logs import logger

if TYPE_CHECKING:
    from scheduler.execution.process.process_tree import ProcessTree, TreeEnd

_POLL_SECONDS = 0.1


class ProcessFailed(Exception):
    """Carries the reason into the log, where a callback's own exception would stand."""


class ProcessRunner:
    def __init__(self, settings: Settings, registry: Registry, in_thread: Runner) -> None:
        """``in_thread`` runs the hooks that need no process."""
        self._settings = settings
        self._registry = registry
        self._in_thread = in_thread

    def run(self, hook: Hook, run: CurrentRun, on_stuck: Callable[[], None]) -> Ending:
        # Under test, a child process would see neither the test's database nor its mocks.
        if hook.command is None and (not hook.isolate or self._registry.under_test()):
            return self._in_thread.run(hook, run, on_stuck)
        try:
            return self._isolate(hook, run) if hook.command is None else self._run_command(hook, hook.command, run)
        except (ConfigurationError, InvalidInput) as error:
            return _failure(f"The run could not start: {error}")

    def _run_command(self, hook: Hook, command: Command, run: CurrentRun) -> Ending:
        argv = command.argv(run.args, run.kwargs)
        with _new_tree() as tree:
            end, output = self._follow(tree, run, argv, command.stdin, command.environment(), command.cwd)
        if command.on_exit is not None:
            try:
                command.on_exit(output, end.exit_code)
            except Exception:
                logger.exception("the output of run %d of %r was not passed on", run.id, run.hook)
        ending = SUCCEEDED if end.returncode == 0 else _failure(f"The command {_describe_exit(end.returncode)}.")
        return _with_stop_reason(ending, hook, end)._replace(output=output or None, exit_code=end.exit_code)

    def _isolate(self, hook: Hook, run: CurrentRun) -> Ending:
        told = bytearray()
        run._fenced = run._checkpointed = True  # The child may do either.
        with _new_tree() as tree:
            pipes = tree.pipe_from(LogReceiver(run).add), tree.pipe_from(told.extend)
            request = dump_request(self._registry, self._settings, hook, run, *pipes)
            end, output = self._follow(tree, run, child_argv(run), request)
        ending, got_sigterm = load_ending(bytes(told))
        if ending is None:
            early = " before its callbacks had returned" * (end.returncode >= 0)
            ending = _failure(f"The run's process {_describe_exit(end.returncode)}{early}.")
        elif ending.status == "succeeded" and got_sigterm and end.reason is None:
            ending = _failure("The run's process got a SIGTERM that hookcron did not send, and may have stopped early.")
        elif ending.status == "failed":
            ending = ending._replace(exception=ProcessFailed(ending.message))
        return _with_stop_reason(ending, hook, end)._replace(output=output or None, exit_code=end.exit_code)

    def _follow(
        self,
        tree: "ProcessTree",
        run: CurrentRun,
        argv: Sequence[str],
        stdin: bytes,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> tuple["TreeEnd", str]:
        """Starts the program, and returns its end and its output once no process of it is left."""
        output, guarded_until = BoundedOutput(), _guarded_until(run)
        tree.start(
            argv,
            env=env,
            cwd=cwd,
            stdin=tree.pipe_to(stdin),
            output=tree.pipe_from(output.add),
            grace=self._settings.grace,
            deadline=run._deadline,
            guarded_until=guarded_until,
            keep_open=run._slots[0].liveness_descriptors,
        )
        published = stopping = False
        while (end := tree.wait(_POLL_SECONDS)) is None:
            if output.size and not published:
                published = True
                run._publish_output(output.text)
            if run._cancel_requested and not stopping:
                stopping = True
                tree.stop()
            if (until := _guarded_until(run)) != guarded_until:
                tree.extend_guard(guarded_until := until)
        return end, output.text()


def _new_tree() -> "ProcessTree":
    from scheduler.execution.process.process_tree import ProcessTree

    return ProcessTree()


def _guarded_until(run: CurrentRun) -> float:
    return min(slot.guarded_until() for slot in run._slots)


def _failure(message: str) -> Ending:
    return Ending("failed", message, ProcessFailed(message), may_retry=True)


def _describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by {_signal_name(-returncode)}"
    if returncode - 128 in list(signal.Signals):
        return f"exited with status {returncode}, which is how a shell reports {_signal_name(returncode - 128)}"
    return f"exited with status {returncode}"


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _with_stop_reason(ending: Ending, hook: Hook, end: "TreeEnd") -> Ending:
    """As in a thread, work that succeeded is not tried again, however late."""
    if end.reason is None and ending.status == "failed" and end.exit_code == 128 + signal.SIGKILL:
        return _failure(f"{ending.message} hookcron did not send it: the system may have run out of memory.")
    if end.reason is None or end.reason == "stopped":  # A cancel is recorded as such for every runner.
        return ending
    why = {
        "timed_out": f"The run passed its timeout of {describe_duration(hook.timeout or 0)}.",
        "guard_lost": "The run was stopped because its guard was lost or in doubt.",
        "supervisor_killed": "The run was stopped because its supervisor was killed.",
    }[end.reason]
    message = "\n".join(filter(None, [why, ending.message]))
    status: Status = "timed_out" if end.reason == "timed_out" else "failed"
    return ending._replace(status=status, message=message, exception=ProcessFailed(message))
