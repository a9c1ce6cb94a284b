"""The tasks of a streamed chain, for one set of lengths: the tiles that exist, shared out evenly among the blocks."""

from __future__ import annotations

import math

import numpy as np

from fractalnb.ir.plan import GroupPlan, Launch
from fractalnb.ir.tile import TileKernel
from fractalnb.specialize.plan.cells import fill_parameters
from fractalnb.specialize.plan.lengths import Lengths, expand, require_addressable
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage

# Tasks are reordered only within this many turns of the grid, so that those that share operands still meet in L2.
_SORTED_TURNS = 2


def plan_chain(kernel: TileKernel, stage: StreamedChainStage, lengths: Lengths, processors: int) -> GroupPlan:
    axis_map, shape = stage.chain.axis_map, stage.shape
    points, count = lengths.points(axis_map.points)
    firsts = np.arange(count + 1)
    for level in range(len(axis_map.rows)):
        firsts = lengths.starts(axis_map.points + axis_map.rows[: level + 1])[firsts].astype(np.int64)
    firsts = firsts * math.prod(axis.size or 0 for axis in axis_map.lines)
    require_addressable(int(firsts[-1]) + shape.rows)
    heights = np.diff(firsts)
    found, part = expand({"point": np.arange(count)}, -(-heights // shape.rows) * shape.column_tiles)
    point, (row_tile, column_tile) = found["point"], np.divmod(part, shape.column_tiles)
    fields = {
        "row_tile": row_tile,
        "column_tile": column_tile,
        "top": firsts[point] + row_tile * shape.rows,
        "row_count": np.minimum(heights[point] - row_tile * shape.rows, shape.rows),
    }
    fields |= {f"point_{place}": points[axis][point] for place, axis in enumerate(axis_map.points)}
    for expression, name in kernel.tabled.items():
        fields[name] = np.broadcast_to(lengths.evaluate(expression, points), count)[point]
    planned, blocks = GroupPlan(kernel, []), min(len(point), processors * shape.resident)
    order = np.arange(len(point))
    if axis_map.loop and len(point):
        rounds = lengths.counts(axis_map.loop.capacity, points, count)[point]
        planned.steps = int(rounds.max()) if axis_map.loop.kind == "sequential" else 0
        if rounds.min() < rounds.max():
            order = _balanced(-(-rounds // shape.widths.get(axis_map.loop, 1)) + 1, blocks)
    table = np.empty((len(point), len(kernel.fields)), np.int32)
    for place, name in enumerate(kernel.fields):
        table[:, place] = fields[name][order]
    planned.tables["cells"] = table.reshape(-1)
    planned.launches = [Launch(blocks, 0, len(point))] * bool(blocks)
    fill_parameters(planned, lengths, lambda _: lengths.points(axis_map.points + axis_map.rows)[0])
    return planned


def _balanced(costs: np.ndarray, blocks: int) -> np.ndarray:
    """An order in which block `b` takes tasks `b`, `b + blocks` and so on, and all end at about the same time.

    In each turn, the block with the least work so far takes the longest task.
    """
    turns = -(-len(costs) // blocks)
    # The last window is the widest, and ends with its shortest tasks.
    window = np.minimum(np.arange(len(costs)) // (_SORTED_TURNS * blocks), max(turns // _SORTED_TURNS - 2, 0))
    tasks = np.full(turns * blocks, -1)
    tasks[: len(costs)] = np.lexsort((-costs, window))
    grid, loads = tasks.reshape(turns, blocks), np.zeros(blocks, np.int64)
    for row in grid:
        row[loads.argsort(kind="stable")] = row.copy()
        loads += costs[row]
    # Only the first blocks have a task in the last turn.
    order: np.ndarray = grid[:, (grid[-1] < 0).argsort(kind="stable")].reshape(-1)[: len(costs)]
    return order
