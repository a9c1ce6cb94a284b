"""What a worker needs of the system: a lock between processes, a pause of the others, and a time limit."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_FOREVER = 1e6  # seconds


@contextlib.contextmanager
def locked(file: Path, exclusive: bool) -> Iterator[None]:
    """A transaction on an empty database is a readers-writer lock, which the system frees even if the process dies."""
    with contextlib.closing(sqlite3.connect(file, timeout=_FOREVER, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("BEGIN EXCLUSIVE" if exclusive else "BEGIN")
        database.execute("SELECT count(*) FROM sqlite_master").fetchall()
        yield


@contextlib.contextmanager
def paused(processes: Collection[int], most_seconds: float) -> Iterator[None]:
    """They go on after `most_seconds` at the latest, with 0 for no limit."""
    timer = threading.Timer(most_seconds or _FOREVER, resume, [processes])
    try:
        _send("SIGSTOP", processes)
        timer.start()
        yield
    finally:
        timer.cancel()
        resume(processes)


def resume(processes: Iterable[int]) -> None:
    _send("SIGCONT", processes)


def _send(name: str, processes: Iterable[int]) -> None:
    """Windows has neither signal, so there the processes just go on."""
    for process in processes if hasattr(signal, name) else ():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, getattr(signal, name))


class Watchdog:
    """Ends this process when its time is up, even while it waits in the driver. Then `report` is no longer empty."""

    def __init__(self, report: Path) -> None:
        self._report = report.open("wb")
        self._deadline = 0.0

    def left(self) -> float:
        """In seconds, with 0 for no limit."""
        return self._deadline and max(self._deadline - time.monotonic(), 1e-3)

    def set(self, seconds: float) -> float:
        """Gives the seconds that were left. For both, 0 is no limit."""
        left = self.left()
        faulthandler.cancel_dump_traceback_later()
        self._deadline = seconds and time.monotonic() + seconds
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._report)
        return left
