"""Each level of the compiler's work on one call, as text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fractalnb.ir.nest_printer import format_nest
from fractalnb.ir.printer import format_block, format_function
from fractalnb.ir.tile import TileKernel
from fractalnb.runtime.describe.summary import describe_kernels, describe_memory
from fractalnb.runtime.explain.work import Work


def _schedule(work: Work) -> str:
    schedule, steps = work.options.schedule, work.plan.sequential_steps
    lines = [f"{schedule!r} for {work.target.name}: {steps} sequential step{'s' * (steps != 1)}"]
    lines += [*describe_kernels(work.plan), describe_memory(work.scratch_bytes, work.nest)]
    parts = {
        "Derived forms:": [note for note in work.notes if note.derived],
        "Slow places:": [note for note in work.notes if note.slow],
        "Rewrites that did not apply:": [note for note in work.notes if not (note.slow or note.derived)],
    }
    for title, notes in parts.items():
        lines += ["", title, *(f"  {note}" for note in notes)] * bool(notes)
    return "\n".join(lines)


def _derived(work: Work) -> str:
    return "\n".join([*(f"# {note}" for note in work.nest.notes if note.derived), format_function(work.function)])


def _nest(work: Work) -> str:
    return f"# Passes that changed the program: {', '.join(work.passes) or 'none'}\n{format_nest(work.nest)}"


def _ptx(work: Work) -> str:
    from fractalnb.cuda.compile.compiler import compile_ptx

    return "\n".join(compile_ptx(work.source(group)) for group in work.plan.groups).expandtabs()


def _tiles(kernel: TileKernel) -> str:
    whole = replace(kernel.body, parameters=tuple(kernel.parameters.values()))
    return format_block(whole, f"kernel {kernel.name}")


LISTINGS: dict[str, Callable[[Work], str]] = {
    "ir": lambda work: format_function(work.call.function),
    "derived": _derived,
    "nest": _nest,
    "schedule": _schedule,
    "tile": lambda work: "\n\n".join(_tiles(group.kernel) for group in work.plan.groups),
    "kernel": lambda work: "\n\n".join(work.source(group).source for group in work.plan.groups),
    "ptx": _ptx,
}
