"""The schema's history. A released step never changes, so nothing here comes from ``schema.py`` or ``limits.py``.

To change the schema, add a line to the last step if it is unreleased, or else to a new one, and make the same change
in ``schema.py``. The last release must keep working on the result.
"""

from typing import Any

import sqlalchemy as sa

from scheduler.store.migrations.additions import AddColumn, AddIndex, Addition, AddTable, key, optional, required

SMALLINT = sa.SmallInteger()
INTEGER = sa.Integer()
BIGINT = MICROS = sa.BigInteger()
ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = (
    sa.String(191)
    .with_variant(sa.String(191, collation="C"), "postgresql")
    .with_variant(sa.VARBINARY(764), "mysql", "mariadb")
)
TEXT = sa.Text().with_variant(sa.Text(2_097_152), "mysql", "mariadb")
TOKEN = sa.String(32)
WORD = sa.String(16)
HOST = sa.String(255)

TABLE_OPTIONS: dict[str, Any] = {
    f"{database}_{option}": value
    for database in ("mysql", "mariadb")
    for option, value in (("engine", "InnoDB"), ("charset", "utf8mb4"), ("row_format", "DYNAMIC"))
}

_STEP_1: list[Addition] = [
    AddTable("schema", [key("store_id", TOKEN), required("version", INTEGER), optional("created_at", MICROS)]),
    AddTable(
        "events",
        [
            key("id", ID, autoincrement=True),
            required("hook", NAME),
            required("due_at", MICROS),
            required("args", TEXT),
            required("kwargs", TEXT),
            required("digest", BIGINT),
            optional("recurrence", TEXT),
            optional("event_key", NAME),
            required("revision", BIGINT, 0),
            required("attempt", INTEGER, 1),
            required("retry_of", BIGINT, 0),
            optional("origin_id", BIGINT),
        ],
        sqlite_autoincrement=True,
    ),
    AddIndex("events", "events_by_hook", ["hook", "due_at", "id"]),
    AddIndex("events", "events_by_time", ["due_at", "id"]),
    AddIndex("events", "events_by_digest", ["digest"]),
    AddIndex(
        "events",
        "events_by_key",
        ["hook", "event_key", "retry_of"],
        unique=True,
        sqlite_where="event_key IS NOT NULL OR retry_of != 0",
    ),
    AddTable(
        "runs",
        [
            key("id", ID, autoincrement=True),
            required("hook", NAME),
            required("origin_id", BIGINT),
            optional("event_key", NAME),
            required("args", TEXT),
            required("kwargs", TEXT),
            required("status", WORD),
            required("due_at", MICROS),
            required("started_at", MICROS),
            optional("finished_at", MICROS),
            optional("deadline_at", MICROS),
            required("attempt", INTEGER),
            required("missed", BIGINT),
            optional("retry_delay", MICROS),
            required("token", TOKEN),
            required("host", HOST),
            required("pid", INTEGER),
            optional("error", TEXT),
        ],
        sqlite_autoincrement=True,
    ),
    AddIndex("runs", "runs_by_hook", ["hook", "id"]),
    AddIndex("runs", "runs_by_status", ["status", "hook", "id"]),
    AddTable(
        "leases",
        [
            key("name", NAME),
            key("slot", INTEGER),
            required("token", TOKEN),
            required("host", HOST),
            required("pid", INTEGER),
            required("acquired_at", MICROS),
            required("heartbeat_at", MICROS),
            required("expires_at", MICROS),
            optional("suspected_at", MICROS),
            required("wanted", SMALLINT, 0),
        ],
    ),
    AddTable(
        "hooks",
        [
            key("name", NAME),
            required("paused", SMALLINT, 0),
            optional("seen_at", MICROS),
            required("lock_name", NAME),
            required("concurrency", INTEGER, 1),
            optional("declaration", TEXT),
            optional("declared_since", TEXT),
            optional("event_id", BIGINT),
            optional("last_started_at", MICROS),
        ],
    ),
    AddTable(
        "cancellations",
        [
            key("id", ID, autoincrement=True),
            required("origin_id", BIGINT),
            optional("digest", BIGINT),
            required("cancelled_at", MICROS),
        ],
    ),
    AddIndex("cancellations", "cancellations_by_origin", ["origin_id"]),
    AddTable(
        "endpoint_locks",
        [key("name", NAME), required("owner", TOKEN), required("host", HOST), required("expires_at", MICROS)],
    ),
    AddTable(
        "tallies",
        [
            key("hook", NAME),
            key("status", WORD),
            key("bucket", INTEGER),
            required("runs", BIGINT),
            required("micros", MICROS),
            required("last_id", BIGINT),
        ],
    ),
    AddTable("marks", [key("kind", WORD), key("name", NAME), required("value", BIGINT)]),
]

_STEP_2: list[Addition] = [
    AddColumn("events", required("priority", SMALLINT, 10)),
    AddColumn("events", optional("lock_name", NAME)),
    AddColumn("runs", required("priority", SMALLINT, 10)),
    AddColumn("runs", optional("lock_name", NAME)),
    AddColumn("hooks", required("rate_starts", BIGINT, 0)),
    AddColumn("hooks", optional("rate_until", MICROS)),
    AddTable("held_names", [key("name", NAME), required("token", TOKEN)]),
    AddTable("rate_starts", [key("hook", NAME), key("number", BIGINT), required("started_at", MICROS)]),
    AddIndex("events", "events_by_priority", ["hook", "priority", "due_at", "id", "lock_name"]),
    AddIndex("events", "events_by_lock_name", ["lock_name", "priority", "due_at", "id"], where="lock_name IS NOT NULL"),
    AddColumn("runs", optional("retry_of", BIGINT)),
    AddColumn("runs", optional("on_failure", NAME)),
    AddTable(
        "run_details",
        [
            key("run_id", ID),
            optional("progress", TEXT),
            optional("result", TEXT),
            optional("output", TEXT),
            optional("exit_code", INTEGER),
            optional("cancel_requested_at", MICROS),
            optional("retry_id", BIGINT),
        ],
    ),
    AddIndex("run_details", "details_by_retry", ["retry_id"]),
    AddTable("checkpoints", [key("run_id", ID), required("value", TEXT), optional("retry_id", BIGINT)]),
    AddIndex("runs", "runs_by_event", ["origin_id", "id"]),
    AddIndex("runs", "runs_by_key", ["event_key", "id"], where="event_key IS NOT NULL"),
    AddColumn("runs", optional("resolution", WORD)),
    AddTable("cancelled_events", [key("id", ID), required("event", TEXT), required("cancelled_at", MICROS)]),
]

STEPS = (_STEP_1, _STEP_2)
