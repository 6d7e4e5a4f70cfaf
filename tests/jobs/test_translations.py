import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jobs
from jobs import translations
from jobs.site import open_site
from jobs.translations import changed_batches, publish, published_texts, save_translation
from scheduler.app import services_of


def save(site, text):
    with site.begin() as connection:
        save_translation(connection, "de", "title", text)


def shown(site):
    with site.connect() as connection:
        return published_texts(connection)


def test_each_hour_publishes_what_changed_in_batches(sandbox, site, caplog):
    jobs.seed(pages=40, customers=0)
    caplog.set_level("INFO", "jobs")
    sandbox.run_due()
    assert len(shown(site)) == 126
    save(site, "Größe 🙂")
    sandbox.advance("59m")
    assert sandbox.run_due() == []
    sandbox.advance("1m")
    sandbox.run_due()
    assert shown(site)["de", "title"] == "Größe 🙂"
    assert [record.args[0] for record in caplog.records if record.name == translations.__name__] == [100, 26, 1]


def test_two_unguarded_copies_put_stale_text_back(site):
    def copy(batch):
        with site.begin() as connection:
            publish(connection, batch)

    save(site, "old")
    read_by_the_slow_copy = next(changed_batches(site))
    save(site, "new")
    copy(next(changed_batches(site)))
    assert shown(site) == {("de", "title"): "new"}
    copy(read_by_the_slow_copy)
    assert shown(site) == {("de", "title"): "old"}


@pytest.fixture
def slow_copy(sandbox, site, monkeypatch):
    """Starts a resync that has read "old" and not yet written it. Calling the result lets it finish."""
    has_read, release = threading.Event(), threading.Event()

    def slowly(engine):
        for batch in changed_batches(engine):
            has_read.set()
            release.wait(60)
            yield batch

    def finish():
        release.set()
        running.result(60)

    monkeypatch.setattr(translations, "changed_batches", slowly)
    save(site, "old")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(jobs.cron.run_due)
        assert has_read.wait(60)
        yield finish
        release.set()


def test_under_the_guard_the_second_copy_waits_its_turn(sandbox, site, slow_copy):
    save(site, "new")
    jobs.cron.schedule(jobs.resync)
    assert "site_i18n_resync_batch" in jobs.cron.run_due().busy
    slow_copy()
    sandbox.run_due()
    assert shown(site) == {("de", "title"): "new"}


def test_a_copy_that_lost_its_hook_writes_nothing(site, slow_copy):
    runs = services_of(jobs.cron).store.tables.runs
    with site.begin() as connection:  # what a takeover does to the run
        connection.execute(runs.update().where(runs.c.finished_at.is_(None)).values(status="crashed", finished_at=1))
    slow_copy()
    assert shown(site) == {}


def test_a_site_apart_from_the_store_is_fenced_without_a_warning(sandbox, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SITE_DATABASE_URL", f"sqlite:///{tmp_path}/apart.db")
    with open_site() as site:
        save(site, "text")
        sandbox.run_due()
        assert shown(site) == {("de", "title"): "text"}
    assert (tmp_path / "apart.db").exists()
    assert caplog.text == ""
