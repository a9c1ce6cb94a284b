"""A sum of outer products as a stage. Both operands lie with their depth outermost, and are gathered row by row."""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.ir.nest import Note
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.ir.tile import COMPUTE_THREADS, SLAB, ThreadLayout, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.analysis.instructions import off_tensor_cores, tensor_instruction
from fractalnb.specialize.analysis.operands import is_half, unbroken_run
from fractalnb.specialize.rewrite.outer_sums import as_outer_sum
from fractalnb.specialize.schedule.forming import FormedStage, Forming

_WGMMA_THREADS = COMPUTE_THREADS + 128  # one more warp group copies the operands
_SLOTS = 4


def form_outer_sums(forming: Forming) -> None:
    """Give each equation that `join_outer_products` has made a stage of its own.

    Before:
        outer dw_chunks[chunk, line, column] = sum(k < ...: xs[k + ..., line] * ds[k + ..., column])

    After:
        OuterStage(dw_chunks): points chunk; lines line; column column
    """
    for definition in forming.nest.definitions:
        if definition not in forming.stage_of and (found := as_outer_sum(definition)):
            *points, line, column = definition.axes
            forming.claim(OuterStage([definition], points=tuple(points), lines=(line,), column=column, sum=found))


@dataclass(eq=False, repr=False, kw_only=True)
class OuterStage(FormedStage):
    sum: Contraction

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        left, right, least = self.sum.left, self.sum.right, min(self.line_count, self.column_count)
        copies = is_half(left) and unbroken_run(left, self.axes[-2]) > 0 and unbroken_run(right, self.axes[-1]) > 0
        instruction = (tensor_instruction(schedule, target) if copies else None) or "fma"
        if instruction == "wgmma":
            rows, width, depth, layout = (
                2 * SLAB,
                256 if self.column_count > 128 else 128,
                64,
                ThreadLayout(1, _WGMMA_THREADS, 0),
            )
        elif instruction == "mma":
            rows, width, depth, layout = (
                128,
                128,
                32,
                ThreadLayout(1, 128, 0, resident=1 + (target.shared_bytes > 150 << 10)),
            )
        else:
            rows = width = 128 if least >= 128 and left.dtype.itemsize <= 4 else 64
            depth, layout = 16, ThreadLayout(16, 16, 0, resident=2)
        description = f"{instruction}, a sum of outer products in tiles of {rows} by {width}, {depth} deep"
        tiles = -(-self.column_count // width)
        note = off_tensor_cores([left, right], schedule, target)
        if note is None and instruction == "fma":
            reason = "its rows are not aligned to 16 bytes" if is_half(left) else "only half types can be transposed"
            note = Note(None, f"sum of outer products not on tensor cores: {reason}", slow=False)
        return Tiling(
            instruction,
            rows,
            self.line_count,
            1,
            tiles,
            width,
            depth,
            slots=_SLOTS,
            layout=layout,
            description=description,
            note=note,
        )
