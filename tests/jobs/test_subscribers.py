import pytest
import sqlalchemy as sa

from jobs.site import subscribers
from jobs.subscriber_file import BadSubscriberFile, read_subscribers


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
