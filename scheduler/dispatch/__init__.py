"""Passes, the guard, and the calling of callbacks."""
