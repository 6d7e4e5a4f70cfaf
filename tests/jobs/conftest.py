import os

import pytest

import jobs
from jobs import settings
from jobs.site import open_site
from scheduler import testing

hookcron = testing.hookcron


@pytest.fixture
def store():
    """The URL that `sandbox` uses; None for a temporary file."""


@pytest.fixture
def sandbox(store, hookcron, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SITE_")]:
        monkeypatch.delenv(name)
    sandbox = hookcron(jobs.cron, url=store)
    monkeypatch.setenv("HOOKCRON_URL", sandbox.url)
    monkeypatch.setenv("SITE_MAILDIR", str(tmp_path / "mail"))
    monkeypatch.setattr(settings, "DEFAULT_SUBSCRIBERS_CSV", tmp_path / "subscribers.csv")
    monkeypatch.setattr(settings, "DEFAULT_CRM", tmp_path / "crm")
    return sandbox


@pytest.fixture
def site(sandbox):
    with open_site() as engine:
        yield engine
