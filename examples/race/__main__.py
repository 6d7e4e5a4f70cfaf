"""Sets a site up in a temporary folder, holds the race, and exits 1 unless all went right."""

import os
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from examples.race import journal
from examples.race.report import report
from examples.race.triggers import SERVER, TICKERS, WORKERS, racing

SECONDS = 10
TIMEOUT_SECONDS = 60
WAVES, ORDERS_PER_WAVE = 8, 5
SUBSCRIBERS = 6


def main():
    console = Console(markup=False, highlight=False)
    console.print(
        f"{WORKERS} {SERVER} workers and {TICKERS} loops of `hookcron tick` race for {SECONDS} s, on SQLite.\n"
    )
    with tempfile.TemporaryDirectory(prefix="hookcron-race-") as name:
        folder = Path(name)
        configure(folder)
        # Only now, as they read the environment.
        from examples.race.site import cron
        from jobs import seed

        seed(subscribers=0)
        cron.pause("customers_sync_all")  # It starts runs that are meant to overlap.
        with (folder / "log").open("a") as log, racing(log) as tally:
            problems = give_work(cron)
        runs = cron.runs(limit=None)
        cron.close()
        if (sent := len(list(folder.glob("mail/new/*")))) != SUBSCRIBERS:
            problems.append(f"{SUBSCRIBERS} subscribers were sent {sent} messages")
        status = report(console, tally, journal.read(folder / "journal"), runs, problems)
        if status:
            print((folder / "log").read_text()[-4000:], file=sys.stderr)
        return status


def configure(folder):
    # Whatever these point at in this shell, such as a real database or mail server, is left alone.
    for name in [name for name in os.environ if name.startswith(("HOOKCRON_", "SITE_"))]:
        del os.environ[name]
    os.environ.update(
        HOOKCRON_URL=f"sqlite:///{folder}/site.db",
        SITE_MAILDIR=str(folder / "mail"),
        SITE_SUBSCRIBERS_CSV=str(folder / "subscribers.csv"),
        RACE_JOURNAL=str(folder / "journal"),
        XDG_RUNTIME_DIR=str(folder),  # For gunicorn's control socket.
    )
    (folder / "journal").touch()
    (folder / "subscribers.csv").write_text("email\n" + "".join(f"reader{n}@example.com\n" for n in range(SUBSCRIBERS)))


def give_work(cron):
    """Returns what did not run in time."""
    began = time.monotonic()

    def ran(hook, count=1):
        while len(cron.runs(hook, status="succeeded")) < count:
            if time.monotonic() > began + TIMEOUT_SECONDS:
                return False
            time.sleep(0.2)
        return True

    orders = WAVES * ORDERS_PER_WAVE
    cron.schedule_many("order_remind", [{"args": [n], "delay": 1 + n // ORDERS_PER_WAVE} for n in range(orders)])
    if ran("site_i18n_resync_batch") and ran("subscribers_import"):
        cron.schedule("newsletter")  # It needs their texts and readers.
    time.sleep(max(0, began + SECONDS - time.monotonic()))
    expected = {"site_i18n_resync_batch": 1, "subscribers_import": 1, "newsletter": 1, "order_remind": orders}
    return [f"{hook} did not do its work in time" for hook, count in expected.items() if not ran(hook, count)]


if __name__ == "__main__":
    sys.exit(main())
