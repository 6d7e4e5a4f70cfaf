"""The store's tables. Queries are built on them, and a migration adds whatever of them a database lacks.

Each migration step is one release's additions: ``since=`` marks a table's step, and ``_since`` that of a later
column or index. A step only adds, and the release before it must keep working, so a later column is optional or has
a default, and a later index is not unique. What a released step made never changes.

Instants and durations are whole microseconds; arguments and recurrences are JSON.
"""

from typing import Any, TypeVar

import sqlalchemy as sa

from scheduler.domain import limits
from scheduler.store.encoding import Encodable, Encoding, Utf8Bytes

STEPS = 3

Part = TypeVar("Part", bound=sa.schema.SchemaItem)


_MYSQL = ("mysql", "mariadb")
_NAME = sa.String(limits.NAME_LENGTH).with_variant(Utf8Bytes(), *_MYSQL)
# MySQL picks MEDIUMTEXT for this length; its TEXT ends at 64 KB.
TEXT = sa.Text().with_variant(sa.Text(2 * limits.ARGUMENT_BYTES), *_MYSQL)
ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MICROS = sa.BigInteger()
TOKEN = sa.String(32)
# On SQLite, each index that an event is left out of is a page less for its claim to write.
_KEYED_OR_RETRY = sa.text("event_key IS NOT NULL OR retry_of != 0")


def _required(name: str, kind: Any, default: int | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=None if default is None else str(default))


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _since(step: int, part: Part) -> Part:
    part.info["since"] = step
    return part


