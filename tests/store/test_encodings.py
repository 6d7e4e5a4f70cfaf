"""Stores in PostgreSQL databases whose encoding is not UTF-8."""

import pytest
import sqlalchemy as sa
from werkzeug.test import Client

from scheduler import InvalidInput
from scheduler.web import create_app

TEXT = "é ’ ж 日 😀"  # noqa: RUF001
# Every server encoding of PostgreSQL's.
ENCODINGS = [
    *(f"LATIN{number}" for number in range(1, 11)),
    *(f"ISO_8859_{number}" for number in range(5, 9)),
    *(f"WIN{number}" for number in (866, 874, *range(1250, 1259))),
    *(f"EUC_{name}" for name in ("CN", "JP", "JIS_2004", "KR", "TW")),
    *("KOI8R", "KOI8U", "SQL_ASCII", "MULE_INTERNAL"),
]


@pytest.fixture
def database_in(make_database, postgresql):
    def make(encoding, driver="psycopg", **query):
        url = sa.make_url(make_database("postgresql"))
        postgresql.drop_database(url)
        postgresql.admin(
            f"CREATE DATABASE {url.database} OWNER {url.username} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"
        )
        return url.set(drivername=f"postgresql+{driver}", query=query).render_as_string(hide_password=False)

    return make


def recorded_error(cron, text=TEXT, key=None):
    @cron.hook("job")
    def job(text):
        raise ValueError(text)

    cron.schedule_many(job, [{"args": [text], "key": key}, {"args": [text]}])
    assert cron.run_due().errors == ()
    last, first = cron.runs()
    assert (first.status, last.status, first.args, first.key) == ("failed", "failed", [text], key)
    return last.error.rpartition("ValueError: ")[2]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_failure_is_recorded_in_every_encoding(make_cron, database_in, encoding):
    error = recorded_error(make_cron(database_in(encoding)))
    assert error.encode("ascii", "backslashreplace") == TEXT.encode("ascii", "backslashreplace")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize(
    ("encoding", "query", "stored"),
    [
        ("LATIN1", {}, r"é \u2019 \u0436 \u65e5 \U0001f600"),
        ("LATIN1", {"client_encoding": "utf8"}, r"é \u2019 \u0436 \u65e5 \U0001f600"),
        ("SQL_ASCII", {}, TEXT),
        ("SQL_ASCII", {"client_encoding": "latin1"}, r"é \u2019 \u0436 \u65e5 \U0001f600"),
        ("UTF8", {"client_encoding": "latin1"}, TEXT),
        ("WIN1252", {}, r"é ’ \u0436 \u65e5 \U0001f600"),  # noqa: RUF001
        ("EUC_JP", {"client_encoding": "utf8"}, r"\xe9 \u2019 \u0436 \u65e5 \U0001f600"),
    ],
)
def test_text_is_kept_where_the_encoding_has_it(make_cron, database_in, encoding, query, stored, driver):
    assert recorded_error(make_cron(database_in(encoding, driver, **query)), key="café") == stored


@pytest.mark.parametrize("query", [{}, {"client_encoding": "utf8"}])
def test_a_name_that_cannot_be_stored_is_refused_and_the_callers_transaction_goes_on(make_cron, database_in, query):
    url = database_in("LATIN1", **query)
    cron = make_cron(url)
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as caller:
        cron.schedule("kept", connection=caller)
        for attempt in (
            lambda: cron.schedule("ж"),
            lambda: cron.schedule("job", key="ж", connection=caller),
            lambda: cron.schedule_many("job", [{}] * 1000 + [{"key": "ж"}], connection=caller),
            lambda: cron.cancel("ж", connection=caller),
            lambda: cron.pause("ж"),
            lambda: cron.lock("ж").__enter__(),
        ):
            with pytest.raises(InvalidInput, match=r"'ж'.*LATIN1"):
                attempt()
    assert [event.hook for event in cron.events()] == ["kept"]


def test_a_pass_names_a_registered_hook_that_cannot_be_stored(make_cron, database_in):
    cron = make_cron(database_in("LATIN1"))
    cron.hook("ж", every="hourly")(lambda: None)
    with pytest.raises(InvalidInput, match=r"'ж'.*LATIN1"):
        cron.run_due()


def test_in_sql_ascii_a_names_limit_counts_bytes(make_cron, database_in):
    with pytest.raises(InvalidInput, match="300 bytes"):
        make_cron(database_in("SQL_ASCII")).schedule("job", key="é" * 150)


@pytest.mark.parametrize(("word", "found"), [("ж", True), ("ÿ", False)])  # LATIN1 lacks the capital of ÿ.
def test_the_dashboard_searches_for_any_text(make_cron, database_in, word, found):
    cron = make_cron(database_in("LATIN1"))
    recorded_error(cron)
    page = create_app(cron, authorize=lambda request: True)
    response = Client(page).get("/runs", query_string={"q": word})
    assert (response.status_code, "/runs/1" in response.text) == (200, found)
