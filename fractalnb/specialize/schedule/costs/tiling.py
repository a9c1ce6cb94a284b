"""The cost model: an instruction and a tile for each stage."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Note
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import COMPUTE_THREADS, WARP, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES, address, stride_along
from fractalnb.specialize.analysis.instructions import fits_tensor_cores, off_tensor_cores, tensor_instruction
from fractalnb.specialize.analysis.numbers import power_below
from fractalnb.specialize.analysis.reductions import has_contiguous_results, is_plain
from fractalnb.specialize.schedule.costs.fma import STATIC_SHARED_BYTES, fit_shared_memory, fma_tiling
from fractalnb.specialize.schedule.costs.mma import mma_tiling
from fractalnb.specialize.schedule.costs.wgmma import wgmma_tiling
from fractalnb.specialize.schedule.forming import FormedStage

# Row counts fall into four classes, and each class is compiled once. These are the most that the first three hold.
ROW_CLASSES = (16, 64, 255)
_ELEMENT_CELL = 128  # rows, where no product decides
_MOST_VECTORS, _MOST_LOADS = 4, 48  # for one thread of an element stage
_SHORT_REDUCTION = 16
_LARGEST_CELL = 1 << 30
# The weights of the layers that run together should take about this much of the L2 cache.
_BAND_BYTES = 32 << 20
_FEWEST_IN_BAND = 8


def row_class(rows: int) -> int:
    return bisect.bisect_left(ROW_CLASSES, rows)


def choose_tilings(
    group: Group, rows_class: int, schedule: Schedule, target: Target, blocks: int = 1
) -> dict[Stage, Tiling]:
    """`blocks` share each task."""
    formed = {
        each: each.tiling(group, rows_class, schedule, target) for each in group.stages if isinstance(each, FormedStage)
    }
    by_fma = any(not fits_tensor_cores(product.dtype, target) for each in group.stages for product in each.products)
    taken = STATIC_SHARED_BYTES if by_fma else sum(tiling.shared_bytes for tiling in formed.values())

    def choose(stage: Stage) -> Tiling:
        if isinstance(stage, FormedStage):
            return formed[stage]
        if stage.products:
            return _product(group, stage, rows_class, schedule, target, taken)
        return _element(stage, rows_class)

    tilings = fit_shared_memory({stage: choose(stage) for stage in group.stages})
    tilings = {stage: replace(tiling, blocks=blocks) for stage, tiling in tilings.items()}
    if not group.has_waits:
        return tilings
    # Stages over the same rows cut them alike, so that a task waits only for its own rows.
    cell_rows: dict[object, int] = {}
    for stage in sorted(group.stages, key=lambda stage: not stage.products):
        tiling = tilings[stage]
        filling = max(
            tiling.task_rows // tiling.batched_cells // tiling.row_size, 1 if stage.products else _ELEMENT_CELL
        )
        cell_rows[stage.rows] = min(cell_rows.get(stage.rows, filling), tiling.cell_rows)
    tilings = {stage: replace(tiling, cell_rows=cell_rows[stage.rows]) for stage, tiling in tilings.items()}
    if tasks := max((each.column_tiles for each in tilings.values() if each.instruction == "wgmma"), default=0):
        return {stage: _coarsened(stage, tiling, tasks) for stage, tiling in tilings.items()}
    return tilings


def _coarsened(stage: Stage, tiling: Tiling, tasks: int) -> Tiling:
    """An element stage beside a product of that many tasks. A block runs one at a time, so more only add latencies."""
    bodies = [definition.body for definition in stage.definitions]
    if (
        tiling.instruction != "element"
        or isinstance(stage, FormedStage)
        or tiling.width == 1
        or find("reduce", *bodies)
    ):
        return tiling
    spare = tiling.cell_rows * tiling.row_size // (tiling.task_rows * tasks)
    vectors = min(spare, _MOST_VECTORS, _MOST_LOADS // max(len(find("read", *bodies)), 1))
    return replace(tiling, rows=tiling.rows * power_below(vectors))


def _product(group: Group, stage: Stage, rows_class: int, schedule: Schedule, target: Target, taken: int) -> Tiling:
    note = off_tensor_cores(stage.products[0].operands, schedule, target)
    instruction = None if note else tensor_instruction(schedule, target)
    if instruction == "wgmma":
        tiling = wgmma_tiling(group, stage, rows_class, schedule)
    else:
        found = mma_tiling(group, stage, rows_class, schedule, target, taken) if instruction else None
        tiling = found or fma_tiling(stage, rows_class, schedule, len(group.stages) == 1)
        if instruction and not found:
            note = Note(None, "product not on tensor cores: the rest of its loop leaves too little shared memory")
    column_tiles = -(-stage.column_count // tiling.width)
    cell_rows = max(_LARGEST_CELL // max(stage.line_count * column_tiles, 1), 1)
    return replace(tiling, row_size=max(stage.line_count, 1), cell_rows=cell_rows, column_tiles=column_tiles, note=note)


def _element(stage: Stage, rows_class: int) -> Tiling:
    bodies = [definition.body for definition in stage.definitions]
    reductions = [each for each in find("reduce", *bodies) if each.detail[0] != "serial"]
    short = all(_is_short(reduction, stage.column) for reduction in reductions) and all(map(is_plain, bodies))
    width = lanes = 1
    if (short or not reductions) and not stage.loops:
        longest = VECTOR_BYTES // max(2, *(definition.dtype.itemsize for definition in stage.definitions))
        width = math.gcd(longest, stage.column_count) if stage.column_count else 1
    elif not stage.loops:
        lanes = max(_lanes(stage, reduction, rows_class) for reduction in reductions)
    row_size = max(stage.line_count * stage.column_count // width * lanes, 1)
    return Tiling("element", COMPUTE_THREADS, row_size, max(_LARGEST_CELL // row_size, 1), width=width, lanes=lanes)


def _is_short(reduction: Expression, column: Axis | None) -> bool:
    """Whether it is a few steps over whole vectors of neighbouring results."""
    count = reduction.operands[1]
    if column is None or count.high > _SHORT_REDUCTION or not all(axis.kind != "leaf" for axis in count.axes):
        return False
    return has_contiguous_results(reduction, column)


def _lanes(stage: Stage, reduction: Expression, rows_class: int) -> int:
    """Threads share a reduction when neighbouring terms, not neighbouring results, are neighbours in memory."""
    (kind, axis), (body, count) = reduction.detail, reduction.operands
    if kind == "search":
        return 1
    if stage.column is not None and stage.column_count >= WARP:
        strides = [stride_along(address(read), stage.column, axis) for read in find("read", body)]
        if any(found and found[0][0] == 1 and found[0][1] != 1 for found in strides):
            return 1
    if algebra.is_constant(count):
        return min(power_below(count.detail // 8), WARP)
    return 4 if rows_class == len(ROW_CLASSES) else WARP


def band_layers(group: Group, schedule: Schedule, blocks: int) -> int:
    """How many layers run together: as many as have their weights in L2, but enough to fill the GPU.

    Where `blocks` share a task, each layer has rows enough that fewer of them fill it.
    """
    weights = sum(
        (axis.size or 0) * stage.column_count * product.dtype.itemsize
        for stage in group.stages
        for product in stage.products
        for _, _, axis in algebra.pairs(product)
    )
    return schedule.band or max(_BAND_BYTES // blocks // max(weights, 1), _FEWEST_IN_BAND)