class Tables:
    def __init__(self, prefix: str, dialect: str, options: dict[str, Any], encoding: Encoding) -> None:
        self.metadata = sa.MetaData()
        exact = sa.String(limits.NAME_LENGTH, collation="C")
        name_type = _NAME.with_variant(Encodable(exact, encoding.check_name), "postgresql")
        error_type = TEXT.with_variant(Encodable(sa.Text(), encoding.storable), "postgresql")
        host = Encodable(sa.String(255), lambda text: encoding.storable(text)[:255])
        host_type = sa.String(255).with_variant(host, "postgresql")

        def table(name: str, *parts: Any, since: int = 1, **more: Any) -> sa.Table:
            return _since(since, sa.Table(prefix + name, self.metadata, *parts, **options, **more))

        def index(name: str, *columns: str, **more: Any) -> sa.Index:
            return sa.Index(prefix + name, *columns, **more)

        def only_with(column: str) -> dict[str, Any]:
            """For the dialect in use alone, since SQLAlchemy imports each one that an option names."""
            return {} if dialect in _MYSQL else {f"{dialect}_where": sa.text(f"{column} IS NOT NULL")}

        self.schema = table(
            "schema", _key("store_id", TOKEN), _required("version", sa.Integer), sa.Column("created_at", MICROS)
        )
        self.events = table(
            "events",
            sa.Column("id", ID, primary_key=True),
            _required("hook", name_type),
            _required("due_at", MICROS),
            _required("args", TEXT),
            _required("kwargs", TEXT),
            _required("digest", sa.BigInteger),  # of hook and args
            sa.Column("recurrence", TEXT),
            sa.Column("event_key", name_type),
            _required("revision", sa.BigInteger, 0),  # raised by every change, so a claim can tell
            _required("attempt", sa.Integer, 1),
            _required("retry_of", sa.BigInteger, 0),  # a run's id; not NULL, since the key's index holds it
            sa.Column("origin_id", sa.BigInteger),  # for a retry, the event that was first claimed
            _since(2, _required("priority", sa.SmallInteger, 10)),
            _since(2, sa.Column("lock_name", name_type)),
            _since(3, sa.Column("carried", TEXT)),  # JSON: the values of cron.carry
            _since(3, sa.Column("created_at", MICROS)),  # with a key: what max_delay counts from
            _since(3, sa.Column("planned_at", MICROS)),  # when hookcron worked due_at out; NULL if the user gave it
            _since(3, sa.Column("earlier", TEXT)),  # JSON: recurrences that were replaced while they were due
            _since(3, sa.Column("group_id", sa.BigInteger)),  # one of the groups that it is a member of
            # Of an occurrence that waits for its next attempt:
            _since(3, sa.Column("waits", sa.String(16))),  # as a retry, a snooze, a hand-over or by hand
            _since(3, sa.Column("occurrence_id", sa.BigInteger)),
            _since(3, sa.Column("scheduled_for", MICROS)),
            _since(3, _required("missed", sa.BigInteger, 0)),
            _since(3, _required("by_hand", sa.SmallInteger, 0)),  # Somebody asked for it, or for an earlier attempt.
            _since(3, index("events_by_origin", "origin_id", **only_with("origin_id"))),
            index("events_by_hook", "hook", "due_at", "id"),
            index("events_by_time", "due_at", "id"),
            index("events_by_digest", "digest"),
            index("events_by_key", "hook", "event_key", "retry_of", unique=True, sqlite_where=_KEYED_OR_RETRY),
            _since(2, index("events_by_priority", "hook", "priority", "due_at", "id", "lock_name")),
            _since(2, index("events_by_lock_name", "lock_name", "priority", "due_at", "id", **only_with("lock_name"))),
            sqlite_autoincrement=True,
        )
        self.runs = table(
            "runs",
            sa.Column("id", ID, primary_key=True),
            _required("hook", name_type),
            _required("origin_id", sa.BigInteger),
            sa.Column("event_key", name_type),
            _required("args", TEXT),
            _required("kwargs", TEXT),
            _required("status", sa.String(16)),
            _required("due_at", MICROS),
            _required("started_at", MICROS),
            sa.Column("finished_at", MICROS),  # NULL while the callback lives, even past its timeout
            sa.Column("deadline_at", MICROS),
            _required("attempt", sa.Integer),
            _required("missed", sa.BigInteger),
            sa.Column("retry_delay", MICROS),  # kept here for a sweeper that does not know the hook
            _required("token", TOKEN),
            _required("host", host_type),
            _required("pid", sa.Integer),
            sa.Column("error", error_type),
            _since(2, _required("priority", sa.SmallInteger, 10)),
            _since(2, sa.Column("lock_name", name_type)),
            _since(2, sa.Column("retry_of", sa.BigInteger)),  # as on its event
            _since(2, sa.Column("on_failure", name_type)),  # for a sweeper too; NULL once that hook is scheduled
            _since(2, sa.Column("resolution", sa.String(16))),  # of a failure: retried, dismissed or superseded
            _since(3, sa.Column("carried", TEXT)),
            _since(3, sa.Column("occurrence_id", sa.BigInteger)),  # its first run's id; NULL on that run itself
            _since(3, sa.Column("scheduled_for", MICROS)),
            _since(3, _required("by_hand", sa.SmallInteger, 0)),
            _since(3, sa.Column("verdict", sa.String(16))),  # what its end meant for the occurrence
            _since(3, index("runs_by_occurrence", "occurrence_id", "id", **only_with("occurrence_id"))),
            _since(2, index("runs_by_event", "origin_id", "id")),
            _since(2, index("runs_by_key", "event_key", "id", **only_with("event_key"))),
            index("runs_by_hook", "hook", "id"),
            index("runs_by_status", "status", "hook", "id"),
            sqlite_autoincrement=True,
        )
        self.run_details = table(
            "run_details",
            _key("run_id", ID),
            sa.Column("progress", TEXT),
            sa.Column("result", TEXT),
            sa.Column("output", TEXT),
            sa.Column("exit_code", sa.Integer),
            sa.Column("cancel_requested_at", MICROS),
            _since(3, sa.Column("reported_at", MICROS)),  # when the progress or output last changed, while it ran
            sa.Column("retry_id", sa.BigInteger),  # the event that retries the run
            index("details_by_retry", "retry_id"),
            since=2,
        )
        self.checkpoints = table(
            "checkpoints", _key("run_id", ID), _required("value", TEXT), sa.Column("retry_id", sa.BigInteger), since=2
        )
        self.failures = table("failures", _key("run_id", ID), since=3)  # given up, and not yet dealt with
        self.paused_keys = table("paused_keys", _key("hook", name_type), _key("event_key", name_type), since=3)
        self.groups = table(
            "groups",
            sa.Column("id", ID, primary_key=True),
            _required("hook", name_type),
            _required("summary", TEXT),  # JSON: the event that follows its members
            _required("created_at", MICROS),
            _required("total", sa.BigInteger, 0),
            # Until it has ended, these count only members that ended before it was imported.
            *(_required(ending, sa.BigInteger, 0) for ending in ("succeeded", "failed", "cancelled", "expired")),
            sa.Column("waits_for", sa.BigInteger),  # a member that was open at the last look
            sa.Column("ended_at", MICROS),
            sa.Column("summary_id", sa.BigInteger),
            index("groups_by_summary", "summary_id"),
            sqlite_autoincrement=True,
            since=3,
        )
        self.members = table(  # of the groups that have not ended
            "members",
            _key("group_id", sa.BigInteger),
            _key("event_id", sa.BigInteger),
            index("members_by_event", "event_id"),
            since=3,
        )
        self.leases = table(
            "leases",
            _key("name", name_type),
            _key("slot", sa.Integer),
            _required("token", TOKEN),
            _required("host", host_type),
            _required("pid", sa.Integer),
            _required("acquired_at", MICROS),
            _required("heartbeat_at", MICROS),
            _required("expires_at", MICROS),
            sa.Column("suspected_at", MICROS),
            _required("wanted", sa.SmallInteger, 0),
            _since(3, sa.Column("lock_kind", sa.String(limits.NAME_LENGTH))),  # this and grace: the holder's settings
            _since(3, sa.Column("grace", MICROS)),
            _since(3, sa.Column("stopping", TEXT)),  # why the holder's process is ending, for its runs' errors
        )
        self.hooks = table(
            "hooks",
            _key("name", name_type),
            _required("paused", sa.SmallInteger, 0),
            sa.Column("seen_at", MICROS),  # the last pass of a process that knows the hook
            _required("lock_name", name_type),
            _required("concurrency", sa.Integer, 1),
            sa.Column("declaration", TEXT),
            sa.Column("declared_since", TEXT),  # JSON: when each recent declaration was first seen
            sa.Column("event_id", sa.BigInteger),  # the declared event
            sa.Column("last_started_at", MICROS),  # of an earlier declared event
            _since(3, _required("catch_up", sa.SmallInteger, 0)),  # for a process that does not know the hook
            _since(3, sa.Column("renamed_to", name_type)),
            _since(2, _required("rate_starts", sa.BigInteger, 0)),  # starts counted so far
            _since(2, sa.Column("rate_until", MICROS)),  # no start before then
            _since(3, sa.Column("keep_runs", MICROS)),  # as a process that has the hook asks
            _since(3, sa.Column("keep_runs_at", MICROS)),  # when one last asked for that
        )
        self.held_names = table(  # by runs in progress
            "held_names", _key("name", name_type), _required("token", TOKEN), since=2
        )
        self.rate_starts = table(
            "rate_starts",
            _key("hook", name_type),
            _key("number", sa.BigInteger),
            _required("started_at", MICROS),
            since=2,
        )
        self.name_rates = table(  # for rate_by="lock_name"
            "name_rates",
            _key("hook", name_type),
            _key("lock_name", name_type),  # empty for the events that have none
            _required("starts", TEXT),  # JSON: the latest starts' times, each with how many there were
            _required("rate_until", MICROS),
            _required("expires_at", MICROS),  # when none of them counts any more
            index("name_rates_by_expiry", "expires_at"),
            since=3,
        )
        self.cancellations = table(
            "cancellations",
            sa.Column("id", ID, primary_key=True),
            _required("origin_id", sa.BigInteger),
            sa.Column("digest", sa.BigInteger),  # if only these arguments were cancelled
            _required("cancelled_at", MICROS),
            index("cancellations_by_origin", "origin_id"),
        )
        self.cancelled_events = table(  # kept for a while, for the dashboard's Undo
            "cancelled_events", _key("id", ID), _required("event", TEXT), _required("cancelled_at", MICROS), since=2
        )
        self.answers = table(  # of the dashboard, to the presses of the last day
            "answers", _key("request", TOKEN), sa.Column("answer", TEXT), _required("asked_at", MICROS), since=3
        )
        self.endpoint_locks = table(
            "endpoint_locks",
            _key("name", name_type),
            _required("owner", TOKEN),
            _required("host", host_type),
            _required("expires_at", MICROS),
        )
        self.tallies = table(
            "tallies",
            _key("hook", name_type),
            _key("status", sa.String(16)),
            _key("bucket", sa.Integer),  # of durations
            _required("runs", sa.BigInteger),
            _required("micros", MICROS),
            _required("last_id", sa.BigInteger),
        )
        self.marks = table(
            "marks", _key("kind", sa.String(16)), _key("name", name_type), _required("value", sa.BigInteger)
        )
