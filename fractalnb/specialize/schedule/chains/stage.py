"""A chain as a stage."""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.ir.chain import Chain, ChainShape
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.ir.tile import WARP_GROUP, ThreadLayout, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.schedule.forming import FormedStage

_LARGEST_CELL = 1 << 30


@dataclass(eq=False, repr=False, kw_only=True)
class ChainStage(FormedStage):
    chain: Chain
    shape: ChainShape

    def _tiling(self, rows: int, cell_rows: int, width: int, details: list[str]) -> Tiling:
        shape, count = self.shape, sum(len(product.factors) for product in self.chain.products)
        kind = f"{shape.instruction}, a chain of {count} product{'s' * (count != 1)} on tiles of {shape.rows} rows"
        layout, text = ThreadLayout(shape.groups, WARP_GROUP, 0, resident=shape.resident), "; ".join([kind, *details])
        return Tiling(shape.instruction, rows, 1, cell_rows, width=width, layout=layout, description=text)


class StreamedChainStage(ChainStage):
    """It has a kernel to itself, whose table has a line for each tile of its rows."""

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        shape, loop, passes, details = self.shape, self.chain.axis_map.loop, len(self.chain.passes), []
        if loop and passes:
            pieces = f", {shape.widths[loop]} at a time" if self.chain.axis_map.cut else ""
            details.append(f"{f'{passes} passes' if passes > 1 else 'a loop'} over {loop.name}{pieces}")
        if shape.split:
            details.append(f"{shape.split.size} columns in {shape.across * shape.column_tiles} parts")
        return self._tiling(shape.rows, 1, max(map(shape.span, shape.widths)), details)


class StagedChainStage(ChainStage):
    """Each of the plan's rows is a task, so the chain itself has no points."""

    @property
    def name(self) -> str:
        return ", ".join(each.name for each in self.definitions if each not in self.private)

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        kept = ", ".join(state.name for state in self.chain.states if state.axes)
        details = [f"kept on the chip along {loop.name}: {kept}" for loop in self.loops]
        return self._tiling(1, _LARGEST_CELL, 1, details)
