"""The cost model of a product on Hopper's tensor cores: its tile, the pipeline that feeds it, and who multiplies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import find
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import BOX, SLAB, WIDEST_IN_FOUR_GROUPS, WIDEST_INSTRUCTION, PipelineShape, Tiling
from fractalnb.specialize.analysis.dependence import distance
from fractalnb.specialize.analysis.numbers import power_below
from fractalnb.specialize.analysis.products import weight_axes
from fractalnb.specialize.schedule.sources import arrange

_TYPICAL_ROWS = (16, 64, 128, 256)  # of each class of row count
_TYPICAL_MATRICES = 32  # in a list that has a right operand for each element
_NARROWEST = 16  # columns in a row of the smallest swizzle
_CONSUMER_TILE = 128 * 128  # the accumulators that one warp group's registers hold
_LARGEST_DEEP_SLOT = 40 << 10
_MOST_SLOTS = 8
_MOST_WEIGHT_SLOTS = 16
_PIPELINE_BYTES = 200 << 10
# With this many boxes of right operands for each result, an epilogue is not worth hiding at the price of more traffic.
_LONG_TASK = 32
# Where tasks wait, the last steps of a ragged batch have few rows, and a smaller tile gets through them sooner.
_LONG_WAITING_TASK = 128
_SLAB_SHARES = 2, 4  # how many tiles the rows of one `wgmma` may be cut into
_LAYERS = 4, 8  # a guess at how many run at once, with few rows and with many


def wgmma_tiling(group: Group, stage: Stage, rows_class: int, schedule: Schedule) -> Tiling:
    """The largest tile that still gives most processors a task, unless a smaller one lets the weights stay on chip."""
    batches_cells = schedule.bundle and rows_class < 2 and _shares_weights_between_cells(group, stage)
    widest = WIDEST_INSTRUCTION if _only_products(group) and not batches_cells else WIDEST_IN_FOUR_GROUPS
    if schedule.launch in (None, "pinned") and rows_class < 2 and keeps_weights(group, stage) and not batches_cells:
        for rows in (SLAB, 32, 16) if rows_class else (16,):
            tiling = _fitted(stage, schedule.rows or rows, schedule.columns or BOX, widest)
            if _steps(stage, tiling) * slot_bytes(stage, tiling) <= _PIPELINE_BYTES:
                return tiling
    rows, wanted = (
        _TYPICAL_ROWS[rows_class],
        64 if group.has_waits and rows_class < 2 else 128,
    )
    if rows_class == len(_TYPICAL_ROWS) - 1 and _runs_all_at_once(group, stage):
        rows *= 16  # there is no most, and no row waits for another
    for tile_rows, columns in _tiles(group, stage, rows_class + batches_cells):
        tiling = _fitted(stage, schedule.rows or tile_rows, schedule.columns or columns, widest)
        tasks = -(-rows // tiling.rows) * -(-stage.column_count // tiling.width)
        if tasks * _cells_at_once(group, stage, rows_class) >= wanted:
            break
    if rows_class == 1 and not group.has_waits and not schedule.rows:
        # Processors would still stand idle, so more of them share the copying of a few rows.
        tasks *= _cells_at_once(group, stage, rows_class)
        for shares in _SLAB_SHARES:
            if tasks * shares <= wanted:
                tiling = _fitted(stage, SLAB // shares, schedule.columns or columns, widest)
    return replace(tiling, batched_cells=max(tiling.rows // (16 << rows_class), 1)) if batches_cells else tiling


def _runs_all_at_once(group: Group, stage: Stage) -> bool:
    """Whether it is outside any recurrence, or takes as its rows what other stages of one go through step by step."""
    stepping = (each for each in group.stages if len(each.points) > len(stage.points))
    return not group.has_waits or any(len(each.rows) < len(stage.rows) for each in stepping)


def _tiles(group: Group, stage: Stage, rows_class: int) -> Iterator[tuple[int, int]]:
    """Rows and columns, largest first."""
    rows = min(_TYPICAL_ROWS[rows_class], 2 * SLAB)
    boxes = sum(-(-depth // BOX) for depth, _ in _sources(stage))
    is_long = boxes * len(stage.products) >= (_LONG_WAITING_TASK if group.has_waits else _LONG_TASK)
    if rows <= SLAB or is_long or not _only_products(group):
        yield rows, WIDEST_INSTRUCTION
    yield rows, 128
    yield min(rows, SLAB), 128
    yield min(rows, SLAB), 64
    if not group.has_waits:
        yield min(rows, SLAB), 32


def _only_products(group: Group) -> bool:
    return all(each.products for each in group.stages)


def _sources(stage: Stage) -> list[tuple[int, int]]:
    """The depth of each left operand in 16-bit words, and how many accumulators it feeds."""
    words = stage.products[0].dtype.itemsize // 2
    return [((source.depth.size or 0) * words, sum(map(len, source.rights.values()))) for source in arrange(stage)[1]]


def _fitted(stage: Stage, rows: int, columns: int, widest: int) -> Tiling:
    width = power_below(min(columns // len(stage.products), widest, 2 * stage.column_count - 1))
    tiling = Tiling("wgmma", max(rows, 16), 1, 1, width=max(width, _NARROWEST), depth=BOX)
    # A small tile's step is over before its barriers are, so it takes deeper steps.
    for depth in (128, 256):
        deeper = replace(tiling, depth=depth)
        divides = all(-(-size // BOX) * BOX % depth == 0 for size, _ in _sources(stage))
        if divides and slot_bytes(stage, deeper) <= _LARGEST_DEEP_SLOT:
            tiling = deeper
    # wgmma always reads 64 rows. Those past a shorter tile must fall on the right operands, which follow it.
    right_rows = min(count for _, count in _sources(stage)) * tiling.width * tiling.depth // BOX
    return tiling if tiling.rows + right_rows >= SLAB else _fitted(stage, 2 * tiling.rows, columns, widest)


def _steps(stage: Stage, tiling: Tiling) -> int:
    return sum(-(-depth // tiling.depth) for depth, _ in _sources(stage))


def slot_bytes(stage: Stage, tiling: Tiling) -> int:
    return 2 * tiling.depth * (tiling.rows + max(count for _, count in _sources(stage)) * tiling.width)


def _weight_axes(stage: Stage) -> set[object]:
    return {axis for product in stage.products for axis in weight_axes(product)}


def _shares_weights_between_cells(group: Group, stage: Stage) -> bool:
    """Whether two cells with the same weights can be ready at once, as on the diagonal of a grid."""
    others = [axis for axis in stage.points if axis not in _weight_axes(stage)]
    return group.has_waits and len(group.stages) == 1 and stage.line_count == 1 and len(others) > 1


def keeps_weights(group: Group, stage: Stage) -> bool:
    """Whether step after step of a recurrence multiplies by the same matrices, and nothing else runs between."""
    rights = [right for product in stage.products for _, right, _ in algebra.pairs(product)]
    if not group.has_waits or not _only_products(group):
        return False
    fresh = any(read in stage.waits for read in find("read", *rights))
    return not fresh and any(axis not in _weight_axes(stage) for axis in stage.points)


def _cells_at_once(group: Group, stage: Stage, rows_class: int) -> int:
    if not group.has_waits:
        return math.prod(axis.size or _TYPICAL_MATRICES for axis in stage.points)
    waits = stage.waits.values()
    if sum(axis.kind == "sequential" for axis in stage.points) > 1 and all(
        len(wait.points) == len(wait.producer.points) for wait in waits
    ):
        regular = all(distance(axis, index) is not None for wait in waits for axis, index in wait.points)
        return _LAYERS[rows_class >= 2 and regular]
    own_chains = sum(all(wait.carried for wait in each.waits.values()) for each in group.stages if each.waits)
    return max(own_chains, 1)


def make_pipeline(
    group: Group, tilings: dict[Stage, Tiling], budget: int, rows_class: int, schedule: Schedule
) -> PipelineShape | None:
    """`budget` is the shared memory that the pipeline may take."""
    products = {stage: tiling for stage, tiling in tilings.items() if tiling.instruction == "wgmma" and stage.products}
    if not products:
        return None
    size = max(slot_bytes(stage, tiling) for stage, tiling in products.items())
    counts = {_steps(stage, tiling) for stage, tiling in products.items()}
    steps = counts.pop() if len(counts) == 1 and len(products) == len(tilings) else 0
    fits = all(
        max(tiling.rows, SLAB) * tiling.width * len(stage.products) <= _CONSUMER_TILE
        for stage, tiling in products.items()
    )
    holds_weights = (
        0 < steps <= min(budget // size, _MOST_WEIGHT_SLOTS)
        and all(
            keeps_weights(group, stage) and tiling.batched_cells == tiling.blocks == 1
            for stage, tiling in products.items()
        )
        and (schedule.launch == "pinned" or (schedule.launch is None and rows_class < 2 and _has_small_tiles(products)))
    )
    slots = steps if holds_weights else min(schedule.slots or _MOST_SLOTS, budget // size)
    # A block that keeps its weights runs one chain of steps, so it has no second task to overlap.
    consumer_groups = 2 if steps and fits and schedule.overlap and not holds_weights else 1
    compact = len(products) == len(tilings) and any(
        tiling.width * len(stage.products) > WIDEST_IN_FOUR_GROUPS and tiling.batched_cells == 1
        for stage, tiling in products.items()
    )
    return PipelineShape(slots, size, consumer_groups, steps, holds_weights, compact)


def _has_small_tiles(products: dict[Stage, Tiling]) -> bool:
    return all(tiling.rows <= SLAB and tiling.width * len(stage.products) <= BOX for stage, tiling in products.items())
