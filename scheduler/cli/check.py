"""``check``: health, for people and for monitors."""

import atexit
import gc
import json

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.output import Exit, plural, printable
from scheduler.domain.model import Health
from scheduler.operations.health import UNREACHABLE, check_health, report


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    help="The form of the report.",
)
@pass_cron
def check(cron: Scheduler, form: str) -> None:
    """Report what is late, stuck or failing, and prove that the store and the lock work.

    It changes nothing and runs no job. Exits 0 if there are at most warnings, 1 for errors, and 3 if the store
    or the lock is out of reach.

    \b
    Example:
      hookcron check --format json
    """
    # Python's last search for garbage takes longer than the check, and no job has run that could have left any.
    atexit.register(gc.freeze)
    services = services_of(cron)
    health = check_health(services.store, services.registry, services.settings, probe=services.lock)
    if form == "json":
        click.echo(json.dumps(report(health)))
    else:
        _show(health, services_of(cron).store.database.label)
    unreachable = any(finding.kind in UNREACHABLE for finding in health.findings)
    click.get_current_context().exit(int(Exit.UNAVAILABLE if unreachable else Exit.OK if health.ok else Exit.FAILED))


def _show(health: Health, store: str) -> None:
    """The first line is the overall status, which is all that some monitors keep."""
    severities = [finding.severity for finding in health.findings]
    counts = [plural(n, name) for name in ("error", "warning") if (n := severities.count(name))]
    if health.ok:
        click.echo(f"OK: the store at {store} and the lock work; {counts[0] if counts else 'nothing to report'}.")
    else:
        click.echo(f"NOT OK: {' and '.join(counts)} in the store at {store}.")
    for finding in health.findings:
        label = click.style(finding.severity, fg="red" if finding.severity == "error" else "yellow", bold=True)
        subject = finding.kind if finding.hook is None else f"{finding.kind}, hook {finding.hook!r}"
        click.echo(f"\n{label}: {subject}\n  {printable(finding.message)}\n  {printable(finding.advice)}")
