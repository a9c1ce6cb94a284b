"""The cost model of a product on the ordinary arithmetic units: its tile, its threads and its shared memory."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fractalnb.ir.schedule import Schedule
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.stage import Stage
from fractalnb.ir.tile import COMPUTE_THREADS, ThreadLayout, Tile, Tiling, in_registers
from fractalnb.specialize.analysis.numbers import power_below

SharedTiles = dict[np.dtype, tuple[Variable[Tile], Variable[Tile]]]

RUN = 4  # neighbouring columns in one thread, which move as one vector
_SIDE = 16  # of a square of `COMPUTE_THREADS`
_BANK_BYTES = 128
STATIC_SHARED_BYTES = 47 << 10  # the task loop takes some of the 48 KiB
_ROWS = (16, 32, 64, 64)  # for each class of row count


def fma_tiling(stage: Stage, rows_class: int, schedule: Schedule, alone: bool) -> Tiling:
    """A stage that is `alone` in its kernel may choose the size of the block."""
    shared = schedule.coalesce and schedule.shared_tiles
    if shared and schedule.register_tiles:
        return _register_tiles(stage, rows_class, schedule, alone)
    side = min(schedule.rows or 32, 32) if alone else _SIDE
    layout = ThreadLayout(side, side, buffers=int(shared), coalesced=schedule.coalesce)
    return Tiling("fma", side, 1, 1, width=side, depth=side if shared else 1, layout=layout)


def _register_tiles(stage: Stage, rows_class: int, schedule: Schedule, alone: bool) -> Tiling:
    accumulators, words = len(stage.products), in_registers(stage.products[0].dtype).itemsize // 4
    # Few rows leave most of the GPU idle unless the columns are cut finely.
    columns = schedule.columns or (128 if rows_class == len(_ROWS) - 1 else 64)
    rows = max(schedule.rows or _ROWS[rows_class], _SIDE)
    width = min(power_below(columns // accumulators), power_below(2 * stage.column_count - 1))
    width = max(width, 32 if rows >= 32 else 64)
    rows = max(min(rows, power_below(COMPUTE_THREADS * 64 // (words * width * accumulators))), _SIDE)
    down, across = (_SIDE, _SIDE) if width >= 64 else (32, 8)
    resident = 2 // words
    if alone and rows * width * accumulators > COMPUTE_THREADS * 32:
        resident = 1  # 64 results a thread and their operands would spill from half of the registers
    elif alone and words == 1 and rows * width * accumulators == COMPUTE_THREADS * 32 and schedule.vectors:
        # Half the threads, with 64 results each, read shared memory less. Three such blocks hide each other's barriers.
        down, resident = down // 2, 3
    depth = 8 if words == 2 else 32 if rows == _SIDE else 16
    # The fewest rows leave next to nothing to multiply during a load, so one deep step beats two shallow ones.
    crowded = rows == _SIDE and 8 * words * depth * (rows + width * accumulators) > STATIC_SHARED_BYTES
    buffers = 2 if schedule.double_buffer and not (crowded and alone) else 1
    layout = ThreadLayout(down, across, buffers, RUN if schedule.vectors else 1, resident=resident)
    return Tiling("fma", rows, 1, 1, width=width, depth=depth, layout=layout)


def shared_tiles(tilings: dict[Stage, Tiling]) -> SharedTiles:
    """A pair of shared arrays for each dtype, large enough for every stage of the kernel."""
    sizes: dict[np.dtype, np.ndarray] = {}
    for stage, tiling in tilings.items():
        if tiling.layout and tiling.layout.buffers:
            dtype = in_registers(stage.products[0].dtype)
            # Threads that are served together read two neighbouring rows, which must not start in the same bank.
            padding = RUN * (tiling.layout.run > 1 and tiling.depth * dtype.itemsize % _BANK_BYTES == 0)
            columns = tiling.width * len(stage.products)
            needed = [tiling.layout.buffers, tiling.rows, tiling.depth + padding, tiling.depth, columns]
            sizes[dtype] = np.maximum(sizes.get(dtype, 0), needed)
    tiles = {}
    for dtype, found in sizes.items():
        buffers, rows, pitch, depth, columns = found.tolist()
        halves = (buffers,) * (buffers > 1)
        tiles[dtype] = (
            Variable(Tile(dtype, (*halves, rows, pitch), "shared"), "a_tile"),
            Variable(Tile(dtype, (*halves, depth, columns), "shared"), "b_tile"),
        )
    return tiles


def fit_shared_memory(tilings: dict[Stage, Tiling]) -> dict[Stage, Tiling]:
    """Halve the deepest steps until the kernel's tiles fit."""
    budget = STATIC_SHARED_BYTES - sum(tiling.shared_bytes for tiling in tilings.values())
    while True:
        tiles = [tile.type for pair in shared_tiles(tilings).values() for tile in pair]
        if sum(math.prod(tile.shape) * tile.dtype.itemsize for tile in tiles) <= budget:
            return tilings
        deepest = max(tiling.depth for tiling in tilings.values() if tiling.instruction == "fma")
        assert deepest > RUN, "the tiles fit at the least depth, since a thread's registers bound their sides"
        tilings = {
            stage: replace(tiling, depth=min(tiling.depth, deepest // 2)) if tiling.instruction == "fma" else tiling
            for stage, tiling in tilings.items()
        }
