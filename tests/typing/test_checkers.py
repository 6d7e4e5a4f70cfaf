"""What mypy and pyright make of the right and wrong uses in uses.py."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow
USES = ROOT / "tests/typing/uses.py"
WRONG = {number for number, line in enumerate(USES.read_text().splitlines(), 1) if line.endswith("# wrong")}


def check(*command):
    done = subprocess.run([sys.executable, "-m", *command, USES], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def test_mypy_reports_the_wrong_uses_only():
    output = check("mypy")  # With the project's settings, so that the cache of `make lint` serves.
    assert {int(line) for line in re.findall(r"uses\.py:(\d+): error", output)} == WRONG, output


def test_pyright_reports_the_wrong_uses_only():
    # With --outputjson the wrapper does not look for a newer version.
    found = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in found if each["severity"] == "error"} == WRONG, found
