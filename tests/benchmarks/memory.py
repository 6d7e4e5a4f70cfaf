"""As a script: runs the hookcron command, then prints its peak memory."""

import re
from pathlib import Path


def peak_megabytes():
    # getrusage would count what the parent process had at the fork.
    return round(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)


if __name__ == "__main__":
    from scheduler.cli import main

    main(standalone_mode=False)
    print(peak_megabytes())
