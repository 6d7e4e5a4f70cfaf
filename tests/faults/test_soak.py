"""Every fault in turn, on a busy site."""

from tests.faults import soak
from tests.faults.matrix import cases


@cases(["sqlite-default", "postgresql-default"])
def test_a_short_soak(stage):
    print(soak.Soak(stage, **soak.SHORT).run())
