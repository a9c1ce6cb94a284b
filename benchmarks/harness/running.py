"""Running many rows at once: compiling and checking fill the cores, while timed sections take turns on the GPU."""

from __future__ import annotations

import importlib.util
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fractalnb.data.errors import DeviceError
from fractalnb.data.processors import cores
from fractalnb.ir.schedule import Schedule
from fractalnb.isa.targets import find_target
from fractalnb.jobs import workers
from fractalnb.jobs.compiling import Gpu, compile_kernel, gpu_bytes, plan_and_kernels, this_gpu
from fractalnb.runtime.devices import has_gpu

from .case import Blanks
from .gpu import GpuMachine
from .machine import Machine, instance
from .measure import Entry, floor, measure
from .row import Limit, Row
from .timing import our_call

_WORKER_BYTES = 6 << 30  # the most that a row needs, of the GPU's memory and of the host's


@dataclass(frozen=True)
class Measure:
    """The task of one row."""

    row: Row | Limit
    machine: type[Machine]

    def __call__(self) -> Entry:
        started = time.perf_counter()
        machine = instance(self.machine)
        entry = measure(self.row, machine)
        return entry | {"hardware": machine.hardware(), "seconds": round(time.perf_counter() - started, 1)}


def require_machine(rows: Sequence[Row | Limit], jobs: int) -> tuple[Gpu | None, int]:
    """The GPU, if the rows need one, and how many of them run at a time."""
    needs_gpu = not all(isinstance(row, Row) and row.on_host for row in rows)
    if needs_gpu and not has_gpu():
        raise DeviceError(
            "these benchmarks need an NVIDIA GPU, and none was found. "
            "`fractalnb bench FILE.py` times a program without one."
        )
    if importlib.util.find_spec("torch") is None:
        raise DeviceError("bench needs PyTorch with CUDA, which runs the peers. Install it with `pip install torch`.")
    return (this_gpu(), jobs or worker_count(gpu_bytes())) if needs_gpu else (None, 1)


def worker_count(gpu_bytes: int) -> int:
    """Some cores stay free for the threads of the driver and of the peers."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else gpu_bytes
    return max(min(cores() * 7 // 8, min(gpu_bytes, host_bytes) // _WORKER_BYTES), 1)


def entries(
    rows: Sequence[Row | Limit], gpu: Gpu | None, jobs: int, timeout: float, machine: type[Machine] = GpuMachine
) -> Iterator[Entry]:
    """Each row's entry, as it is finished. Those that measure the host come last, when it is quiet."""
    on_host = [row for row in rows if isinstance(row, Row) and row.on_host]
    races = [row for row in rows if isinstance(row, Row) and not row.on_host]
    limits = [row for row in rows if isinstance(row, Limit)]
    # JAX compiles anew in each process, and so holds up all timing: its rows go together. Long checks come next.
    races.sort(key=lambda row: ("JAX" in row.peer, _operations(row)), reverse=True)
    used = dict.fromkeys([*races, *(row for limit in limits for row in limit.uses)])
    quiet = max(cores() // 4, 1)

    def most_at_once(task: Any) -> int:
        """A limit measures the host, so it starts only once all but the slowest checks are over."""
        return quiet if isinstance(task.row, Limit) else jobs

    with workers.Workers(min(jobs, len(rows)), timeout) as pool:
        # Nothing is timed while a compiler tries kernels on the GPU. So all are done first, and fill their disk caches.
        first_calls = [partial(_call_peer, row, machine) for row in races if row.peer_compiles]
        first_calls += [partial(_call_ours, row, machine) for row in used if row.autograd]
        first_calls += [partial(compile_row, row, Schedule(), gpu) for row in used if not row.autograd]
        deque(pool.run(first_calls), maxlen=0)  # whatever fails here fails again when its row runs
        ceilings = pool.call(partial(_ceilings, machine, sorted({row.arithmetic for row in races}))) if races else {}
        if isinstance(ceilings, workers.Failure):
            raise DeviceError(f"the GPU's speed could not be measured: {ceilings.message}")
        tasks = [Measure(row, machine) for row in races] + [Measure(row, machine) for row in limits]
        for task, outcome in pool.run(tasks, most_at_once):
            yield _with_floor(_entry(task, outcome), ceilings)
    with workers.Workers(1, timeout, threads=cores()) as pool:
        yield from (_entry(*pair) for pair in pool.run(Measure(row, Machine) for row in on_host))


def _call_peer(row: Row, kind: type[Machine]) -> None:
    machine = instance(kind)
    with machine.tuning_in_turns():
        for peer in row.case(machine.device).peers():
            peer.call()
    machine.release()


def _call_ours(row: Row, kind: type[Machine]) -> None:
    machine = instance(kind)
    our_call(row.timed(machine.backend), row.case(machine.device))()
    machine.release()


def compile_row(row: Row, schedule: Schedule, gpu: Gpu | None) -> None:
    """Fill the disk cache, without the GPU."""
    if gpu is None:
        return
    program, case = row.program(schedule=schedule), row.prepare(Blanks(row.dtype))
    call, target = program._bind(*case.arguments, **case.constants), find_target(row.architecture or gpu.target)
    for kernel in plan_and_kernels(call, program._options, target, gpu.processors)[1]:
        compile_kernel(kernel, gpu.capability)


def _operations(row: Row) -> float:
    try:
        return float("inf") if row.sample.endswith(".py") else row.prepare(Blanks(row.dtype)).operations
    except Exception:  # reported when the row runs
        return 0


def _ceilings(kind: type[Machine], dtypes: Sequence[str]) -> dict[str, Any]:
    machine = instance(kind)
    with workers.sharing():
        machine.release()  # which opens the GPU
    with workers.alone():
        return {dtype: machine.ceilings(dtype) for dtype in dtypes}


def _with_floor(entry: Entry, ceilings: dict[str, Any]) -> Entry:
    if "operations" not in entry or not (costs := ceilings[entry["dtype"]]):
        return entry
    work = {"arithmetic": entry["operations"], "bytes": entry["bytes"], "steps": entry["steps"]}
    return entry | floor({name: work[name] * cost for name, cost in zip(work, costs, strict=True)})


def _entry(task: Measure, outcome: Any) -> Entry:
    return (
        task.row.blank_entry() | {"failure": outcome.message} if isinstance(outcome, workers.Failure) else dict(outcome)
    )
