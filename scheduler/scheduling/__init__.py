"""Changing what is to run: schedule, edit, cancel, retry, follow and declare."""
