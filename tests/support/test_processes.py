import sys

import pytest

from tests.processes.families import alive
from tests.support.processes import Spawner
from tests.support.waiting import wait_until


def test_a_process_gets_its_environment_and_directory(spawn, tmp_path):
    process = spawn("import os, sys; print(os.environ['N'], os.getcwd()); sys.exit('bye')", env={"N": 7})
    assert process.wait(30) == 1
    assert process.output() == f"7 {tmp_path}\nbye\n"
    with pytest.raises(AssertionError, match="Ended with status 1"):
        process.wait_for_output("ready")


@pytest.mark.posix
def test_an_orphan_is_killed_at_teardown(tmp_path):
    with Spawner(tmp_path) as spawn:
        parent = spawn(["sh", "-c", "sleep 600 & echo $!"])
        parent.wait(30)
        orphan = int(parent.output())
        assert alive([orphan])
    wait_until(lambda: not alive([orphan]))


def test_a_skip_fails_in_ci(spawn, tmp_path):
    (tmp_path / "test_skips.py").write_text("import pytest\ndef test_it(): pytest.skip('install this')\n")
    run = spawn([sys.executable, "-m", "pytest", "-p", "tests.conftest"], env={"CI": "true"})
    assert run.wait(120) == 1
    assert "Nothing may be skipped in CI. Skipped: install this" in run.output()
