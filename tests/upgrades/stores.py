"""Plain SQL on a store, which must not open it as a Scheduler would: that would migrate it."""

import time

import sqlalchemy as sa


def connect(url, **options):
    return sa.create_engine(url, poolclass=sa.NullPool, **options).connect()


def execute(url, *statements):
    """Returns the rows of the last one, if it has any."""
    with connect(url, isolation_level="AUTOCOMMIT") as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return result.all() if result.returns_rows else None


def describe_schema(url):
    """Each table's columns, key, indexes and options. The order of columns is left out: no query depends on it."""
    with connect(url) as connection:
        inspector = sa.inspect(connection)

        def text(value):
            if isinstance(value, dict):
                return {key: text(item) for key, item in value.items()}
            return str(value.compile(dialect=connection.dialect) if hasattr(value, "compile") else value)

        schema = {
            table: {
                "columns": {column["name"]: text(column) for column in inspector.get_columns(table)},
                "key": inspector.get_pk_constraint(table),
                "indexes": {index["name"]: text(index) for index in inspector.get_indexes(table)},
            }
            for table in inspector.get_table_names()
        }
        for table, parts in schema.items():
            if connection.dialect.name == "sqlite":
                source = connection.scalar(sa.text("SELECT sql FROM sqlite_master WHERE name = :t"), {"t": table})
                parts["reuses ids"] = "AUTOINCREMENT" not in source
            elif connection.dialect.name == "postgresql":
                invalid = "SELECT count(*) FROM pg_index WHERE indrelid = to_regclass(:t) AND NOT indisvalid"
                parts["invalid indexes"] = connection.scalar(sa.text(invalid), {"t": table})
            else:
                parts["options"] = inspector.get_table_options(table)
        return schema


def steps_of(url):
    """How many migration steps the store records. Release 1 recorded none."""
    return max((steps for (steps,) in execute(url, "SELECT value FROM hookcron_marks WHERE name = 'steps'")), default=1)


def add_rows(url, count):
    """That many future events and finished runs of twenty hooks, in release 1's columns, made by doubling."""
    now = time.time_ns() // 1000
    events = "hookcron_events (hook, due_at, args, kwargs, digest)"
    runs = (
        "hookcron_runs (hook, origin_id, args, kwargs, status, due_at, started_at, finished_at, attempt, missed, "
        "token, host, pid)"
    )
    run = f"'[]', '{{}}', 'succeeded', {now}, {now}, {now}, 1, 0, '{'0' * 32}', 'web-1', 1"
    statements, made = [], 20
    for n in range(made):
        statements.append(f"INSERT INTO {events} VALUES ('filler-{n}', {now + 10**11 + n}, '[]', '{{}}', {n})")
        statements.append(f"INSERT INTO {runs} VALUES ('filler-{n}', -1, {run})")
    while made < count:
        more = min(made, count - made, 100_000)
        first = f"ORDER BY id LIMIT {more}"
        event = f"hook, due_at + {made}, args, kwargs, digest + {made}"
        statements.append(f"INSERT INTO {events} SELECT {event} FROM hookcron_events {first}")
        statements.append(f"INSERT INTO {runs} SELECT hook, -1, {run} FROM hookcron_runs {first}")
        made += more
    execute(url, *statements)


def add_failures(url):
    """Turns two in each hundred of those runs into a failure and its failed retry, as release 2 records them."""
    failed = "UPDATE hookcron_runs SET status = 'failed', error = 'OSError'"
    execute(
        url,
        f"{failed}, origin_id = -id, retry_delay = 1000000 WHERE id % 100 = 20",
        f"{failed}, origin_id = 20 - id, attempt = 2, retry_of = id - 20 WHERE id % 100 = 40",  # The same hook's.
    )
