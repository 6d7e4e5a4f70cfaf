import pytest

from tests.support.health import Gated


@pytest.fixture
def holder():
    return Gated()
