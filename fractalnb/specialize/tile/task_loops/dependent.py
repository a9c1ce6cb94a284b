"""Programmatic dependent launch: a kernel starts while the one before it still runs, and waits only when it must."""

from __future__ import annotations

from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import Block, Statement, walk
from fractalnb.ir.tile import Tile, TileKernel
from fractalnb.isa.instructions import AWAIT_EARLIER
from fractalnb.isa.targets import find_target


def start_early(kernel: TileKernel) -> None:
    """Make a plain grid in a loop that stops a dependent launch. Such a loop has many short kernels.

    Until it waits, a block reads only the plan's tables and the call's arguments, which no kernel of the call writes.
    So it finds its task, and streams its first weights, behind the kernel before it. That is not all that it waits for:
    every kernel stores something, so it has itself waited before it ends.
    """
    group = kernel.group
    if group.has_waits or not any(loop.signal for loop in group.loops):
        return
    if not AWAIT_EARLIER.runs_on(find_target(kernel.target)):
        return
    kernel.starts_early = True
    changing = {
        value for source, value in kernel.parameters.items() if isinstance(source, Definition) or source == "alarms"
    }
    maps_change = any(isinstance(each.buffer, Definition) for each in kernel.maps)

    def must_wait(statement: Statement[Tile]) -> bool:
        return any(
            not changing.isdisjoint(each.operands) or (maps_change and each.attributes.get("name") == "tensor_map")
            for each in walk(Block(statements=[statement]))
        )

    for block in (block for stage in kernel.stages for block in stage.blocks.values()):
        place = next((place for place, statement in enumerate(block.statements) if must_wait(statement)), None)
        if place is not None:
            block.statements[place:place] = (
                _call("await_earlier", "the kernels before this one are done"),
                _call("admit_next", "the next kernel may start, and wait in its turn"),
            )


def _call(name: str, reason: str) -> Statement[Tile]:
    return Statement("instruction", (), (), {"name": name, "reason": reason})
