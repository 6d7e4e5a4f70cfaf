"""Follows docs/start/tutorial.md from an empty folder, with the page's own commands, files and expected output."""

import re
import signal
import socket

import pytest

from tests.support.processes import ROOT, free_port
from tests.support.servers.base import find_program
from tests.support.waiting import wait_until

READERS_ENVIRONMENT = {"PYTHONPATH": None, "PIP_COMPILE": "false"}


def steps(page):
    """Each code block's language and text, with the output that the page shows for it."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    for (language, text), (next_language, next_text) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language != "text":
            yield language, text, next_text if next_language == "text" else None


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.timeout(600)
def test_the_tutorial_works_as_written(spawn, tmp_path):
    find_program("curl", "curl")
    site, port, server = tmp_path / "mysite", free_port(), None
    page = (ROOT / "docs/start/tutorial.md").read_text()
    for placeholder, value in {"/path/to/hookcron": ROOT, "/path/to/mysite": site, ":8000": f":{port}"}.items():
        page = page.replace(placeholder, str(value))

    def start(script):
        return spawn(["sh", "-ec", script], env=READERS_ENVIRONMENT, cwd=site if site.exists() else tmp_path)

    def output_of(process):
        assert process.wait(500) == 0, process.output()
        return process.stdout_text()

    def wait_until_it_prints(script, expected):
        wait_until(lambda: output_of(start(script)) == expected, 60, lambda: output_of(start(script)))

    for language, text, expected in steps(page):
        if language == "python":
            (site / text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "crontab":
            assert "Grace" not in (site / "activity.log").read_text()
            *times, command = text.split(maxsplit=5)
            assert times == ["*"] * 5
            assert "%" not in command  # cron would read it as a line break
            as_cron = ["env", "-i", f"HOME={tmp_path}", "SHELL=/bin/sh", "PATH=/usr/bin:/bin", "/bin/sh", "-c"]
            tick = spawn([*as_cron, command])
            assert (output_of(tick), tick.stderr_text()) == ("", "")  # cron would mail any output
        elif text.startswith(".venv/bin/gunicorn"):
            server = start(f"exec {text}")
            wait_until(lambda: is_listening(port), 60)
        elif text.startswith("cat "):
            wait_until_it_prints(text, expected)  # the job runs in the background
        else:
            if "event schedule" in text:  # where the page says to press Ctrl-C
                server.send_signal(signal.SIGINT)
                server.wait(60)
            output = output_of(start(text))
            assert expected is None or output == expected

    assert (site / "activity.log").read_text() == "cleaned up\nwelcomed Ada\nwelcomed Grace\n"
