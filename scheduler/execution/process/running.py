"""Runs the hooks that are processes, and so can be killed: commands, and callbacks with ``isolate=True``."""

import signal
import threading
import time
from collections.abc import Sequence

from scheduler.domain.commands import Command
from scheduler.domain.settings import Settings
from scheduler.errors import ConfigurationError, InvalidInput
from scheduler.execution.process.isolation import LogReceiver, child_argv, dump_request, load_ending
from scheduler.execution.process.tree import ProcessTree, TreeEnd
from scheduler.execution.run_state import SUCCEEDED, Ending, RunState
from scheduler.system.logs import logger

_POLL_SECONDS = 0.1
_LEFTOVERS_SECONDS = 1  # How soon a run says which processes it still waits for.
_KEPT_BYTES = 32 * 1024  # of the output, at each end


class ProcessFailed(Exception):
    """Carries the reason into the log, where a callback's own exception would stand."""


def run_process(run: RunState, settings: Settings) -> Ending:
    try:
        command = run.hook.command
        ending, end = _run_isolated(run, settings) if command is None else _run_command(run, command, settings)
    except (ConfigurationError, InvalidInput) as error:
        return _failure(f"The run could not start: {error}")
    run.details["exit_code"] = end.exit_code
    return _with_stop_reason(run, ending, end)


def _run_command(run: RunState, command: Command, settings: Settings) -> tuple[Ending, TreeEnd]:
    argv = command.argv(run.event.args, run.event.kwargs)
    with ProcessTree() as tree:
        end, output = _follow(tree, run, settings, argv, command.stdin)
    if command.on_exit is not None:
        try:
            command.on_exit(output, end.exit_code)
        except Exception:
            logger.exception("the output of run %d of %r was not passed on", run.id, run.hook.name)
    return SUCCEEDED if end.returncode == 0 else _failure(f"The command {_describe_exit(end.returncode)}."), end


def _run_isolated(run: RunState, settings: Settings) -> tuple[Ending, TreeEnd]:
    told = bytearray()
    run.fenced = run.checkpointed = True  # The child may do either.
    with ProcessTree() as tree:
        pipes = tree.pipe_from(LogReceiver(run).add), tree.pipe_from(told.extend), tree.flag(run.stopping)
        end, _ = _follow(tree, run, settings, child_argv(run), dump_request(run, settings, *pipes))
    ending, got_sigterm = load_ending(bytes(told))
    if ending is None:
        early = " before its callbacks had returned" * (end.returncode >= 0)
        return _failure(f"The run's process {_describe_exit(end.returncode)}{early}."), end
    run.details |= ending.details or {}
    if ending.status == "succeeded" and got_sigterm and end.reason is None:
        ending = _failure("The run's process got a SIGTERM that hookcron did not send, and may have stopped early.")
    elif ending.status == "failed":
        ending = ending._replace(exception=ProcessFailed(ending.message))
    return ending, end


def _follow(
    tree: ProcessTree, run: RunState, settings: Settings, argv: Sequence[str], stdin: bytes
) -> tuple[TreeEnd, str]:
    """Starts the program, and returns its end and its output once no process of it is left."""
    output, guarded_until, cancelled = _Output(), _guarded_until(run), False
    command, report_at = run.hook.command, time.monotonic() + _LEFTOVERS_SECONDS
    tree.start(
        argv,
        env=None if command is None else command.environment(),
        cwd=None if command is None else command.cwd,
        detach=command is not None and command.detach,
        stdin=tree.pipe_to(stdin),
        output=tree.pipe_from(output.add),
        grace=settings.grace,
        deadline=run.deadline,
        guarded_until=guarded_until,
        keep_open=run.slots[0].liveness_descriptors,
    )
    while True:
        end = tree.wait(_POLL_SECONDS)
        if output.size:
            run.read_output = output.text
        if end is not None:
            return end, output.text()
        if tree.exited is not None and time.monotonic() >= report_at:
            report_at = time.monotonic() + max(_LEFTOVERS_SECONDS, settings.heartbeat)
            _report_leftovers(run, tree, tree.exited)
        if run.cancel_requested and not cancelled:
            cancelled = True
            tree.stop()
        if (until := _guarded_until(run)) != guarded_until:
            tree.extend_guard(guarded_until := until)


def _report_leftovers(run: RunState, tree: ProcessTree, exited: TreeEnd) -> None:
    """Health knows such a run by its having an exit code before it has ended."""
    what = run.hook.command.label if run.hook.command is not None else "The run's process"
    processes = ", ".join(tree.describe_processes()[:5]) or "a process"
    run.details["exit_code"] = exited.exit_code
    run.set_progress(0, None, f"{what} exited, and left {processes} running.")


def _guarded_until(run: RunState) -> float:
    return min(slot.guarded_until() for slot in run.slots)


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


def _with_stop_reason(run: RunState, ending: Ending, end: TreeEnd) -> Ending:
    """As in a thread, work that succeeded is not tried again, however late."""
    if end.reason is None and ending.status == "failed" and end.exit_code == 128 + signal.SIGKILL:
        return _failure(f"{ending.message} hookcron did not send it: the system may have run out of memory.")
    if end.reason is None or end.reason == "stopped":  # A cancel is recorded as such for every kind of run.
        return ending
    why = {
        "timed_out": run.timeout_message,
        "guard_lost": "The run was stopped because its guard was lost or in doubt.",
        "supervisor_killed": "The run was stopped because its supervisor was killed.",
    }[end.reason]
    ending = ending.cut_short("timed_out" if end.reason == "timed_out" else "failed", why)
    return ending._replace(exception=ProcessFailed(ending.message))


class _Output:
    """What the processes print, kept within a limit: the start and the end, and a note of what was cut."""

    def __init__(self) -> None:
        self._start = b""
        self._end = b""
        self._mutex = threading.Lock()  # Another thread reads a live run's output.
        self.size = 0

    def add(self, data: bytes) -> None:
        with self._mutex:
            self.size += len(data)
            if room := _KEPT_BYTES - len(self._start):
                self._start, data = self._start + data[:room], data[room:]
            self._end = (self._end + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def text(self) -> str:
        """A byte that is not UTF-8 becomes an escape, such as ``\\xff``."""
        with self._mutex:
            start, end, cut = self._start, self._end, self.size - len(self._start) - len(self._end)
        note = f"\n[{cut:,} bytes cut]\n".encode() if cut else b""
        return (start + note + end).decode(errors="backslashreplace")
