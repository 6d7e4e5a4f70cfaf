"""Tests that run only on Windows, and `make windows`, which runs them under Wine with the race and the quick tests."""
