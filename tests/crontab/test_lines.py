"""What a crontab's lines mean, and those that cannot be run."""

import email
import email.policy
import os
import pwd
import socket

import pytest

from scheduler import Scheduler
from tests.support.waiting import wait_until

ME = pwd.getpwuid(os.geteuid()).pw_name
OTHER = "nobody" if ME == "root" else "root"


def test_a_line_gets_crons_environment_and_the_variables_above_it(table):
    table.write(r"""
        A = "  two  words "
        B=$A # no comment
        'C'=it's
        LOGNAME=someone
        @yearly env > first
        SHELL=/bin/bash
        PATH=/bin
        A=
        @yearly echo "$0 $PATH [$A]" > second
    """)
    table.run()
    env = dict(line.split("=", 1) for line in table.read("first").splitlines())
    assert [env[name] for name in "ABC"] == ["  two  words ", "$A # no comment", "it's"]
    assert [env[name] for name in ("SHELL", "PATH", "LOGNAME")] == ["/bin/sh", "/usr/bin:/bin", ME]
    assert "HOOKCRON_URL" not in env
    assert table.read("second") == "/bin/bash /bin []\n"


def test_a_percent_sign_starts_the_input(table):
    table.write(r"@yearly printf '\%s' '5\% a\b c\\d' > words; cat > input %Joe,%%100\% done")
    table.run()
    assert (table.read("words"), table.read("input")) == (r"5% a\b c\d", "Joe,\n\n100% done\n")
    assert "nothing to report" in table("check").stdout


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("@yearly touch ran; date +%F", "line 2: a % ends the command in the middle of a word"),
        ("RANDOM_DELAY=30\n@yearly touch ran\n@yearly true", "line 3 and 1 more: RANDOM_DELAY is ignored"),
        ("MAILTO=-oQ/tmp\n@yearly touch ran", "line 3: MAILTO holds '-oQ/tmp'"),
        ("MAILFROM=Cron <a@example.org>\n@yearly touch ran", "line 3: MAILFROM holds"),
        ("MAILTO=$UNSET@example.org\n@yearly touch ran", "line 3: MAILTO holds '$UNSET@example.org'"),
        ("0 0 31 2 * false\n@yearly touch ran", "line 2: no date matches"),
    ],
)
def test_what_cron_runs_is_run_and_what_is_not_honoured_is_a_warning(table, text, warning):
    table.write(text)
    assert table.run().output == ""
    assert table.read("ran") == ""
    assert warning in table("check").stdout
    assert warning in table("event", "list").stderr


@pytest.mark.parametrize("days", ["sat-sun", "6-0", "Sat-0"])
def test_a_range_of_days_may_end_in_sunday(table, days):
    table.write(f"CRON_TZ=UTC\n0 12 * * {days} true")
    table("tick")
    [event] = Scheduler(table.url).events()
    assert event.recurrence.describe() == "At 12:00 on Saturday and Sunday (UTC)"


def test_a_failing_status_is_as_quiet_as_in_cron(table, spawn):
    table.write("@yearly test -x /absent && /absent")
    table("tick")
    table.make_due()
    tick = spawn(["python", "-m", "scheduler", "--crontab", table.path, "tick"])
    assert (tick.wait(60), tick.output(), table.read("mail")) == (1, "", None)
    [run] = Scheduler(table.url).runs()
    assert (run.status, run.exit_code) == ("failed", 1)


@pytest.mark.parametrize(
    "text",
    [
        b"0 0 1 jan * echo hi >> out",
        b"\xef\xbb\xbf0 0 1 jan * echo hi >> out\r\n\r\n",
        b" \t0\t0  1\tJAN *\t\techo hi >> out \n# caf\xe9\n",
        b"-0 0 1 jan * echo hi >> out\n",
    ],
    ids=["no final newline", "windows", "tabs and latin-1", "cronie"],
)
def test_a_line_is_the_same_however_it_is_saved(table, text):
    table.path.write_bytes(b"0 0 1 jan * echo hi >> out\n")
    names = table.names()
    table.path.write_bytes(text)
    assert table.names() == names
    assert table("tick").output == ""


