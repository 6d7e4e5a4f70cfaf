"""The nightly billing example, run as its README says."""

from datetime import timedelta

from tests.integrations.sites import copy_example, finish
from tests.support.waiting import wait_until


def test_each_customer_is_charged_at_its_own_rate_and_one_summary_follows(spawn, tmp_path, make_cron):
    copy_example("billing", tmp_path)
    finish(spawn(["hookcron", "event", "schedule", "bill", "now"]))
    worker, cron = spawn(["hookcron", "work"]), make_cron(f"sqlite:///{tmp_path}/hookcron.db")
    wait_until(lambda: cron.runs("send_summary", status="succeeded"), 60)
    worker.terminate()
    worker.wait(60)

    (bill,), (summary,), charges = cron.runs("bill"), cron.runs("send_summary"), cron.runs("charge")[::-1]
    lines = worker.stdout_text().splitlines()
    assert sum(f"billing run {bill.id}: charged large 9.90 for " in line for line in lines) == 5
    assert lines[-1] == f"billing run {bill.id}: 6 of 7 charged, 1 failed"
    large = [run.started_at for run in charges if run.lock_name == "customer:large"]
    assert all(third - first >= timedelta(seconds=1) for first, third in zip(large, large[2:], strict=False))
    assert charges[-1].lock_name == "customer:large"  # The others did not wait for it.
    assert all(run.finished_at <= summary.started_at for run in charges)
    assert (tmp_path / "spans.txt").read_text().count('"name": "process charge"') == 7
