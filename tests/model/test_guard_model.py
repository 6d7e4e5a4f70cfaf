"""Spin tries every interleaving of the model: it finds no broken promise, and finds one for each safeguard removed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

MODEL = Path(__file__).with_name("guard.pml")
PACKAGE = MODEL.parents[2] / "scheduler"
BREAKS = {
    "LOCK": "alone",
    "LEASE": "alone",
    "GRACE": "alone",
    "RECHECK": "alone",
    "PROOF": "alone",
    "SUPERVISOR": "alone",
    "ABANDON": "nothing lost",
    "REVISION": "once",
    "TOKEN": "alone",
    "ONE_COMMIT": "nothing lost",
    "ASK": "once",
    "AWAIT": "nothing lost",
    "FINISH_IF_OPEN": "one outcome",
    "FENCE": "fenced",
    "FENCE_ROW": "fenced",
    "CONFIRM": "alone",
}


@pytest.fixture
def check(tmp_path):
    """Returns the promise that the first counterexample breaks, or None if the whole search found none."""
    if not (shutil.which("spin") and shutil.which("gcc")):
        pytest.skip("The model needs Spin and a C compiler: apt-get install spin gcc")

    def call(*argv):
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def check(*, workers=2, occurrences=2, faults=3, locks=True, without="0"):
        sizes = {"WORKERS": workers, "OCCURRENCES": occurrences, "FAULTS": faults, "LOCKS": int(locks)}
        call("spin", *(f"-D{name}={value}" for name, value in sizes.items()), f"-DWITHOUT={without}", "-a", MODEL)
        # Partial order reduction does not allow for `provided`.
        call("gcc", "-w", "-DSAFETY", "-DNOREDUCE", "-DPRINTF", "-o", "pan", "pan.c")
        output = call("./pan", "-E", "-m100000")
        print(output)
        if "errors: 0" not in output:
            return re.search("broken: (.+)", output)[1]
        assert not re.search("too small|not completed|out of memory", output)
        return None

    return check


@pytest.mark.parametrize("locks", [True, False], ids=["lock", "lease"])
def test_two_workers_keep_the_promises(check, locks):
    assert check(locks=locks) is None


def test_three_workers_keep_the_promises(check):
    assert check(workers=3, faults=2) is None


@pytest.mark.parametrize("safeguard", BREAKS)
def test_each_safeguard_is_needed(check, safeguard):
    # The claim's look at the lease, and the look at the lock, matter most where there is no lock.
    assert check(without=safeguard, locks=safeguard not in ("TOKEN", "CONFIRM")) == BREAKS[safeguard]


def test_every_safeguard_of_the_model_is_tried():
    assert re.findall(r"#define (\w+) \d", MODEL.read_text()) == list(BREAKS)


def test_the_functions_that_the_model_names_exist():
    sources = [path.read_text() for path in PACKAGE.rglob("*.py")]
    named = re.findall(r"\b([A-Z][a-z]\w+)\.(\w+)", MODEL.read_text())
    assert named
    for owner, name in named:
        assert any(re.search(rf"class {owner}\b.*def {name}\(", text, re.DOTALL) for text in sources), (owner, name)
