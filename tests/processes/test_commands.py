"""``cron.command``: what the program gets, and what is recorded of it."""

import os
import signal

import pytest

from scheduler import InvalidInput
from scheduler.app import services_of
from scheduler.domain.commands import Command
from tests.support.waiting import wait_until


def run_once(cron, *args):
    cron.schedule("job", args)
    cron.run_due()
    return cron.runs()[0]


@pytest.mark.parametrize("command", ['printf "[%s]" "$@" > got', ["sh", "-c", 'printf "[%s]" "$@" > got', "sh"]])
def test_arguments_are_never_shell_text(cron, tmp_path, command):
    cron.command("job", command)
    assert run_once(cron, "a b; touch bad", "$(touch bad)", "", 42, {"é": None}).status == "succeeded"
    assert (tmp_path / "got").read_text() == '[a b; touch bad][$(touch bad)][][42][{"é": null}]'
    assert not (tmp_path / "bad").exists()


def test_a_command_can_have_its_own_shell_input_and_whole_environment(cron):
    heard = []
    command = Command(
        "wc -c; env | grep -v '^PWD='; echo $0; exit 3",
        env={"ONLY": "this"},
        inherit_env=False,
        shell="/bin/../bin/sh",
        stdin=b"x" * 1_000_000,
        on_exit=lambda *told: heard.append(told),
    )
    services_of(cron).registry.add_command("job", command, {})
    assert run_once(cron).error == "The command exited with status 3."
    assert heard == [("1000000\nONLY=this\n/bin/../bin/sh\n", 3)]


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (" ", {}, "command is empty"),
        ([], {}, "command is empty"),
        (print, {}, "text for the shell or a list"),
        (["sleep", 1], {}, "must be text, not int"),
        ("echo \0", {}, "holds NUL"),
        ("x" * 200_000, {}, "the limit is"),
        ("true", {"env": {"PORT": 80}}, r"env\['PORT'\] must be text"),
        ("true", {"env": {"A=B": ""}}, "holds '='"),
        ("true", {"per_host": "no"}, "True or False"),
    ],
    ids=range(9),
)
def test_a_bad_command_is_refused(cron, command, options, message):
    with pytest.raises(InvalidInput, match=message):
        cron.command("job", command, **options)


def test_a_name_is_one_command_and_takes_only_what_a_program_can(cron):
    cron.command("job", "true", every="1h")
    cron.command("job", "true", every="1h")
    with pytest.raises(InvalidInput, match="already a hook"):
        cron.command("job", "false", every="1h")
    with pytest.raises(InvalidInput, match="is a command"):
        cron.hook("job")(print)
    with pytest.raises(InvalidInput, match="no keyword arguments"):
        cron.schedule("job", kwargs={"full": True})
    with pytest.raises(InvalidInput, match="NUL"):
        cron.schedule("job", ["\0"])


def test_it_has_its_folder_and_variables_and_both_streams_are_kept(cron, tmp_path, monkeypatch):
    (folder := tmp_path / "a folder").mkdir()
    monkeypatch.setenv("INHERITED", "yes")
    cron.command("job", 'pwd; echo "$INHERITED $ADDED" >&2; cat; yes | head -1', cwd=folder, env={"ADDED": "too"})
    run = run_once(cron)
    assert (run.status, run.exit_code, run.output) == ("succeeded", 0, f"{folder}\nyes too\ny\n")


@pytest.mark.parametrize(
    ("command", "cwd", "exit_code", "said"),
    [
        ("exit 3", None, 3, "exited with status 3"),
        ("kill -USR1 $$", None, 128 + signal.SIGUSR1, "killed by SIGUSR1"),
        (["./missing"], None, 127, "cannot run './missing': No such file"),
        (["/"], None, 126, "Permission denied"),
        ("true", "missing", 126, "in 'missing': No such file"),
    ],
)
def test_a_failure_says_why_and_is_retried(cron, command, cwd, exit_code, said):
    cron.command("job", command, cwd=cwd, retries=1)
    run = run_once(cron)
    assert (run.status, run.exit_code, cron.events()[0].attempt) == ("failed", exit_code, 2)
    assert said in f"{run.error} {run.output}"


def test_output_is_any_bytes_and_loses_its_middle(make_cron, store_url):
    cron = make_cron(store_url)
    cron.command("job", r"printf 'é\377\0'; head -c 10000000 /dev/zero; printf end")
    output = run_once(cron).output
    assert output.startswith(r"é\xff\x00") and output.endswith(r"\x00end")
    assert f"\n[{10_000_007 - 65_536:,} bytes cut]\n" in output


def test_output_can_be_read_while_the_command_runs(cron, tmp_path):
    cron.command("job", "echo begun; until [ -e done ]; do sleep 0.05; done")
    cron.schedule("job")
    cron.start()
    wait_until(lambda: [(run.status, run.output) for run in cron.runs()] == [("running", "begun\n")])
    (tmp_path / "done").touch()


DAEMON = "(until [ -e go ]; do sleep 0.02; done; echo still here; touch printed) & echo started"


def test_health_names_what_a_command_has_left_running(cron, tmp_path):
    cron.command("job", "sleep 100 & echo $! > pid")
    cron.schedule_many("job", [{}, {}])
    cron.start()
    (finding,) = wait_until(lambda: [each for each in cron.health().findings if each.kind == "held_up"])
    pid = int((tmp_path / "pid").read_text())
    assert (finding.severity, f"sleep (pid {pid})" in finding.message) == ("error", True)
    cron.cancel("job")
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: cron.runs(status="succeeded"))
    assert "held_up" not in [each.kind for each in cron.health().findings]


def test_a_detached_process_is_let_go_and_can_still_print(cron, tmp_path):
    cron.command("job", DAEMON, detach=True)
    cron.schedule("job")
    assert (cron.run_due().succeeded, cron.runs()[0].output) == (1, "started\n")
    (tmp_path / "go").touch()
    wait_until((tmp_path / "printed").exists)