def test_times_are_the_hosts_until_cron_tz(table, spawn):
    table.write("""
        # hookcron: name=local
        30 9 1 1 * true
        CRON_TZ=America/Bogota
        # hookcron: name=zoned
        30 9 1 1 * true
    """)
    assert spawn(["python", "-m", "scheduler", "--crontab", table.path, "tick"], env={"TZ": "Asia/Tokyo"}).wait(30) == 0
    events = table.listed("event", "list", "--fields=hook,next_run_gmt")
    assert {event["hook"]: event["next_run_gmt"][11:16] for event in events} == {"local": "00:30", "zoned": "14:30"}


def test_a_comment_names_a_line_and_gives_it_policies(table):
    table.write("""
        # hookcron: name = "night backup", retries=1
        # Other comments may stand between.
        #hookcron: timeout=0.3s backoff=1h,2h
        @yearly sleep 30
        # hookcron: name=disabled
        # @yearly false
        # hookcron: name=clean per_host
        @yearly true
    """)
    table.run(status=1)
    runs = {run["hook"]: run["status"] for run in table.listed("runs", "list")}
    assert runs == {"night backup": "timed_out", f"clean@{socket.gethostname()}": "succeeded"}
    assert [event["hook"] for event in table.listed("event", "list")].count("night backup") == 2


def test_unnamed_lines_keep_their_names_when_others_come_and_move(table):
    lines = ["@yearly cd / && /bin/echo secret", "0 0 2 1 * cd / && /bin/echo secret", "@yearly TOKEN=secret true"]
    table.write("\n".join(lines))
    names = table.names()
    table.write("\n".join(["A=b", lines[0], *reversed(lines)]))
    assert len(names) == 3
    assert len(table.names() - names) == 1  # A line that stands twice runs twice, as with cron.
    assert names < table.names()
    assert sorted(name.partition("-")[0] for name in names) == ["echo", "echo", "line"]


