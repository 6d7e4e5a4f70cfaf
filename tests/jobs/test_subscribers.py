import pytest
import sqlalchemy as sa

import jobs
from jobs.site import subscribers
from jobs.subscriber_file import BadSubscriberFile, read_subscribers
from jobs.subscribers import save_subscribers
from scheduler import current_run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "subscribers.csv"


def listed(site):
    with site.connect() as connection:
        return sorted(map(tuple, connection.execute(sa.select(subscribers))))


def test_repeating_an_import_adds_nobody_twice_and_brings_nobody_back(sandbox, site, file):
    file.write_text("email,locale\na@example.com,de\nb@example.com,\n")
    sandbox.run_due()
    with site.begin() as connection:
        connection.execute(subscribers.update().where(subscribers.c.locale == "en").values(unsubscribed=True))
    file.write_text("email,locale\nA@example.com,\nb@example.com,fr\nc@example.com,\n")
    for _ in range(2):
        sandbox.advance("1h")
        assert {run.status for run in sandbox.run_due()} == {"succeeded"}
        assert listed(site) == [
            ("a@example.com", "de", False),
            ("b@example.com", "fr", True),
            ("c@example.com", "en", False),
        ]


@pytest.mark.parametrize(("changed", "moved"), [(False, 501), (True, 1001)])
def test_a_retry_goes_on_after_the_last_batch_unless_the_file_has_changed(sandbox, site, file, changed, moved):
    lines = ["email,locale", *(f"reader{number}@example.com,de" for number in range(1001))]
    file.write_text("\n".join(lines))
    with site.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER full BEFORE INSERT ON site_subscribers WHEN NEW.email = 'reader700@example.com' "
            "BEGIN SELECT RAISE(ABORT, 'the disk is full'); END"
        )
    sandbox.run_due()
    assert len(listed(site)) == 500
    with site.begin() as connection:
        connection.exec_driver_sql("DROP TRIGGER full")
        connection.execute(subscribers.update().values(locale="fr"))  # A repeated batch would undo this.
    file.write_text("\n".join(lines[:1] + lines[:0:-1] if changed else lines))
    sandbox.advance("1m")
    [run] = sandbox.run_due()
    assert (run.status, run.progress.done, len(listed(site))) == ("succeeded", 1001, 1001)
    assert [locale for _, locale, _ in listed(site)].count("de") == moved


def test_a_cancel_stops_the_import_after_the_batch_in_hand(sandbox, site, file, monkeypatch):
    def save_and_cancel(connection, locales):
        jobs.cron.cancel_run(current_run().id)
        return save_subscribers(connection, locales)

    monkeypatch.setenv("SITE_DATABASE_URL", f"sqlite:///{file.with_name('site.db')}")
    monkeypatch.setattr("jobs.subscribers.save_subscribers", save_and_cancel)
    file.write_text("\n".join(["email", *(f"reader{number}@example.com" for number in range(1001))]))
    [run] = [run for run in sandbox.run_due() if run.hook == "subscribers_import"]
    assert (run.status, run.progress.done) == ("cancelled", 500)


@pytest.mark.parametrize(("text", "cause"), [("email\na@example.com\nnobody\n", "line 3"), (None, "No such file")])
def test_a_bad_file_fails_the_run_and_imports_nothing(sandbox, site, tmp_path, monkeypatch, text, cause):
    monkeypatch.setenv("SITE_SUBSCRIBERS_CSV", str(tmp_path / "chosen.csv"))
    if text:
        (tmp_path / "chosen.csv").write_text(text)
    [failed] = [run for run in sandbox.run_due() if run.status == "failed"]
    assert cause in failed.error
    assert listed(site) == []


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffemail,locale\r\na@example.com,de\r\nb@example.com,\r\n",
        "Subscribers, March;;\n\nSprachkurs;Language;E-Mail Address\nx;DE-at;A@Example.com\n;;\ny;; b@example.com \n",
        "email\tlocale\ra@example.com\tde\rb@example.com",
        '"email", "locale", "note"\n"a@example.com", "de", "two\nlines"\n"b@example.com"\n',
        "email,locale\na@example.com,de,,\nemail,locale\nb@example.com,\na@example.com,\n",
    ],
)
def test_files_as_people_save_them(file, text):
    file.write_bytes(text.encode())
    assert read_subscribers(file) == {"a@example.com": "de", "b@example.com": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"a@example.com,de\n", "no header"),
        ("email\na@example.com".encode("utf-16"), "save it as 'CSV UTF-8'"),
        (b"email,e-mail\n", "mean the same"),
        (b'email\n"a@example.com\nBcc: b@example.com"\n', "line 2: .* is not an email address"),
        (b"email\na@example.com,b@example.com\n", "line 2 has more cells"),
        (b'email,note\na@example.com,"open\nb@example.com,\n', "line 2: .* check its quotes"),
        (b"email,locale\na@example.com,German\n", "line 2: 'German' is not a language code"),
        (b"email,locale\na@example.com,de\nA@example.com,fr\n", "line 3: .* both 'de' and 'fr'"),
    ],
)
def test_what_cannot_be_read_is_named(file, content, message):
    file.write_bytes(content)
    with pytest.raises(BadSubscriberFile, match=message):
        read_subscribers(file)
