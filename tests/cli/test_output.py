import csv
import io
import itertools
import json
import os

import click
import pytest
import yaml

from scheduler.cli import main
from scheduler.cli.output import Listing
from tests.cli.commands import hookcron, write_app

HOSTILE = ["=1+1", " @SUM(A1)", "+x", "-x", "\t=x", "a\x1b[2Jb\rc\x9b\u202e", 'q",\n😀', "no"]


@pytest.fixture
def cron(make_cron, sqlite_url, clock):
    cron = make_cron(sqlite_url, clock=clock)
    for name in HOSTILE:
        cron.schedule(name, [name, "\ud83d"])
    return cron


@pytest.mark.parametrize("form", ["table", "csv", "json", "yaml"])
def test_no_format_passes_a_control_character_to_the_terminal(cron, form):
    out = hookcron(cron, "event", "list", "--fields=hook,args", "--format", form).stdout_bytes.decode()
    assert out.replace(os.linesep, "").isprintable()


@pytest.mark.parametrize(("form", "load"), [("json", json.loads), ("yaml", yaml.safe_load)])
def test_data_formats_keep_text_exactly(cron, form, load):
    out = hookcron(cron, "event", "list", "--fields", " Hook, ARGS", "--format", form.upper()).stdout
    assert load(out) == [{"hook": name, "args": [name, "\ud83d"]} for name in HOSTILE]
    assert load(hookcron(cron, "event", "list", "--field=hook", "--format", form).stdout) == HOSTILE
    assert load(hookcron(cron, "event", "list", "--hook=none", "--format", form).stdout) == []


def test_no_csv_cell_is_a_formula(cron):
    rows = list(csv.reader(io.StringIO(hookcron(cron, "event", "list", "--fields=hook,id", "--format=csv").stdout)))
    assert [row[0] for row in rows[:6]] == ["hook", "'=1+1", "' @SUM(A1)", "'+x", "'-x", "\\t=x"]
    assert rows[7] == ['q",\n😀', "7"]


def test_ids_count_and_one_field(cron):
    assert hookcron(cron, "event", "list", "--format=ids", "--limit=3").stdout == "1 2 3\n"
    assert hookcron(cron, "event", "list", "--format=count").stdout == "8\n"
    assert hookcron(cron, "event", "list", "--field=id", "--limit=2").stdout == "1\n2\n"
    assert "the fields are id, hook" in hookcron(cron, "event", "list", "--fields=hok", status=2).stderr


def test_a_table_lines_up_wide_characters(capsys):
    Listing(["name", "n"], "table", False).show(["日本語", "a"], {"name": str, "n": len})
    assert capsys.readouterr().out == "name    n\n日本語  3\na       1\n"


@pytest.mark.parametrize("form", ["table", "csv", "json", "yaml", "ids"])
def test_rows_are_written_as_they_come(form, capsys):
    def items():
        yield from range(500)
        raise TimeoutError

    with pytest.raises(TimeoutError):
        Listing(["n"], form, False).show(items(), {"n": int})
    assert "399" in capsys.readouterr().out


def test_a_closed_pipe_is_no_error_message(make_cron, sqlite_url, spawn, tmp_path):
    write_app(tmp_path, sqlite_url)
    make_cron(sqlite_url).schedule_many("sync", itertools.repeat({"args": ["x" * 1000]}, 600))
    shell = spawn(
        ["sh", "-c", "hookcron event list --fields=id,args | head -1; hookcron export | head -c 9"],
        env={"PYTHONUNBUFFERED": None},
    )
    assert shell.wait(60) == 0
    assert shell.output() == 'id   args\n{"format"'


def test_every_command_shows_an_example_without_an_app(cron):
    def paths(command, path):
        yield path
        if isinstance(command, click.Group):
            for name in command.list_commands(None):
                yield from paths(command.get_command(None, name), [*path, name])

    for path in [*paths(main, []), ["lock", "list"]]:
        assert "Example" in hookcron("no_such_app", *path, "--help").stdout, path
