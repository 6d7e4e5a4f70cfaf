import contextlib

import pytest

from tests.faults.conftest import nursery  # noqa: F401
from tests.faults.stage import Stage


@pytest.fixture
def stage_on(nursery, tmp_path):  # noqa: F811
    """`stage_on(url, server, **options)` returns a stage whose workers are killed after the test."""

    def make(url, server, **options):
        stage = Stage(nursery, tmp_path / "stage", url, server=server, **options)
        stack.callback(lambda: print(stage.logs()))  # pytest shows them if the test failed
        stack.enter_context(stage).cron.events()  # Makes the tables.
        return stage

    with contextlib.ExitStack() as stack:
        yield make
