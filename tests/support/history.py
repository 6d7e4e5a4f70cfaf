"""A large store, made in the database by doubling."""

import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.arguments import digest
from scheduler.store.pruning import Pruning
from scheduler.times import DAY, HOUR, MINUTE, SECOND


def hook_names(hooks=20):
    return [f"hook-{number:02}" for number in range(hooks)]


def fill(cron, *, runs, events, hooks=20):
    """Add finished runs over the last 30 days, and one-off events over the next 30, to the hooks of `hook_names`.

    Of each 97 runs, two failed and one timed out. They are rolled up, and the tables analysed.
    """
    store, names = services_of(cron).store, hook_names(hooks)
    numbers = sa.Table("filler_numbers", sa.MetaData(), sa.Column("n", sa.BigInteger, nullable=False))
    n = numbers.c.n
    hook = sa.case(*((n % hooks == i, sa.literal(name, store.tables.runs.c.hook.type)) for i, name in enumerate(names)))
    args = sa.literal("[") + sa.cast(n, sa.String(20)) + sa.literal("]")
    with store.session() as session:
        now = store.now(session)
        session._patience = 3600
        numbers.create(session.connection)
        session.execute(numbers.insert().values(n=0))
        count = 1
        while count < max(runs, events):
            session.execute(numbers.insert().from_select(["n"], sa.select(n + count)))
            count *= 2

        def copy(table, total, **values):
            columns = [value if isinstance(value, sa.ColumnElement) else sa.literal(value) for value in values.values()]
            for start in range(0, total, 100_000):
                rows = sa.select(*columns).where(n >= start, n < min(total, start + 100_000)).order_by(n)
                session.execute(table.insert().from_select(list(values), rows))

        span = 30 * DAY - 2 * HOUR
        started = sa.literal(now - span - 11 * MINUTE, sa.BigInteger) + n * (span // max(runs, 1))
        status = sa.case((n % 97 < 2, "failed"), (n % 97 == 2, "timed_out"), else_="succeeded")
        copy(
            store.tables.runs,
            runs,
            hook=hook,
            origin_id=-1 - n,
            args=args,
            kwargs="{}",
            status=status,
            due_at=started - n % 7 * SECOND,
            started_at=started,
            finished_at=started + (n % 41 + 1) * 50_000,
            attempt=1,
            missed=0,
            token="0" * 32,
            host="web-1",
            pid=4242,
            error=sa.case((n % 97 < 3, "ValueError: no such order")),
        )
        due = sa.literal(now + HOUR, sa.BigInteger) + n * (span // max(events, 1))
        # SQL cannot work out a real digest, so these events are not found by their arguments.
        spread = n * 1_000_003 + digest("filler", []) // 2
        copy(store.tables.events, events, hook=hook, due_at=due, args=args, kwargs="{}", digest=spread)
        numbers.drop(session.connection)
        analyse = "ANALYZE TABLE" if "mysql" in store.dialect.names else "ANALYZE"
        for table in (store.tables.runs, store.tables.events):
            session.run(f"{analyse} {store.database.table_sql(table)}")
    pruning = Pruning(store)
    store.write(pruning.add_marks)
    # As if long after, since nothing else is writing: MySQL leaves gaps between the ids of bulk inserts.
    while store.write(lambda session: pruning.tallies.roll_up(session, now + 365 * DAY)):
        pass
