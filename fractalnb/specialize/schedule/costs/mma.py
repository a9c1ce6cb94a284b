"""The cost model of a product by `mma`: its tile, how its warps stand, and the depth of its pipeline."""

from __future__ import annotations

from dataclasses import replace

from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import COMPUTE_THREADS, WARP, ThreadLayout, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.numbers import power_below
from fractalnb.specialize.schedule.costs.panels import SIDE, Panel
from fractalnb.specialize.schedule.sources import ProductSource, list_sources

_ROWS = (16, 32, 64, 128)  # for each class of row count
# A square of this side is the most that a warp's registers hold, and the least that shared memory can keep fed.
_WARP_SIDE = 64
_STEP_BYTES = 64
_SMALL_TILE = 128  # rows and columns together
_LARGE_SIDE = 2048
_ROOMY = 160 << 10
_MOST_SLOTS = 4
_TASK_LOOP_BYTES = 256


def mma_tiling(
    group: Group, stage: Stage, rows_class: int, schedule: Schedule, target: Target, taken: int
) -> Tiling | None:
    """None if no tile leaves room for two slots, once other stages have `taken` theirs."""
    alone = len(group.stages) == 1
    large = alone and _is_large(group, stage, rows_class, schedule)
    # Two small blocks on a processor hide each other's waits, but stages with no product need the usual size.
    threads, accumulators = 128 if alone and not large else COMPUTE_THREADS, len(stage.products)
    rows = max(schedule.rows or _ROWS[rows_class], SIDE)
    columns = schedule.columns or (threads if rows_class == len(_ROWS) - 1 else 64)
    warp_rows = min(rows, _WARP_SIDE, power_below(_WARP_SIDE**2 // (SIDE * accumulators)))
    down = min(rows // warp_rows, threads // WARP)
    across = threads // WARP // down
    widest = min(columns // accumulators, 2 * stage.column_count - 1) // across
    warp_width = max(power_below(min(widest, _WARP_SIDE**2 // (warp_rows * accumulators))), SIDE)
    rows, width = down * warp_rows, across * warp_width
    roomy = alone and target.shared_bytes >= _ROOMY
    # Deeper steps have fewer barriers, if there is room for them.
    depth_bytes = _STEP_BYTES << (rows + width * accumulators <= _SMALL_TILE or (roomy and accumulators == 1))
    layout = ThreadLayout(down, across * WARP, 0, resident=COMPUTE_THREADS // threads)
    depth = depth_bytes // stage.products[0].dtype.itemsize
    tiling = Tiling("mma", rows, 1, 1, width=width, depth=depth, multiplies_late=large, layout=layout)
    for resident in range(layout.resident, 0, -1):
        budget = target.shared_for_each(resident) - _TASK_LOOP_BYTES
        slots = (budget - taken) // slot_bytes(stage, tiling)
        if slots >= 2:
            slots = min(slots, schedule.slots or _MOST_SLOTS)
            return replace(tiling, layout=replace(layout, resident=resident), slots=slots)
    return None


def _is_large(group: Group, stage: Stage, rows_class: int, schedule: Schedule) -> bool:
    """Whether one wide tile does better than two, whose operands would be all that the L2 cache can deliver."""
    if group.has_waits or len(stage.products) > 1:
        return False
    if schedule.columns:
        return schedule.columns == COMPUTE_THREADS
    depth = sum(source.depth.size or 0 for source in sources_of(stage))
    return rows_class == len(_ROWS) - 1 and min(depth, stage.column_count) >= _LARGE_SIDE


def sources_of(stage: Stage) -> list[ProductSource]:
    return list_sources(stage, SIDE, compact=True)


def panels_of(stage: Stage, tiling: Tiling, source: ProductSource) -> list[Panel]:
    """That of the left operand, and then one for each right one."""
    assert tiling.layout is not None
    itemsize, threads = stage.products[0].dtype.itemsize, tiling.layout.threads
    depth_first = Panel(tiling.depth, tiling.width * itemsize, threads, depth_contiguous=False)
    depth_last = Panel(tiling.width, tiling.depth * itemsize, threads)
    rights = (depth_last if matrix.depth_contiguous else depth_first for matrix in source.matrices)
    return [replace(depth_last, rows=tiling.rows), *rights]


def slot_bytes(stage: Stage, tiling: Tiling) -> int:
    return max(sum(panel.size for panel in panels_of(stage, tiling, source)) for source in sources_of(stage))
