"""Calling a claimed run: its stages, the watcher of its deadlines, and what a callback can ask about it."""
