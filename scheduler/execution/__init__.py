"""Calling users' functions: the runner, timeouts, listeners, and what a callback can ask about its run."""
