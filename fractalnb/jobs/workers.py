"""A pool of processes, each of which is replaced when it dies or hangs, as it may after a fault in compiled code.

They can share one GPU. A task does its other work on the GPU inside `sharing()`, and its timing inside `alone()`.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any, TypeVar

from fractalnb.data.errors import Error
from fractalnb.failures import describe_failure
from fractalnb.jobs.guards import Watchdog, locked, paused, resume

Task = TypeVar("Task", bound=Callable[[], Any])

_PAUSES_IN_A_TIMEOUT = 10
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


@dataclass
class _Worker:
    """What a worker's process knows of itself."""

    lock_file: Path
    watchdog: Watchdog
    holds_lock: bool = False
    retiring: bool = False  # the task at hand is its last


_worker: _Worker | None = None


@dataclass(frozen=True)
class Failure:
    """In place of the result of a task that raised, died or hung."""

    message: str


class Workers:
    """At most `count` processes, whose libraries use `threads` each, and which call `setup` as they start.

    A task has `timeout` seconds by the clock and `cpu_seconds` of CPU time. For both, 0 is no limit.
    """

    def __init__(
        self,
        count: int,
        timeout: float,
        threads: int = 1,
        cpu_seconds: float = 0,
        setup: Callable[[], object] | None = None,
    ) -> None:
        self.count, self.timeout, self._threads = max(count, 1), timeout, threads
        self._cpu_seconds, self._setup = cpu_seconds, setup
        self._busy: set[Any] = set()
        self._folder = tempfile.TemporaryDirectory(prefix="fractalnb-workers-")
        self._processes: dict[Any, Any] = {}  # by the pipe to each

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restart()
        self._folder.cleanup()

    def restart(self) -> None:
        """End every process. Later tasks get new ones."""
        self._stop(list(self._processes))

    def run(self, tasks: Iterable[Task], most: Callable[[Task], int] | None = None) -> Iterator[tuple[Task, Any]]:
        """Start the tasks in order, and give each with its result as it ends.

        A task starts only while fewer than `most(task)` others are running. The next is taken from `tasks` only when
        a process is free, and the caller may first `call` on that process.
        """
        pending, running, upcoming = iter(tasks), dict[Any, Task](), None
        while True:
            while len(running) < self.count and (upcoming := upcoming or next(pending, None)):
                if most and len(running) >= most(upcoming):
                    break
                running[self._send(upcoming)], upcoming = upcoming, None
            if not running:
                return
            pipe = connection.wait(list(running))[0]
            yield running.pop(pipe), self._answer(pipe)

    def call(self, task: Callable[[], Any]) -> Any:
        return next(self.run([task]))[1]

    def _send(self, task: Callable[[], Any]) -> Any:
        pipe = next((pipe for pipe in self._processes if pipe not in self._busy), None) or self._start()
        self._busy.add(pipe)
        with contextlib.suppress(OSError):  # a process that has died is found out when it should answer
            pipe.send((task, self.timeout, self._cpu_seconds))
        return pipe

    def _start(self) -> Any:
        context = multiprocessing.get_context("spawn")  # a fork cannot use CUDA
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, Path(self._folder.name), self._setup))
        with _environment(dict.fromkeys(_THREAD_SETTINGS, str(self._threads))), theirs:
            process.start()
        self._processes[ours] = process
        return ours

    def _answer(self, pipe: Any) -> Any:
        self._busy.remove(pipe)
        try:
            result, retiring = pipe.recv()
        except (EOFError, OSError):
            result, retiring = Failure(self._cause_of_death(self._processes[pipe])), True
        if retiring:
            self._stop([pipe])
        return result

    def _cause_of_death(self, process: Any) -> str:
        process.join(5)
        report, status = _report_file(Path(self._folder.name), process.pid), process.exitcode
        if report.exists() and report.stat().st_size:
            return f"there was no answer in {self.timeout:.0f} s"
        if status is None or status >= 0:
            return f"the process died with status {status}"
        if (name := signal.Signals(-status).name) == "SIGPROF":
            return f"the process took over {self._cpu_seconds:g} s of CPU time"
        return f"the process died of {name}"

    def _stop(self, pipes: list[Any]) -> None:
        for pipe in pipes:
            self._processes[pipe].kill()  # it may be waiting for a kernel that never ends
        for pipe in pipes:
            (process := self._processes.pop(pipe)).join()
            _report_file(Path(self._folder.name), process.pid).unlink(missing_ok=True)  # or `alone` would signal it
            self._busy.discard(pipe)
            pipe.close()
        resume(each.pid for each in self._processes.values())  # in case one has died while it was `alone`


def sharing() -> contextlib.AbstractContextManager[None]:
    return _holding(exclusive=False)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """No other worker uses the GPU, or even runs. This must not be entered inside `sharing()`.

    The host's share of a call takes far longer beside workers that compile or check, even on a core of its own.
    """
    with _holding(exclusive=True), contextlib.ExitStack() as stack:
        if _worker:
            others = {int(each.stem) for each in _worker.lock_file.parent.glob("*.late")} - {os.getpid()}
            # Their time runs on, so a hang here must not use it up.
            stack.enter_context(paused(others, _worker.watchdog.left() / _PAUSES_IN_A_TIMEOUT))
        yield


def retire() -> None:
    """Have this worker's process replaced once the task has answered."""
    if _worker:
        _worker.retiring = True


@contextlib.contextmanager
def _holding(exclusive: bool) -> Iterator[None]:
    if _worker is None or (_worker.holds_lock and not exclusive):
        yield
        return
    left = _worker.watchdog.set(0)  # another task's hang is not this one's fault
    with locked(_worker.lock_file, exclusive):
        _worker.watchdog.set(left)
        _worker.holds_lock = True
        try:
            yield
        finally:
            _worker.holds_lock = False


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _report_file(folder: Path, process: int) -> Path:
    return folder / f"{process}.late"


def _serve(pipe: Any, folder: Path, setup: Callable[[], object] | None) -> None:
    global _worker
    _worker = _Worker(folder / "lock", Watchdog(_report_file(folder, os.getpid())))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    if setup:
        setup()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task, timeout, cpu_seconds = pipe.recv()
            if cpu_seconds and hasattr(signal, "setitimer"):
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # the signal ends even a loop in compiled code
            _worker.watchdog.set(timeout)
            try:
                result = task()
            except Exception as error:
                result = Failure(describe_failure(error))
                if not isinstance(error, Error):
                    retire()
            _worker.watchdog.set(0)
            pipe.send((result, _worker.retiring))
