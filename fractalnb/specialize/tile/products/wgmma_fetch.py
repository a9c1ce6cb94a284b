"""Filling the pipeline of a tensor-core product.

Left operands are gathered a row at a time by `cp.async`, so they are read wherever they lie: an argument, an
embedding, the step before, or zeros. Right operands come by TMA, and as a rule wait for nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from fractalnb.ir import algebra
from fractalnb.ir.expression import ADDRESS, BOOL, Expression
from fractalnb.ir.skeleton import Block
from fractalnb.ir.stage import Wait
from fractalnb.ir.tile import BOX, BOX_ROW_BYTES, SLAB, MapSource, Tile, Tiling
from fractalnb.specialize.analysis.operands import COPY_ELEMENTS, Matrix
from fractalnb.specialize.schedule.sources import ProductSource, early_waits
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.control import Control, Term, down, narrow, pointwise, shuffled, term
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held
from fractalnb.specialize.tile.placement import row_may_exist
from fractalnb.specialize.tile.products.accumulators import bind_tile_rows, tile_corner
from fractalnb.specialize.tile.task_loops.warp_specialized import WarpSpecializedLoop

_CHUNKS = BOX // COPY_ELEMENTS  # copies for one row of a box


class _Gates:
    """Passes each of a task's two gates once, as late as can be."""

    def __init__(self, task: Task, sources: list[ProductSource]) -> None:
        self._task, self._early = task, early_waits(task.stage, sources)
        self._closed = (["early"] * bool(self._early) + ["late"]) * task.kernel.persistent
        task.before_load = lambda read: self.wait_for([task.stage.waits[read]] if read in task.stage.waits else [])

    def wait_for(self, waits: Iterable[Wait]) -> None:
        for gate in sorted({"early" if wait in self._early else "late" for wait in waits}):
            self.open(gate)

    def open(self, gate: str) -> None:
        while gate in self._closed:
            self._task.builder.effect("gate", gate=self._closed.pop(0))


def lower_gather(task: Task, tiling: Tiling, sources: list[ProductSource], loop: WarpSpecializedLoop) -> Block[Tile]:
    """Eight threads copy each row. Each of them finds the addresses of an eighth of the rows that they copy."""
    code, gates, stride = task.code, _Gates(task, sources), loop.shape.copiers // _CHUNKS
    count = tiling.rows // stride
    _, first_row, chunk = algebra.split_index(held(task.kernel.thread), [1, stride, _CHUNKS])
    terms = [(tile_corner(task, tiling)[0], 1), (first_row, 1), (algebra.remainder(chunk, count), stride)]
    own = [bind_tile_rows(task, algebra.affine([*terms, (first, stride)])) for first in range(0, count, _CHUNKS)]
    needed = _live_slabs(task, tiling) or [None] * len(own)
    together = count // len(needed)
    lanes = [(loop.thread & 24) + down(together, 1)]
    lanes += [lanes[0] + together] * (together < min(count, _CHUNKS))
    for source in sources:
        found = (_row_address(source, *row) for row in own)
        places = [code.let("sources", shuffled(x, each) if count > 1 else x) for x in found for each in lanes]
        gates.wait_for(source.left_waits)
        if source is sources[-1]:
            gates.open("late")  # the epilogue comes after the last slot, and so after all the task's waits
        _gather(code, loop, tiling, source.size, places, needed)
    return task.builder.finish()


def _live_slabs(task: Task, tiling: Tiling) -> list[Term | None] | None:
    """Whether each slab is multiplied, if the second often is not: the last steps of a ragged batch have few rows."""
    if tiling.rows <= SLAB or not task.kernel.persistent or tiling.blocks > 1:
        return None
    return [None, term(Evaluator(task, {})(row_may_exist(task, algebra.add(tile_corner(task, tiling)[0], SLAB))))]


def _gather(
    code: Control, loop: WarpSpecializedLoop, tiling: Tiling, size: int, places: list[Term], needed: list[Term | None]
) -> None:
    """Copy the `needed` rows that start at `places`, which have `size` words, into one slot for each step."""
    thread, rows, count = loop.thread, loop.shape.copiers // _CHUNKS, math.prod(places[0].type.shape)
    later = down(count, rows * BOX_ROW_BYTES) if count > 1 else 0
    sizes = [
        code.let("sizes", pointwise("where", each.differs(0), 16, 0), "no bytes: a row of zeros") for each in places
    ]
    places = [code.let("sources", each + (thread & 7) * 16) for each in places]
    with code.each("start", 0, size, tiling.depth) as start:
        tiles = loop.pipeline.claim(code)
        for depth, part in itertools.product(range(0, tiling.depth, BOX), range(len(places))):
            left = narrow(pointwise("maximum", 2 * (size - depth - start) - 16 * (thread & 7), 0))
            wanted = pointwise("minimum", sizes[part], left) if size % BOX else sizes[part]
            targets = tiles + loop.chunks + later + (2 * depth * tiling.rows + part * count * rows * BOX_ROW_BYTES)
            with code.when(needed[part]):
                code.call("copy_async", targets, places[part] + (2 * start + 2 * depth), wanted)
        loop.pipeline.copied(code)
        loop.pipeline.advance(code)


