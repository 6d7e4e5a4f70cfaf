"""Web workers and ``hookcron tick`` race for the same events: ``python -m examples.race``."""
