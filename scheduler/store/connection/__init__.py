"""Connections to the database: URLs, pooling, timeouts, forks, and the connections that callers lend."""
