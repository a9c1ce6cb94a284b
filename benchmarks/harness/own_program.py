"""Timing a user's own program. It has no peer, needs no PyTorch, and is not recorded."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fractalnb.check import nests
from fractalnb.check.verify import examine
from fractalnb.data import tree
from fractalnb.data.errors import Error
from fractalnb.data.fractal import FractalTensor
from fractalnb.runtime.call import Call
from fractalnb.runtime.engine import with_leaves
from fractalnb.runtime.explain.traffic import estimate
from fractalnb.runtime.explain.work import Work
from fractalnb.runtime.program import Program
from fractalnb.specialize.schedule.chains.stage import ChainStage

from . import timing
from .case import Case
from .machine import Machine
from .measure import Entry, byte_count, floor, rounded


def time_program(program: Program, positional: Sequence[Any], keywords: dict[str, Any], machine: Machine) -> Entry:
    """A program whose result fails the check is not timed."""
    _, arguments, constants = program._sort_arguments(tuple(positional), keywords)
    arguments = _placed(arguments, program._bind(*arguments, **constants), machine)
    case, call = Case(arguments, list, 0, constants=constants), program._bind(*arguments, **constants)
    machine.release()  # or garbage that is freed during the call would hide its own memory
    peak = machine.our_peak(timing.our_call(program, case))[1]
    execution, report = examine(program, call)
    entry = {"program": program.name, "backend": program.backend, "ok": report.ok, "check": str(report)}
    if execution is None or not report.ok:
        return entry
    warm, single = timing.our_milliseconds(program, case, machine)
    entry |= {"ours_ms": rounded(warm), "single_ms": rounded(single), "peak_bytes": peak}
    entry |= {"launches": execution.launches, "error": rounded(report.error)}
    return entry | _floor(program, call, byte_count([call.values, execution.results]), machine)


def _placed(arguments: tuple[Any, ...], call: Call, machine: Machine) -> tuple[Any, ...]:
    """Lists and arrays move to the device beforehand. Numbers stay as they were given, and so keep their weak types."""
    given, structure = tree.flatten(arguments)
    placed = [
        with_leaves(nests.on_host(value), machine.place) if isinstance(value, FractalTensor) or value.shape else leaf
        for leaf, value in zip(given, call.values, strict=True)
    ]
    return tuple(tree.unflatten(structure, placed))


def _floor(program: Program, call: Call, moved: int, machine: Machine) -> Entry:
    """From the bytes of the arguments and results, and the products. Nobody has said which steps must be in order."""
    if (rates := machine.ceilings("float16")) is None:
        return {}
    arithmetic = 0.0
    for dtype, operations in _operations(program, call).items():
        own = rates if dtype == "float16" else machine.ceilings(dtype)
        arithmetic += operations * own[0] if own else 0
    return floor({"arithmetic": arithmetic, "bytes": moved * rates[1]})


def _operations(program: Program, call: Call) -> Counter[str]:
    """Those of the tiled products, by their type. A chain may do more work than the definition, so none counts."""
    found = Counter[str]()
    with contextlib.suppress(Error):  # a length that follows from data may have no bound that can be planned
        work = Work(call, program._options)
        for group in work.plan.groups:
            dtypes = [product.dtype.name for stage in group.kernel.group.stages for product in stage.products]
            if dtypes and not isinstance(group.kernel.group.stages[0], ChainStage):
                tf32 = dtypes[0] == "float32" and program._options.precision == "tf32"
                found["tf32" if tf32 else dtypes[0]] += estimate(work, group)["flops"]
    return found
