import mailbox
from email import message_from_bytes, policy

import pytest
from aiosmtpd.controller import Controller

import jobs
from jobs.site import subscribers
from tests.support.processes import free_port

READERS = [f"reader{number}@example.com" for number in (1, 2, 3)]


class Relay:
    """An SMTP server's handler that can answer a recipient badly, once."""

    def __init__(self):
        self.received, self.answers, self.hang_up_on = [], {}, None
        self.on_message = lambda: None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.answers:
            return self.answers.pop(address)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.received += envelope.rcpt_tos
        self.on_message()
        if envelope.rcpt_tos == [self.hang_up_on]:
            server.transport.abort()
        return "250 OK"


@pytest.fixture
def relay(sandbox, monkeypatch):
    controller = Controller(Relay(), hostname="127.0.0.1", port=free_port(), server_hostname="relay", ready_timeout=60)
    controller.start()
    monkeypatch.setenv("SITE_SMTP_SERVER", f"127.0.0.1:{controller.port}")
    yield controller.handler
    controller.stop()


@pytest.fixture
def after(sandbox):
    """Lets time pass on a seeded site, and returns the statuses of the newsletter's runs."""
    jobs.seed(pages=0, subscribers=3)
    sandbox.run_due()

    def advance(duration):
        sandbox.advance(duration)
        return [run.status for run in sandbox.run_due() if run.hook == "newsletter"]

    return advance


def test_the_maildir_gets_one_message_for_each_subscriber_in_their_language(after, site, tmp_path):
    with site.begin() as connection:
        connection.execute(subscribers.insert().values(email="gone@example.com", locale="en", unsubscribed=True))
        connection.execute(subscribers.insert().values(email="untranslated@example.com", locale="sv"))
    assert after("7h") == ["succeeded"]
    messages = [message_from_bytes(bytes(each), policy=policy.default) for each in mailbox.Maildir(tmp_path / "mail")]
    assert sorted((each["To"], each["Subject"], each.get_content().strip()) for each in messages) == [
        (READERS[0], "Today on the site (2030-01-07)", "Here is what changed since yesterday."),
        (READERS[1], "Heute auf der Website (2030-01-07)", "Das hat sich seit gestern geändert."),
        (READERS[2], "Aujourd'hui sur le site (2030-01-07)", "Voici ce qui a changé depuis hier."),
        ("untranslated@example.com", "Today on the site (2030-01-07)", "Here is what changed since yesterday."),
    ]


def test_one_edition_a_day_however_often_it_runs(after, relay, tmp_path):
    after("7h")
    jobs.cron.schedule("newsletter")
    assert after("1h") == ["succeeded"]
    assert relay.received == READERS
    after("23h")
    assert relay.received == READERS * 2
    assert not (tmp_path / "mail").exists()


@pytest.mark.parametrize("answer", ["451 Try again later", "421 Closing the connection"])
def test_a_retry_serves_only_those_who_were_left_out(after, relay, answer):
    relay.answers[READERS[1]] = answer
    assert after("7h") == ["failed"]
    assert after("10m") == ["succeeded"]
    assert sorted(relay.received) == READERS


def test_a_retry_after_days_of_outage_continues_the_same_edition(after, relay):
    relay.answers[READERS[1]] = "451 Try again later"
    assert after("3d 7h") == ["failed"]
    assert after("10m") == ["succeeded"]
    assert sorted(relay.received) == READERS


def test_a_retry_after_midnight_continues_the_same_edition(after, relay):
    relay.answers[READERS[1]] = "451 Try again later"
    after("23h 58m")  # The day's own occurrence has expired.
    jobs.cron.schedule("newsletter")
    assert after("1s") == ["failed"]
    assert after("10m") == ["succeeded"]
    assert sorted(relay.received) == READERS


def test_a_cancel_stops_it_after_the_message_in_hand(after, relay):
    relay.on_message = lambda: jobs.cron.cancel_run(jobs.cron.runs("newsletter")[0].id)
    assert (after("7h"), after("1h"), relay.received) == (["cancelled"], [], READERS[:1])


def test_a_message_whose_fate_is_unknown_is_not_repeated(after, relay):
    relay.hang_up_on = READERS[1]
    assert after("7h") == ["failed"]
    assert after("10m") == ["succeeded"]
    assert relay.received == READERS


def test_a_dead_address_holds_nobody_up(after, relay, caplog):
    relay.answers[READERS[0]] = "550 No such mailbox"
    assert after("7h") == ["succeeded"]
    assert relay.received == READERS[1:]
    assert "No such mailbox" in caplog.text


def test_a_server_that_is_down_loses_nothing(after, relay, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SITE_SMTP_SERVER", f"127.0.0.1:{free_port()}")
        assert after("7h") == ["failed"]
    assert after("10m") == ["succeeded"]
    assert relay.received == READERS
