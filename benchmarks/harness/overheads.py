"""What surrounds the kernels: starting up, compiling, the host's share of a call, and how costs grow."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fractalnb
from fractalnb.jobs import workers
from fractalnb.jobs.compiling import processes

from . import timing
from .case import Blanks, Case
from .machine import Machine
from .measure import byte_count
from .row import Row

_HOST_ROUNDS, _HOST_CALLS, _STARTS = 30, 10, 5
_MEBIBYTE = 2**20


def first_call(row: Row, warm_cache: bool, machine: Machine) -> dict[str, Any]:
    def in_new_process(cache: str | None) -> dict[str, Any]:
        with workers.sharing(), processes(1) as pool:
            return pool.submit(_first_call, row, type(machine), cache).result()

    if not warm_cache:
        with tempfile.TemporaryDirectory() as empty:
            return in_new_process(empty)
    _warm(row, machine)
    found = in_new_process(None)
    return found | ({"failure": "it compiled kernels that should have been in the cache"} if found["compiled"] else {})


def _first_call(row: Row, kind: Callable[[], Machine], cache: str | None) -> dict[str, Any]:
    if cache:
        os.environ["FRACTALNB_CACHE"] = cache
    machine = kind()
    arguments = row.case(machine.device).arguments
    machine.synchronize()
    started = time.perf_counter()
    program = row.program(machine.backend)
    execution = program._execute(program._bind(*arguments))
    machine.synchronize()
    return {"value": time.perf_counter() - started, "compiled": execution.compiled}


def _warm(row: Row, machine: Machine) -> tuple[Callable[..., Any], Case]:
    with workers.sharing():
        program, case = row.timed(machine.backend), row.case(machine.device)
        timing.our_call(program, case)()
        machine.synchronize()
    return program, case


def host_time(row: Row, new_lengths: bool, machine: Machine) -> dict[str, Any]:
    """From the call to its return, in a loop. A call that follows a wait for the GPU finds the host's caches cold."""
    (program, case), samples = _warm(row, machine), []
    with workers.alone():
        for _ in range(_HOST_ROUNDS):
            for call in [timing.our_call(program, case, new_lengths) for _ in range(_HOST_CALLS)]:
                started = time.perf_counter()
                call()
                samples.append((time.perf_counter() - started) * 1e6)
            machine.synchronize()
    figures = {
        "after_waiting": statistics.median(samples[::_HOST_CALLS]),
        "slowest_tenth": statistics.quantiles(samples, n=10)[-1],
    }
    return {"value": statistics.median(samples)} | figures


def milliseconds(row: Row, machine: Machine) -> float:
    program, case = _warm(row, machine)
    with workers.alone():
        return timing.our_milliseconds(program, case, machine)[1]


def peak_bytes(row: Row, machine: Machine) -> float:
    return _memory(row, machine)[0]


def gigabytes(row: Row, machine: Machine) -> dict[str, Any]:
    """All that a call holds, with its arguments."""
    return {"value": (peak_bytes(row, machine) + byte_count(row.prepare(Blanks(row.dtype)).arguments)) / 1e9}


def working_bytes(row: Row, machine: Machine) -> float:
    """The memory that a call holds beyond its arguments and results."""
    peak, results = _memory(row, machine)
    return peak - results


def _memory(row: Row, machine: Machine) -> tuple[int, int]:
    with workers.sharing():
        program, case = row.timed(machine.backend), row.case(machine.device)
        machine.release()
        result, peak = machine.our_peak(timing.our_call(program, case))
        machine.synchronize()
    return peak or 0, byte_count(result)


def beside_peer(row: Row, machine: Machine) -> dict[str, Any]:
    peak, results = _memory(row, machine)
    with workers.sharing():
        theirs = min(machine.peer_peak(peer)[1] or 0 for peer in row.case(machine.device).peers())
        machine.synchronize()
    ours, peer = ((each - results) / _MEBIBYTE for each in (peak, theirs))
    return {"value": ours, "limit": peer, "peer_value": peer}


def growth(figure: Callable[[Row, Machine], float], base: Row, larger: Row, machine: Machine) -> dict[str, Any]:
    before, after = figure(base, machine), figure(larger, machine)
    return {"value": after / before, "before": before, "after": after}


def emulation(size: int, times: float, machine: Machine) -> dict[str, Any]:
    """The limit is the simulator's time, divided by `times`."""
    with processes(1) as one, processes(1) as other:
        futures = one.submit(_emulation, size, False), other.submit(_emulation, size, True)
        ours, theirs = (future.result() for future in futures)
    if ours is None or theirs is None:
        return {"failure": f"the {'emulator' if ours is None else 'simulator'} gave a wrong product"}
    return {"value": ours * 1e3, "limit": theirs * 1e3 / times, "peer_value": theirs * 1e3}


def _emulation(size: int, simulator: bool) -> float | None:
    os.environ["NUMBA_ENABLE_CUDASIM"] = str(int(simulator))
    from .emulation import seconds

    return seconds(size, simulator)


def start_up(arguments: Sequence[str], machine: Machine) -> dict[str, Any]:
    """The life of a new Python process, with its bytecode cached as after an installation."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    root, samples = Path(fractalnb.__file__).parents[1], []
    with workers.alone():
        for _ in range(_STARTS):
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=root, env=environment, capture_output=True, check=True)
            samples.append(time.perf_counter() - started)
    return {"value": statistics.median(samples)}
