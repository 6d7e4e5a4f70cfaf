import pytest


@pytest.fixture
def cron(make_cron, sqlite_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_cron(sqlite_url)
