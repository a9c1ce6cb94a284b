"""Making a plan: which tasks there are, in what order, and what each waits for."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from fractalnb.ir.expression import Expression, closure
from fractalnb.ir.nest import Buffer
from fractalnb.ir.plan import GroupPlan, Launch, Plan
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import TileKernel
from fractalnb.specialize.analysis.addresses import element_count
from fractalnb.specialize.plan.cells import Cells, Rows, fill_parameters, list_cells
from fractalnb.specialize.plan.chains import plan_chain
from fractalnb.specialize.plan.clusters import runs_in_clusters
from fractalnb.specialize.plan.lengths import Lengths, require_addressable, starts_of
from fractalnb.specialize.plan.loops import choose_variant, count_steps
from fractalnb.specialize.plan.rows import choose_row_class
from fractalnb.specialize.plan.wavefront import Wavefront
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage
from fractalnb.specialize.schedule.costs.tiling import row_class
from fractalnb.specialize.schedule.loops.stage import LoopStage
from fractalnb.specialize.schedule.rows.stage import RowStage
from fractalnb.specialize.schedule.sweeps import SweepStage
from fractalnb.specialize.specialization import Specialization


class Planner:
    """Makes the plans of one specialization. What does not depend on lengths is worked out once, here."""

    def __init__(self, specialization: Specialization, processors: int) -> None:
        self.specialization, self.processors = specialization, processors
        nest = specialization.nest
        stored: list[Buffer] = [*nest.inputs, *(each for each in nest.definitions if each.kind != "alarm")]
        self.factors: dict[Buffer, list[Expression]] = {buffer: element_count(buffer) for buffer in stored}
        self._wavefronts: dict[TileKernel, Wavefront] = {}

    def plan(self, lengths: Lengths, clustered: Collection[Group] | None = None) -> Plan:
        """`clustered` names the groups whose blocks run in clusters, if that is not for these lengths to decide."""
        nest = self.specialization.nest
        groups = {
            group: self._plan_group(lengths, group, None if clustered is None else group in clustered)
            for group in self.specialization.groups
        }
        chains: dict[Group, int] = {}
        for group, planned in groups.items():
            planned.counts = tuple(lengths.number(loop.count) for loop in group.loops)
            if group.loop and group.loop.signal in group.definitions:
                planned.steps = max(planned.steps, 1)
            planned.launches = planned.launches if planned.repeats else []
            chains[group] = planned.repeats * planned.steps + max((chains[other] for other in group.after), default=0)
        # What its own kernel does not name stays on the chip.
        unstored = {
            each for group, own in groups.items() for each in group.definitions if each not in own.kernel.parameters
        }
        elements = {
            buffer: 0 if buffer in unstored else math.prod(map(lengths.number, factors))
            for buffer, factors in self.factors.items()
        }
        offsets = [
            [lengths.starts(result.levels[: level + 1]) for level in range(result.type.depth)]
            for result in nest.results
        ]
        return Plan(list(groups.values()), elements, offsets, max([1, *chains.values()]))

    def _plan_group(self, lengths: Lengths, group: Group, clustered: bool | None) -> GroupPlan:
        if isinstance(first := group.stages[0], StreamedChainStage):
            return plan_chain(self.specialization.kernel(group, 0), first, lengths, self.processors)
        by_axes = {stage.rows: stage for stage in group.stages}
        shared = {axes: Rows(lengths, group, stage) for axes, stage in by_axes.items()}
        rows = {stage: shared[stage.rows] for stage in group.stages}
        leading = [stage for stage in group.stages if stage.products] or group.stages
        rows_class = row_class(max(rows[each].count * each.line_count for each in leading))
        if isinstance(first, LoopStage):
            rows_class = choose_variant(lengths, first, rows[first].count, self.processors)
        elif isinstance(first, RowStage) and not group.has_waits:
            rows_class = choose_row_class(lengths, first, rows[first].count * first.line_count, self.processors)
        if clustered is None:
            tilings = self.specialization.tilings(group, rows_class)
            clustered = runs_in_clusters(group, tilings, rows, self.specialization.schedule)
        kernel = self.specialization.kernel(group, rows_class, clustered)
        cells = [
            list_cells(lengths, each.stage, each.tiling, rows[each.stage], kernel.uneven) for each in kernel.stages
        ]
        planned = GroupPlan(kernel, [])
        record = _record(kernel, cells)
        if not group.has_waits:
            self._plan_grid(lengths, planned, cells[0], record)
        elif len(record):
            if kernel not in self._wavefronts:
                self._wavefronts[kernel] = Wavefront(kernel, self.specialization.schedule, self.processors)
            record = self._wavefronts[kernel].plan(lengths, planned, cells, record)
        planned.tables["cells"] = record.reshape(-1)
        fill_parameters(planned, lengths, lambda stage: rows[stage].points)
        return planned

    def _plan_grid(self, lengths: Lengths, planned: GroupPlan, cells: Cells, record: np.ndarray) -> None:
        kernel = planned.kernel
        if kernel.lists_tasks:
            starts = starts_of(cells.parts)
            record[:, list(kernel.fields).index("part")], tasks = starts[:-1], int(starts[-1])
            planned.tables["tasks"] = np.arange(len(cells), dtype=np.int32).repeat(cells.parts // kernel.grain)
        else:
            parts = planned.numbers["parts"] = int(cells.parts.max(initial=0))
            require_addressable(tasks := parts * len(cells))
        if tasks:
            blocks = (
                kernel.blocks_for(tasks, self.processors * kernel.blocks_per_processor) if kernel.pipeline else tasks
            )
            planned.launches.append(Launch(blocks, 0, tasks))
            planned.steps = _steps_in_a_task(lengths, kernel.group.stages[0], kernel.stages[0].tiling.variant)


def _steps_in_a_task(lengths: Lengths, stage: Stage, variant: int) -> int:
    """A sweep goes along diagonals. Any other task goes through every point of its loops in turn."""
    if isinstance(stage, LoopStage) and len(stage.loops) == 1:
        return count_steps(lengths, stage, variant)
    if len(stage.loops) < 2 or isinstance(stage, SweepStage):
        return max(sum(lengths.largest(axis.capacity) - 1 for axis in stage.loops) + 1, 0) if stage.loops else 0
    *outer, innermost = closure(stage.loops)
    points, count = lengths.points(tuple(outer))
    rows = np.stack([np.zeros(count, np.int64), *(points[axis] for axis in outer if axis not in stage.loops)])
    tasks = np.unique(rows, axis=1, return_inverse=True)[1].reshape(-1)
    return int(np.bincount(tasks, lengths.counts(innermost.capacity, points, count)).max(initial=0))


def _record(kernel: TileKernel, cells: list[Cells]) -> np.ndarray:
    """The table of cells, with no waits or signals yet."""
    names, first = list(kernel.fields), 0
    record = np.zeros((sum(map(len, cells)), len(names)), np.int32)
    for number, (each, own) in enumerate(zip(kernel.stages, cells, strict=True)):
        columns = record[first : (first := first + len(own))].T
        if number:
            columns[names.index("stage")] = number
        columns[names.index("first_row")] = own.tile * each.tiling.cell_rows
        columns[names.index("row_count")] = own.row_count
        for place, indices in enumerate(own.points.values()):
            columns[names.index(f"point_{place}")] = indices
    return record
