"""An estimate of a kernel's arithmetic and traffic, from its plan alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.chain import LoopPass, Product
from fractalnb.ir.expression import Axis, closure, find
from fractalnb.ir.nest import Buffer
from fractalnb.ir.plan import GroupPlan
from fractalnb.ir.stage import Stage
from fractalnb.ir.tile import Tiling
from fractalnb.runtime.explain.wavefront import CellTable
from fractalnb.runtime.explain.work import Work
from fractalnb.specialize.schedule.chains.stage import ChainStage, StagedChainStage
from fractalnb.specialize.schedule.rows.stage import RowStage


def estimate(work: Work, group: GroupPlan) -> Counter[str]:
    """Named as the emulator's counters are. Each task loads its products' tiles; any other buffer is read once.

    Only products count as arithmetic.
    """
    plan, table, totals = work.plan, CellTable(group), Counter[str]()
    for each in group.kernel.stages:
        stage, tiling = each.stage, each.tiling
        heights = table.column("row_count")[table.cells_of(stage)].astype("int64")
        if isinstance(stage, ChainStage):
            tiled = _count_chain(work, stage, len(heights) / max(int(heights.sum()), 1), totals)
        else:
            tiled = _count_products(stage, tiling, heights * stage.line_count, totals)

        # A row stage has a buffer also for the end of a row that may be too long for the chip.
        stored = (
            stage.layout(group.kernel.group, tiling.lanes).buffered
            if isinstance(stage, RowStage)
            else stage.definitions
        )
        for definition in (each for each in stored if plan.elements.get(each)):
            # A rolling buffer is stored at every step, except by a chain, which holds the state until the last.
            last = definition.rolling_axis if isinstance(stage, ChainStage) else None
            stores = _points(work, [axis for axis in definition.axes if axis is not last])
            totals["global_store_bytes"] += stores * definition.dtype.itemsize
        points = max(_points(work, definition.axes) for definition in stage.definitions)
        bodies = [definition.body for definition in stage.definitions]
        reduced = set(find("read", *find("reduce", *bodies)))
        touched: Counter = Counter()
        for read in find("read", *bodies):
            if read.detail not in tiled and read not in map(algebra.read_in_place, stage.definitions):
                touched[read.detail] += plan.elements[read.detail] if read in reduced else points
        for buffer, elements in touched.items():
            totals["global_load_bytes"] += min(elements, plan.elements[buffer]) * buffer.dtype.itemsize
    return Counter({name: total * group.repeats for name, total in totals.items()})


def _count_products(stage: Stage, tiling: Tiling, heights: np.ndarray, totals: Counter[str]) -> set[Buffer]:
    """Add them to `totals`. Gives the buffers whose loads are now counted."""
    rows, row_tiles = int(heights.sum()), int((-(-heights // tiling.task_rows)).sum())
    pairs = [pair for product in stage.products for pair in algebra.pairs(product)]
    for _, right, axis in pairs:
        totals["flops"] += 2 * rows * stage.column_count * (axis.size or 0)
        totals["global_load_bytes"] += row_tiles * stage.column_count * (axis.size or 0) * right.dtype.itemsize
    for left, axis in {(left, axis) for left, _, axis in pairs}:
        totals["global_load_bytes"] += rows * tiling.column_tiles * (axis.size or 0) * left.dtype.itemsize
    return {read.detail for read in find("read", *stage.products)}


def _count_chain(work: Work, stage: ChainStage, tasks_per_row: float, totals: Counter[str]) -> set[Buffer]:
    """Likewise. The rows of a streamed chain's task share each right operand, and a staged chain loads each once."""
    streamed, axis_map, is_staged = [], stage.chain.axis_map, isinstance(stage, StagedChainStage)
    for item in stage.chain.work:
        steps, loop = (item.steps, axis_map.loop) if isinstance(item, LoopPass) else ([item], None)
        axes = dict.fromkeys(filter(None, (*(stage.rows if is_staged else ()), *axis_map.fixed, loop)))
        for step, factors in ((x, each) for x in steps if isinstance(x, Product) for each in x.factors):
            terms = _points(work, [*axes, *(axis for axis in (step.column, factors.depth) if axis is not loop)])
            totals["flops"] += 2 * terms
            if not is_staged:
                totals["global_load_bytes"] += round(terms * tasks_per_row) * factors.right.dtype.itemsize
                streamed.append(factors.right)
    return {read.detail for read in find("read", *streamed)}


def _points(work: Work, axes: Sequence[Axis]) -> int:
    """Only the axes that lengths depend on are listed point by point, since all of them may be too many."""
    outer = closure(other for axis in axes for other in axis.outer)
    points, count = work.lengths.points(outer)
    counts = [work.lengths.counts(axis.capacity, points, count) for axis in axes if axis not in outer]
    return int(np.prod([np.ones(count, np.int64), *counts], axis=0).sum())
