"""Runs the management command from Python."""

import io

import django
import pytest
from django.core.management import CommandError, call_command

django.setup()
call_command("hookcron", "tick", "--help", stdout=(out := io.StringIO()))
assert "Run what is due" in out.getvalue()
with pytest.raises(CommandError, match="status 1"):
    call_command("hookcron", "tick")
with pytest.raises(CommandError, match="No such command"):
    call_command("hookcron", "tock")
