"""Starts, watches and kills trees of processes. It needs POSIX, so the rest imports it only when it is used."""
