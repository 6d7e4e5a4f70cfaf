"""The process of the ``hookcron`` command."""

import gc

from scheduler.cli import main


def start() -> None:
    # Python would search our imports for garbage at exit, which is a sixth of an idle tick.
    # The app is imported later, so its objects are still finalized.
    gc.freeze()
    main(prog_name="hookcron")


if __name__ == "__main__":
    start()
