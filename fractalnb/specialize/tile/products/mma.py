"""A product on the tensor cores of sm_80 and later GPUs, and the rest of its stage on the accumulators.

The whole block copies each step's operands into a pipeline of slots, some steps ahead. Each warp then multiplies its
own rows by its own columns of every right operand.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import ADDRESS, BOOL, INDEX, Axis, Expression
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import WARP, Tile, Tiling
from fractalnb.specialize.analysis.addresses import QUAD, VECTOR_BYTES
from fractalnb.specialize.analysis.instructions import operand_type
from fractalnb.specialize.schedule.costs.mma import panels_of, slot_bytes, sources_of
from fractalnb.specialize.schedule.costs.panels import Panel
from fractalnb.specialize.schedule.sources import ProductSource
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task
from fractalnb.specialize.tile.layouts import RUN, own_columns, own_rows
from fractalnb.specialize.tile.panels import Copies, Panels, Streamed
from fractalnb.specialize.tile.placement import bind_run, named
from fractalnb.specialize.tile.products.accumulators import (
    bind_tile_rows,
    store_accumulated,
    tile_corner,
    zero_accumulators,
)

_Find = Callable[[Expression], Copies]


def lower_mma(task: Task, tiling: Tiling) -> Block[Tile]:
    return _Lowering(task, tiling).lower()


class _Lowering:
    def __init__(self, task: Task, tiling: Tiling) -> None:
        assert tiling.layout is not None
        self.task, self.tiling, self.builder, self.stage = task, tiling, task.builder, task.stage
        self.dtype, self.slot_bytes = self.stage.products[0].dtype, slot_bytes(self.stage, tiling)
        self.panels, self.plain = Panels(task, tiling.layout.threads), Evaluator(task, {})
        self.top, self.first_column = tile_corner(task, tiling)
        across = tiling.layout.across // WARP
        self.rows, self.width = tiling.rows // tiling.layout.down, tiling.width // across  # of a warp
        down, right, self.quad, self.lane = algebra.split_index(self.panels.thread, [1, across, 8, QUAD])
        self.warp_row = named(task, algebra.multiply(down, self.rows), "warp_row")
        self.warp_column = named(task, algebra.multiply(right, self.width), "warp_column")

    def lower(self) -> Block[Tile]:
        task, stage = self.task, self.stage
        self.builder.location = task.nest.labels.get(stage.products[0], ("", stage.definitions[0].location))[1]
        shape = self.rows // 8, self.width // QUAD
        zeros = zero_accumulators(task, [[product] for product in stage.products], np.dtype(np.float32), shape)
        totals = dict(zip(stage.products, zeros, strict=True))
        for number, source in enumerate(sources_of(stage)):
            if number:
                task.code.barrier("the slots are read above, and filled below")
            products = [product for feed in source.feeds for product in feed.products]
            totals.update(zip(products, self._accumulate(source, [totals[each] for each in products]), strict=True))
        evaluate, exists = bind_tile_rows(
            task, own_rows(task, algebra.add(self.top, self.warp_row, self.quad), shape[0])
        )
        first = algebra.add(self.first_column, self.warp_column)
        columns = own_columns(task, first, self.lane, self.width)
        evaluate = evaluate.binding({stage.axes[-1]: bind_run(stage.axes[-1], columns, RUN)})
        evaluate.products.update(totals)
        store_accumulated(evaluate, exists, first, self.lane, shape)
        return self.builder.finish()

    def _accumulate(self, source: ProductSource, totals: list[Value]) -> list[Value]:
        left, *rights = panels_of(self.stage, self.tiling, source)
        operands = [Streamed(left, self.warp_row, self.rows, self._find_left(source, left))]
        for operand, matrix, panel in zip(source.rights, source.matrices, rights, strict=True):
            find = self._find_right(source.depth, operand, matrix.stride, panel)
            operands.append(Streamed(panel, self.warp_column, self.width, find))
        steps = algebra.constant(-(-(source.depth.size or 0) // self.tiling.depth))
        return self.panels.multiply(self.tiling, self.slot_bytes, steps, operands, totals, operand_type(self.dtype))

    def _find_left(self, source: ProductSource, panel: Panel) -> _Find:
        row, element = self.panels.share(panel, self.dtype.itemsize)
        evaluate, exists = bind_tile_rows(self.task, algebra.add(self.top, row))
        evaluate = evaluate.binding({source.depth: Binding(element)})
        return self._along_depth(evaluate, source.left, exists, source.depth)

    def _find_right(self, depth: Axis, operand: Expression, stride: int, panel: Panel) -> _Find:
        row, element = self.panels.share(panel, self.dtype.itemsize)
        column, (evaluate, _) = self.stage.axes[-1], bind_tile_rows(self.task, self.top)
        place = algebra.add(self.first_column, row if panel.depth_contiguous else element)
        depths = Binding(element if panel.depth_contiguous else row)
        evaluate = evaluate.binding({depth: depths, column: bind_run(column, place, 1)})
        if panel.depth_contiguous:
            return self._along_depth(evaluate, operand, algebra.TRUE, depth)
        whole = self.panels.bytes_left(algebra.subtract(column.length, place), self.dtype.itemsize)
        last = row if (depth.size or 0) % self.tiling.depth or panel.rows % panel.rows_at_once else algebra.ZERO

        def sizes(start: Expression) -> Expression:
            return algebra.choose(algebra.less(algebra.add(start, last), depth.length), whole, algebra.ZERO)

        return self._find(evaluate, operand, algebra.TRUE, stride, sizes)

    def _along_depth(self, evaluate: Evaluator, operand: Expression, exists: Expression, depth: Axis) -> _Find:
        first = algebra.subtract(depth.length, evaluate.bindings[depth].index)

        def sizes(start: Expression) -> Expression:
            if (depth.size or 0) % self.tiling.depth:
                return self.panels.bytes_left(algebra.subtract(first, start), self.dtype.itemsize)
            return algebra.choose(algebra.less(start, depth.length), algebra.constant(VECTOR_BYTES), algebra.ZERO)

        return self._find(evaluate, operand, exists, 1, sizes)

    def _find(
        self,
        evaluate: Evaluator,
        operand: Expression,
        exists: Expression,
        stride: int,
        sizes: Callable[[Expression], Expression],
    ) -> _Find:
        """`stride` is along the depth, and `sizes` gives the bytes that each copy reads from a depth on."""
        builder = self.builder
        sources, present = evaluate.pointer(operand)
        present = builder.pointwise("and", BOOL, evaluate.mask(operand.axes, None, exists), present)
        sources.name, present.name = sources.name or "sources", present.name or "present"

        def find(step: Expression) -> Copies:
            wanted = self.plain(sizes(algebra.multiply(step, self.tiling.depth)))
            wanted = builder.pointwise("where", INDEX, present, wanted, builder.constant(0))
            moved = algebra.multiply(step, self.tiling.depth * stride * self.dtype.itemsize, ADDRESS)
            return builder.pointwise("add", ADDRESS, sources, self.plain(moved)), wanted

        return find
