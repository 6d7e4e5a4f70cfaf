from scheduler import current_run
from tests.support.waiting import wait_until


def test_the_page_of_a_run_shows_its_progress_and_cancels_it(cron, visit):
    @cron.hook(keep_result=True)
    def job():
        current_run().progress(1, 2, "<b>half")
        wait_until(lambda: current_run().cancelled)
        return "partial result"

    event, visitor = cron.schedule(job), visit(cron)
    cron.start()
    wait_until(lambda: any(run.progress for run in cron.runs()))
    page = visitor.get("/runs/1")
    assert "1 of 2: <b>half" in page.text
    for address in ("/", "/runs", "/runs/1"):
        [bar] = [found for tag, found in visitor.get(address).elements if tag == "progress"]
        assert (float(bar["value"]), float(bar["max"])) == (1, 2)
    visitor.press(page, "Cancel: run 1")
    assert cron.outcome(event, wait=30).status == "cancelled"
    assert "partial result" in visitor.get("/runs/1").text
