"""Starts many processes on one piece of code at the same moment."""

import json

_LAUNCH = """
import multiprocessing, json, os, scheduler, sys
forking = multiprocessing.get_context("fork")  # One import for all, which keeps the test quick.
url, path, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
barrier = forking.Barrier(count)
scheduler.Scheduler(url)  # It only imports the driver.

def racer(number):
    record = os.open(path, os.O_WRONLY | os.O_APPEND)
    barrier.wait()
    main(url, number, lambda *what: os.write(record, json.dumps(what).encode() + b"\\n"))

racers = [forking.Process(target=racer, args=[number]) for number in range(count)]
[process.start() for process in racers]
[process.join() for process in racers]
sys.exit(any(process.exitcode for process in racers))
"""


def race(spawn, folder, source, url, *, processes):
    """Runs the source's `main(url, number, note)` in each. Returns what they noted, in the order of noting."""
    script, record = folder / "racers.py", folder / "record"
    script.write_text(source + _LAUNCH)
    record.write_text("")
    launcher = spawn(["python", str(script), url, str(record), str(processes)])
    assert (launcher.wait(170), launcher.output()) == (0, "")
    return [json.loads(line) for line in record.read_text().splitlines()]
