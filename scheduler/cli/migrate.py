"""``migrate``: brings the store's schema up to date."""

import click

from scheduler.app import Scheduler, services_of
from scheduler.cli.application import pass_cron
from scheduler.cli.output import say
from scheduler.store import migrations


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
        say(f"The store at {store.database.label} is up to date.")