def _row_address(source: ProductSource, row: Evaluator, exists: Expression) -> Value:
    """0 for a row of zeros."""
    builder, evaluate = row.task.builder, row.binding({source.depth: Binding(algebra.ZERO)})
    place, present = evaluate.pointer(source.left)
    present = builder.pointwise("and", BOOL, evaluate.mask(source.left.axes, None, exists), present)
    place = builder.pointwise("where", ADDRESS, present, place, builder.constant(0, ADDRESS))
    place.name = "source"
    return place


def lower_stream(task: Task, tiling: Tiling, sources: list[ProductSource], loop: WarpSpecializedLoop) -> Block[Tile]:
    code, gates, pipeline = task.code, _Gates(task, sources), loop.pipeline
    top, first_column = tile_corner(task, tiling)
    evaluate, _ = bind_tile_rows(task, top)
    for source in sources:
        sheets = []
        for matrix in source.matrices:
            axes = sorted(matrix.sheet.axes, key=lambda axis: axis.number)
            live = algebra.all_of(condition for axis in axes for condition in evaluate.bindings[axis].conditions)
            sheets.append(evaluate(algebra.choose(live, matrix.sheet, algebra.constant(-1))))
        gates.wait_for(source.right_waits)
        if task.kernel.persistent and source.right_waits:
            code.call("proxy_fence", reason="TMA reads what other tasks wrote")
        column = term(evaluate(first_column))
        with code.each("start", 0, source.size, tiling.depth) as start:
            tiles = pipeline.claim(code)
            load = functools.partial(_load_boxes, task, loop, tiling, source, tiles, (column, start), sheets)
            if loop.shape.holds_weights:
                keep = functools.partial(pipeline.full.arrive, code, pipeline.slot)
                code.cases((loop.reload, "", load), (None, "the slot still holds these weights", keep))
            else:
                load()
            pipeline.advance(code)
    return task.builder.finish()


def _load_boxes(
    task: Task,
    loop: WarpSpecializedLoop,
    tiling: Tiling,
    source: ProductSource,
    tiles: Term,
    first: tuple[Term, Term],
    sheets: list[Value],
) -> None:
    """One step of the right operands, from the `first` column and depth on. In a cluster, each block loads half."""
    maps = [_map_number(task, tiling, source, matrix) for matrix in source.matrices]
    offset = 2 * tiling.rows * tiling.depth
    loop.pipeline.expect(task.code, 2 * len(maps) * tiling.width * tiling.depth)
    for number, column, depth, size in _boxes(tiling, source):
        contiguous, target = source.matrices[number].depth_contiguous, tiles + offset
        x, y = [first[0] + column, first[1] + depth][:: -1 if contiguous else 1]
        if tiling.blocks > 1:
            y += loop.rank * ((tiling.width if contiguous else tiling.depth) // 2)
            target += loop.rank * (size // 2)
        loop.pipeline.load_box(task.code, target, maps[number], x, y, sheets[number])
        offset += size


def _boxes(tiling: Tiling, source: ProductSource) -> Iterator[tuple[int, int, int, int]]:
    """For each TMA box of a slot, in order: the matrix that it is from, its first column and depth, and its bytes."""
    first = 0
    for feed in source.feeds:
        matrices = range(first, first := first + len(feed.matrices))
        if feed.depth_contiguous:
            depths = range(0, tiling.depth, BOX)
            yield from ((matrix, 0, depth, tiling.width * BOX_ROW_BYTES) for depth in depths for matrix in matrices)
        else:
            columns = range(0, tiling.width, side := min(tiling.width, BOX))
            yield from ((matrix, column, 0, 2 * side * tiling.depth) for matrix in matrices for column in columns)


def _map_number(task: Task, tiling: Tiling, source: ProductSource, matrix: Matrix) -> int:
    depth, columns, words = source.size, task.stage.column_count, source.left.dtype.itemsize // 2
    sizes, box = (depth, columns), (BOX, tiling.width)
    if not matrix.depth_contiguous:
        sizes, box = (columns, depth), (min(tiling.width, BOX), tiling.depth)
    box = box[0], box[1] // tiling.blocks
    view = MapSource(
        matrix.buffer, matrix.offset * words, sizes, matrix.stride * words, matrix.sheet_stride * words, box
    )
    return task.kernel.map_number(view)
