import re

import pytest

from scheduler import limits
from tests.support.processes import ROOT


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.isupper()])
def test_the_manual_states_the_limit(name):
    numbers = re.findall(r"\d+(?:,\d{3})*", (ROOT / "docs/limits.md").read_text())
    assert f"{getattr(limits, name):,}" in numbers
