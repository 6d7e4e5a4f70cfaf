"""`make bench`: makes the tables and chart of docs/how-it-works/performance.md. Run it on an idle machine."""

import logging

import click

from tests.benchmarks import django_tasks, drains, following, idling, large, processes, recovery, upgrades, waking
from tests.benchmarks.measuring import STORES

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        drains.peers,
        django_tasks.tasks,
        drains.jobs,
        drains.scheduling,
        drains.shapes,
        drains.backlog,
        drains.groups,
        drains.contention,
        drains.reminders,
        following.progress,
        idling.requests,
        idling.tick,
        idling.hooks,
        large.events,
        large.bulk,
        large.history,
        large.listings,
        waking.wake,
        waking.turns,
        waking.idle,
        processes.processes,
        processes.output,
        recovery.recovery,
        recovery.takeover,
        upgrades.upgrade,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--store", "stores", multiple=True, default=STORES, type=click.Choice(STORES, case_sensitive=False))
@click.option("--rounds", default=5, show_default=True)
def main(names, stores, rounds):
    logging.getLogger("hookcron").addHandler(logging.NullHandler())
    for name in names or BENCHMARKS:
        BENCHMARKS[name](stores, rounds)


main()
