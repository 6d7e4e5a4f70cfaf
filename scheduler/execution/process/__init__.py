"""Starts, watches and kills trees of processes. All of it needs POSIX, so most is imported only when it is used."""