@pytest.mark.parametrize(
    ("text", "number", "reason"),
    [
        ("@reboot touch ran", 4, "@reboot"),
        ("61 * * * * touch ran", 4, "minute"),
        ("* * * * touch ran", 4, "day-of-week"),
        ("@yearly", 4, "command is empty"),
        ("export A=b", 4, "neither"),
        (f"@yearly {OTHER} true; touch ran", 4, f"for the user '{OTHER}'"),
        ("@yearly absent-user cd /; touch $HOME/ran", 4, "no user here"),
        ("CRON_TZ=Mars/Olympus\n@yearly touch ran", 5, "unknown time zone"),
        ("0 15 3 * * * touch ran", 4, "six or seven"),
        ("0 15 3 ? * MON-FRI 2030 touch ran", 4, "six or seven"),
        ("0 15 3 * * 1-5 touch ran", 4, "six or seven"),
        ("# hookcron: timout=1h\n@yearly touch ran", 5, "line 4 has the unknown option 'timout'"),
        ("# hookcron: retries=many\n@yearly touch ran", 5, "whole number"),
        ("# hookcron: name=good\n@yearly touch ran", 5, "line 3 is already called"),
        ("# hookcron: timeout=1h\n", 4, "no command line"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_reported_and_the_others_run(table, text, number, reason):
    table.write(f"# hookcron: name=good\n@yearly touch good\n{text}")
    for report in (table.run().stderr, table("check", status=1).stdout):
        assert f"line {number} is not run" in report
        assert reason in report
    assert (table.read("good"), table.read("ran")) == ("", None)


@pytest.mark.parametrize("place", ["cron.d/site", "stated"])
def test_a_system_crontab_runs_only_this_users_lines(table, place):
    table.path = table.folder / place
    table.write(f"""
        # {"hookcron-file: format=system" if place == "stated" else ""}
        @yearly {ME} touch mine
        @yearly touch theirs
        # hookcron: skip
        @yearly {OTHER} touch theirs
    """)
    assert (
        table.run().stderr
        == f"{table.path}, line 4 is not run: it is for the user 'touch', and hookcron runs as '{ME}'.\n"
    )
    assert (table.read("mine"), table.read("theirs")) == ("", None)


def test_a_word_that_is_both_a_user_and_a_program_needs_the_format(table):
    program = table.folder / "bin" / OTHER
    program.write_text("#!/bin/sh\ntouch ran\n")
    program.chmod(0o755)
    text = f"PATH={program.parent}:/usr/bin:/bin\n@yearly {OTHER} true"
    table.write(text)
    assert "both a user and a program" in table.run().stderr
    assert table.read("ran") is None
    table.write(f"# hookcron-file: format=user\n{text}")
    table.run()
    assert table.read("ran") == ""


def test_a_word_before_an_option_is_no_user(table):
    table.write(f"@yearly {OTHER} -s subject 2> /dev/null; touch ran")
    assert table.run().stderr == ""
    assert table.read("ran") == ""


def test_output_is_mailed_and_silence_is_not(table):
    table.write("""
        MAILTO="ops@example.org, dev@example.org"
        MAILFROM=cron@example.org
        @yearly echo größe; echo . >&2; exit 3
        @yearly true
        MAILTO=""
        @yearly echo unmailed
    """)
    table.run(status=1)
    arguments, _, text = table.read("mail").partition("\n")
    message = email.message_from_bytes(text.encode(), policy=email.policy.default)
    assert arguments == "-i -f cron@example.org ops@example.org dev@example.org"
    assert message["Subject"] == f"Cron <{ME}@{socket.gethostname()}> echo größe; echo . >&2; exit 3"
    assert message.get_content() == "größe\n.\n"


def test_mail_goes_to_the_addresses_that_can_be_used(table, caplog):
    table.write("""
        MAILTO=$USER@example.org, |/bin/program, ${LOGNAME}@example.net
        MAILFROM=-X/tmp/log
        @yearly echo hello
    """)
    table.run()
    assert table.read("mail").startswith(f"-i {ME}@example.org {ME}@example.net\n")
    assert "MAILTO holds '|/bin/program'" in caplog.text


@pytest.mark.parametrize("user", ["", ME])
def test_a_leading_n_mails_only_a_failure(table, user):
    table.write(f"@yearly {user} -n echo fine; touch ran\n@yearly {user} -n echo broken; false")
    table.run(status=1)
    assert table.read("ran") == ""
    assert "\nbroken\n" in table.read("mail") and "fine" not in table.read("mail")


def test_mail_goes_to_the_owner_by_default_and_its_failure_fails_no_run(table, caplog):
    with (table.folder / "bin/sendmail").open("a") as script:
        script.write("exit 75\n")
    table.write("@yearly echo hello")
    table.run()
    assert table.read("mail").startswith(f"-i {ME}\n")
    assert "no mail was sent" in caplog.text


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        ("@yearly true".encode("utf-16"), "UTF-8"),
        (b"#" * (1024 * 1024 + 1), "1 MiB"),
        (b"# hookcron-file: lok=lease", "line 1"),
    ],
    ids=["missing", "utf-16", "large", "setting"],
)
def test_a_file_that_cannot_be_read_is_refused(table, content, reason):
    if content is not None:
        table.path.write_bytes(content)
    assert reason in table("tick", status=2).stderr


def test_it_needs_a_store_and_no_app(table, monkeypatch):
    table.write("")
    assert "--app" in table("--app", "jobs", "tick", status=2).stderr
    monkeypatch.delenv("HOOKCRON_URL")
    assert "HOOKCRON_URL" in table("tick", status=2).stderr


def test_check_names_a_line_that_a_daemon_holds_up_and_detach_lets_it_go(table, spawn, make_cron):
    daemon = "sh -c 'until [ -e go ]; do sleep 0.05; done' &"
    table.write(f"# hookcron: name=held\n@yearly {daemon}\n# hookcron: name=free detach\n@yearly {daemon}")
    table("tick")
    table.make_due()
    tick, cron = spawn(["hookcron", "--crontab", str(table.path), "tick"]), make_cron(table.url)
    try:
        wait_until(lambda: [run["hook"] for run in table.listed("runs", "list", "--status=succeeded")] == ["free"])
        wait_until(lambda: cron.runs("held")[0].progress)
        table.make_due()
        assert "Line 3 exited, and left sh (pid" in " ".join(table("check", status=1).stdout.split())
    finally:
        (table.folder / "go").touch()
    assert tick.wait(60) == 0
