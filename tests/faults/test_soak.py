"""Every fault in turn, on a busy site."""

import pytest

from tests.faults import soak
from tests.faults.matrix import FULL, cases


@cases(["sqlite-default", "postgresql-default"])
def test_a_short_soak(stage):
    print(soak.Soak(stage, **soak.SHORT).run())


if FULL:

    @pytest.mark.timeout(1800)
    @cases([], locks=["default"])
    def test_the_full_soak(stage):
        print(soak.Soak(stage, **soak.FULL).run())
