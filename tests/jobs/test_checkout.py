import mailbox
import os
import shutil

import pytest

import jobs
from tests.support.processes import ROOT


def test_a_fresh_checkout_ticks_in_silence(spawn, tmp_path):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    (tmp_path / "var").mkdir()
    unset = {name: None for name in os.environ if name.startswith("SITE_")}
    assert spawn("import jobs", env=unset).wait(60) == 0
    assert list((tmp_path / "var").iterdir()) == []
    tick = spawn(["hookcron", "tick"], env=unset)
    assert (tick.wait(60), tick.output()) == (0, "")
    assert (tmp_path / "var" / "site.db").exists()


class TestOnEachStore:
    @pytest.fixture
    def store(self, store_url):
        return store_url

    def test_a_day_of_the_site(self, store_url, sandbox, tmp_path, caplog):
        """Its first pass has two hooks racing to create the tables."""
        (tmp_path / "subscribers.csv").write_text("email,locale\nnew@example.com,fr\n")
        runs = sandbox.run_due()
        jobs.seed(pages=2, subscribers=2)
        for hours in ("1h", "6h"):
            sandbox.advance(hours)
            runs += sandbox.run_due()
        assert [run.error for run in runs if run.status != "succeeded"] == []
        assert len(mailbox.Maildir(tmp_path / "mail")) == 3
        assert "cannot be atomic" not in caplog.text
