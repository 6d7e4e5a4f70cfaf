"""``export``, ``import`` and ``migrate``: commands on the store as a whole."""

import shutil
import tempfile
from typing import IO

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.choosing import warn_if_unknown
from scheduler.cli.output import Exit, fail, plural, say, warn
from scheduler.errors import InvalidInput
from scheduler.operations.transfer.exporting import export_events
from scheduler.store import migrations
from scheduler.store.backfill import Backfill


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True), default="-")
@pass_cron
def export(cron: Scheduler, file: str) -> None:
    """Write the pending events, pauses and groups as JSON, to FILE or standard output.

    Exits 1 if a corrupt event had to be left out.

    \b
    Example:
      hookcron export events.json
    """
    try:
        # FILE is opened last, so that a store which fails halfway does not cost the previous export.
        with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
            report = export_events(services_of(cron).store, spool)
            spool.seek(0)
            with click.open_file(file, "w") as out:
                shutil.copyfileobj(spool, out)
                out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise fail(f"cannot write the export: {error}") from None
    if file != "-":
        say(f"Exported {plural(report.events, 'event')} to {file}.")
    for problem in report.corrupt:
        warn(problem)
    for group, count in report.left_out:
        warn(
            f"the file lacks {plural(count, 'member')} of group {group.id} (hook {group.hook!r}), counted as failed: "
            "stop the triggers, let running jobs finish, and export again"
        )
    click.get_current_context().exit(Exit.FAILED.value if report.corrupt else Exit.OK.value)


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check the file and say what would happen.")
@pass_cron
def import_(cron: Scheduler, file: IO[bytes], dry_run: bool) -> None:
    """Add the events of an export or of WP-CLI's list, all or none. It is safe to repeat.

    \b
    Examples:
      hookcron import events.json --dry-run
      wp cron event list --format=json --fields=hook,time,args,schedule,interval | hookcron import -
    """
    try:
        from scheduler.operations.transfer.importing import import_events
    except ModuleNotFoundError as error:
        raise fail(f"import needs {error.name}: install hookcron[import]") from None
    try:
        report = import_events(services_of(cron).store, services_of(cron).registry, file, dry_run=dry_run)
    except (InvalidInput, OSError) as error:
        raise fail(f"nothing was imported: {error}") from None
    for warning in report.warnings.values():
        warn(warning)
    for hook in report.hooks:
        warn_if_unknown(cron, hook, "its events wait for a process that has")
    due = f", {report.due} of them due" if report.due else ""
    groups = f", and {plural(report.groups, 'group')}" if report.groups else ""
    say(f"{'Would import' if dry_run else 'Imported'} {plural(report.added, 'event')}{due}{groups}.")
    reasons = {"already there": report.present, "already run": report.ran, "declared in code": report.declared}
    if skipped := [f"{count} {reason}" for reason, count in reasons.items() if count]:
        say(f"{'Would skip' if dry_run else 'Skipped'} {', '.join(skipped)}.")
    if paused := [*map(repr, report.paused), *([plural(report.paused_keys, "key")] if report.paused_keys else [])]:
        say(f"{'Would pause' if dry_run else 'Paused'} {', '.join(paused)}.")


@click.command()
@click.option("--sql", is_flag=True, help="Print the statements that are needed, and change nothing.")
@pass_cron
def migrate(cron: Scheduler, sql: bool) -> None:
    """Create the store's tables, or add what this release needs. Workers can keep running.

    First use does the same, so this is for a deploy step, or for a database user with more rights than the app's.

    \b
    Example:
      hookcron migrate --sql > upgrade.sql
    """
    store = services_of(cron).store
    if sql:
        statements = migrations.pending_sql(store.database, store.tables)
        click.echo("\n".join(f"{statement};" for statement in statements) or "-- The store is up to date.")
    else:
        migrations.migrate(store.database, store.tables, lambda name: say(f"Added {name}."))
        Backfill(store).run()
        say(f"The store at {store.database.label} is up to date.")
