"""Frameworks. Each is imported only by its own module here."""
