"""Does the duty of process 1 in a container that has no init: it inherits every orphan, and must reap them."""

import os
import signal
import sys

_FROM_TERMINAL = 0x80  # SI_KERNEL


def run_under_init() -> None:
    """In process 1, forks and returns only in the child. Reaping in one process would take callbacks' exit statuses."""
    if os.getpid() != 1:
        return
    passed_on = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed_on, signal.SIGCHLD})
    sys.stdout.flush()
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    for number in passed_on:  # For one that goes to a thread which the app has started.
        signal.signal(number, lambda number, frame: os.kill(child, number))
    while True:
        got = signal.sigtimedwait({*passed_on, signal.SIGCHLD}, 1)
        if got is not None and got.si_signo in passed_on and got.si_code != _FROM_TERMINAL:  # The child got that too.
            os.kill(child, got.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
