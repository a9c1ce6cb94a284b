"""A tile of a sum of outer products: what every instruction shares, and the tile by FMA and by `mma.sync`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, INDEX, Expression
from fractalnb.ir.skeleton import Block, Variable
from fractalnb.ir.tile import Tile, Tiling, in_registers
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.schedule.costs.panels import Panel
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held
from fractalnb.specialize.tile.fma_loop import FmaLoop
from fractalnb.specialize.tile.layouts import RUN, own_columns, own_rows
from fractalnb.specialize.tile.panels import Copies, Panels, Streamed
from fractalnb.specialize.tile.placement import bind_rows, bind_run, named, ramp, store_all
from fractalnb.specialize.tile.products.accumulators import tile_corner


class OuterLowering(ABC):
    def __init__(self, task: Task, tiling: Tiling, sum: Contraction) -> None:
        assert tiling.layout is not None
        self.task, self.tiling, self.sum, self.builder = task, tiling, sum, task.builder
        self.builder.location = task.stage.definitions[0].location
        self.threads, self.plain = tiling.layout.threads, Evaluator(task, {})
        self.thread = held(task.kernel.thread, self.threads - 1)
        self.corner = tile_corner(task, tiling)
        self.point, self.exists = bind_rows(task, algebra.ZERO, [algebra.ZERO])
        self.count = held(self.point(sum.count))
        self.steps = named(task, algebra.quotient(algebra.add(self.count, tiling.depth - 1), tiling.depth), "steps")

    @abstractmethod
    def lower(self) -> Block[Tile]: ...

    def operand(self, side: int, depths: Expression, places: Expression, run: int) -> tuple[Evaluator, Expression]:
        """The left or the right operand, and its evaluator at these depths and these places across the tile."""
        axis, depth = self.task.stage.axes[side - 2], named(self.task, depths, "depth")
        own = {
            self.sum.depth: Binding(depth, (algebra.less(depth, self.count),)),
            axis: bind_run(axis, algebra.add(self.corner[side], places), run),
        }
        return self.point.binding(own), (self.sum.left, self.sum.right)[side]

    def source(self, side: int, depths: Expression, places: Expression) -> tuple[Value, Value]:
        """Where those elements of an operand lie, and whether they do, or are zeros."""
        evaluate, operand = self.operand(side, depths, places, 1)
        source, present = evaluate.pointer(operand)
        return source, self.builder.pointwise("and", BOOL, evaluate.mask([self.sum.depth]), present)

    def sizes(self, side: int, places: Expression, present: Value) -> Value:
        """The bytes that a copy reads from each of those places."""
        axis, sizes = self.task.stage.axes[side - 2], algebra.constant(VECTOR_BYTES)
        # A size that is all or nothing costs a predicate, and any other several instructions for each copy.
        if (axis.size or 0) % (self.tiling.rows, self.tiling.width)[side]:
            sizes = Panels.bytes_left(algebra.subtract(axis.length, algebra.add(self.corner[side], places)), 2)
        return self.builder.pointwise("where", INDEX, present, self.plain(sizes), self.builder.constant(0))

    def zeros(self, rows: int, columns: int) -> Value:
        return self.builder.zeros(Tile(in_registers(self.sum.left.dtype), (rows, columns)), "total")

    def store(self, total: Value, rows: Expression, columns: Expression, run: int) -> None:
        pairs = zip(self.task.stage.axes[-2:], self.corner, (rows, columns), (1, run), strict=True)
        evaluate = self.point.binding({axis: bind_run(axis, algebra.add(a, b), own) for axis, a, b, own in pairs})
        evaluate.assume(self.task.stage.definitions[0].body, total)
        store_all(evaluate, self.exists)


class OuterByFma(OuterLowering):
    """The threads stand in a square. Each has runs of 4 rows and 4 columns, and loads one depth of both operands."""

    def lower(self) -> Block[Tile]:
        side, dtype, depth = self.tiling.rows, in_registers(self.sum.left.dtype), self.tiling.depth
        shapes = {"a_tile": (side, depth + 4), "b_tile": (depth, side)}
        tiles = [Variable(Tile(dtype, shape, "shared"), name) for name, shape in shapes.items()]
        self.task.kernel.shared += tiles
        self._down, across = algebra.split_index(self.thread, [1, 16])
        self._rows = algebra.affine([(self._down, 1), (ramp(self.task, "down", side // 16, 1, 16), 1)])
        self._columns = algebra.affine([(across, 4), (ramp(self.task, "across", side // 16, 4, 64), 1)])
        loop = FmaLoop(self.task, tiles, depth, doubled=False)  # finding the rows leaves no registers to load ahead
        (total,) = loop.run(self.count, [self.zeros(side // 16, side // 16)], self._fill, self._multiply)
        self.store(total, self._rows, self._columns, 4)
        return loop.finish()

    def _fill(self, start: Expression, tiles: Sequence[Value]) -> None:
        """The left operand is transposed on its way into its tile."""
        values = [self._load(*self.operand(side, algebra.add(start, self._down), self._columns, 4)) for side in (0, 1)]
        places = (self._columns, self._down), (self._down, self._columns)
        widths = 1, VECTOR_BYTES // tiles[1].type.dtype.itemsize
        for tile, value, indices, width in zip(tiles, values, places, widths, strict=True):
            index = self.plain(algebra.flat_index(indices, tile.type.shape))
            self.builder.store(tile, index, value, self.plain(algebra.TRUE), width)

    def _multiply(self, totals: Sequence[Value], tiles: Sequence[Value]) -> list[Value]:
        operands = [*totals, *tiles, self.plain(self._rows), self.plain(self._columns)]
        return [*self.builder.effect("fma", operands, [totals[0].type], depth=self.tiling.depth, width=4)]

    def _load(self, evaluate: Evaluator, operand: Expression) -> Value:
        value, present = evaluate(operand), evaluate.mask([self.sum.depth])
        return self.builder.pointwise("where", operand.dtype, present, value, self.builder.constant(0, operand.dtype))


class OuterByMma(OuterLowering):
    """Four warps stand in a square."""

    def lower(self) -> Block[Tile]:
        panels = Panels(self.task, self.threads)
        panel = Panel(self.tiling.depth, 2 * self.tiling.rows, self.threads, depth_contiguous=False)
        *warp, quad, lane = algebra.split_index(self.thread, [1, 2, 8, 4])
        firsts = [algebra.multiply(each, 64) for each in warp]

        def find(side: int, step: Expression) -> Copies:
            depths, places = panels.share(panel, 2)
            source, present = self.source(side, algebra.affine([(step, self.tiling.depth), (depths, 1)]), places)
            return source, self.sizes(side, places, present)

        operands = [Streamed(panel, firsts[side], 64, functools.partial(find, side)) for side in (0, 1)]
        totals, dtype = [self.zeros(8, 16)], self.sum.left.dtype.name
        (total,) = panels.multiply(self.tiling, 2 * panel.size, self.steps, operands, totals, dtype, finds_early=True)
        rows = own_rows(self.task, algebra.add(firsts[0], quad), 8)
        self.store(total, rows, own_columns(self.task, firsts[1], lane, 64), RUN)
        return self.builder.finish()
