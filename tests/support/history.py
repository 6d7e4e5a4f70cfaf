"""A large store, made inside the database."""

from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from scheduler.app import services_of
from scheduler.domain.arguments import digest
from scheduler.domain.times import DAY, HOUR, MINUTE, SECOND
from scheduler.store.backfill import Backfill
from scheduler.store.failures import Failures
from scheduler.store.pruning import Pruning

_BATCH = 2**16
_SPAN = 30 * DAY - 2 * HOUR
_NUMBERS = sa.Table("filler_numbers", sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True, autoincrement=False))


def hook_names(hooks=20):
    return [f"hook-{number:02}" for number in range(hooks)]


def fill(cron, *, runs, events, hooks=20):
    """Add finished runs over the last 30 days, and one-off events over the next 30, to the hooks of `hook_names`.

    Of each 97 runs, two failed and one timed out. Every fourth run and event has a key, `order:` and its number.
    The runs are rolled up and reviewed, as by housekeeping, and the tables analysed.
    """
    store = services_of(cron).store
    with store.session() as session:
        now = store.now(session)
        _NUMBERS.create(session.connection)
        session.execute(_NUMBERS.insert().values(n=0))
        count = 1
        while count < min(_BATCH, max(runs, events)):
            session.execute(_NUMBERS.insert().from_select(["n"], sa.select(_NUMBERS.c.n + count)))
            count *= 2

    def shared(n):
        name_type, text = store.tables.runs.c.hook.type, sa.cast(n, sa.String(20))
        names = {number: sa.literal(name, name_type) for number, name in enumerate(hook_names(hooks))}
        return {
            "hook": sa.case(names, value=n % hooks),
            "args": sa.literal("[") + text + sa.literal("]"),
            "kwargs": "{}",
            "event_key": sa.case((n % 4 == 3, sa.literal("order:") + text)),
        }

    def run(n):
        started = sa.literal(now - _SPAN - 11 * MINUTE, sa.BigInteger) + n * (_SPAN // runs)
        return shared(n) | {
            "origin_id": -1 - n,
            "status": sa.case((n % 97 < 2, "failed"), (n % 97 == 2, "timed_out"), else_="succeeded"),
            "due_at": started - n % 7 * SECOND,
            "started_at": started,
            "finished_at": started + (n % 41 + 1) * 50_000,
            "verdict": sa.case((n % 97 < 3, "given_up"), else_="succeeded"),
            "attempt": 1,
            "missed": 0,
            "token": "0" * 32,
            "host": "web-1",
            "pid": 4242,
            "error": sa.case((n % 97 < 3, "ValueError: no such order")),
        }

    def event(n):
        return shared(n) | {
            "due_at": sa.literal(now + HOUR, sa.BigInteger) + n * (_SPAN // events),
            # SQL cannot work out a real digest, so these events are not found by their arguments.
            "digest": n * 1_000_003 + digest("filler", []) // 2,
        }

    with ThreadPoolExecutor(2 if store.dialect.is_server else 1) as pool:
        tables = (store.tables.runs, runs, run), (store.tables.events, events, event)
        list(pool.map(lambda each: _load(store, *each), tables))
    with store.session() as session:
        _NUMBERS.drop(session.connection)
        given_up = sa.select(store.tables.runs.c.id).filter_by(verdict="given_up")
        filled = given_up.where(store.tables.runs.c.origin_id < 0)
        session.execute(store.tables.failures.insert().from_select(["run_id"], filled))
    pruning = Pruning(store)
    store.write(pruning.create_shared_values)
    # As if long after, since nothing else is writing: MySQL leaves gaps between the ids of bulk inserts.
    while store.write(lambda session: pruning.run_stats.roll_up(session, now + 365 * DAY)):
        pass
    Backfill(store).run()
    Failures(store).review()


def _load(store, table, total, values_of):
    # Building an index afterwards is several times faster than adding each row to it.
    indexes = table.indexes if total > _BATCH else ()
    with store.session() as session:
        session._timeout, timeout = 3600, session._timeout
        for index in indexes:
            index.drop(session.connection)
        for start in range(0, total, _BATCH):
            values = values_of(_NUMBERS.c.n + sa.literal(start, sa.BigInteger))
            columns = [value if isinstance(value, sa.ColumnElement) else sa.literal(value) for value in values.values()]
            rows = sa.select(*columns).where(_NUMBERS.c.n < total - start).order_by(_NUMBERS.c.n)
            session.execute(table.insert().from_select(list(values), rows))
        for index in indexes:
            index.create(session.connection)
        # Left to itself, PostgreSQL would vacuum a moment later.
        analyse = {"sqlite": "ANALYZE", "postgresql": "VACUUM ANALYZE"}.get(session.connection.dialect.name)
        session.run(f"{analyse or 'ANALYZE TABLE'} {store.database.table_sql(table)}")
        session._timeout = timeout
