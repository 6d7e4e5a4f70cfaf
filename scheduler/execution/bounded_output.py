"""What a run's processes print, kept within a limit: the start and the end, and a note of what was cut."""

import threading

_KEPT_BYTES = 32 * 1024  # at each end


class BoundedOutput:
    def __init__(self) -> None:
        self._start = b""
        self._end = b""
        self._mutex = threading.Lock()  # Another thread reads a live run's output.
        self.size = 0

    def add(self, data: bytes) -> None:
        with self._mutex:
            self.size += len(data)
            if room := _KEPT_BYTES - len(self._start):
                self._start, data = self._start + data[:room], data[room:]
            self._end = (self._end + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def text(self) -> str:
        """A byte that is not UTF-8 becomes an escape, such as ``\\xff``."""
        with self._mutex:
            start, end, cut = self._start, self._end, self.size - len(self._start) - len(self._end)
        note = f"\n[{cut:,} bytes cut]\n".encode() if cut else b""
        return (start + note + end).decode(errors="backslashreplace")
