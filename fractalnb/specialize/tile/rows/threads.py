"""The threads that hold one row: which indices each takes, and how they pool their results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import ADDRESS, BOOL, INDEX, LARGEST_INDEX, Axis, Expression
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.tile import WARP, Tile, Tiling
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.schedule.rows.layout import Spread, stored_as
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held
from fractalnb.specialize.tile.placement import bind_rows, field, named, ramp, thread


@dataclass(frozen=True)
class RowIndices:
    """The indices that a thread holds in one pass over an axis, and the condition for each to be in range."""

    binding: Binding
    inside: Expression
    count: int


class RowTeam:
    def __init__(self, task: Task, tiling: Tiling, run: int = 1) -> None:
        """Each thread takes a `run` of neighbours along the last line."""
        self.task, self.builder, self.size = task, task.builder, tiling.lanes
        self.plain = Evaluator(task, {})
        teams = tiling.rows // self.size
        self.number, lane = algebra.split_index(thread(task), [1, self.size])
        self.number, self.lane = named(task, self.number, "team"), named(task, lane, "lane")
        dtype = INDEX if tiling.row_size * tiling.cell_rows < LARGEST_INDEX - tiling.rows else ADDRESS
        flat = algebra.affine([(field(task, "part"), teams), (self.number, 1)], dtype)
        sizes = [1, *(axis.size or 1 for axis in task.stage.lines)]
        row, *lines = algebra.split_index(flat, [*sizes[:-1], sizes[-1] // run])
        self.row, self.exists = bind_rows(task, row, lines)
        self.run = run
        if run > 1:
            column = algebra.add(
                named(task, algebra.multiply(lines[-1], run), "column"), ramp(task, "across", run, run, run)
            )
            self.row = self.row.binding({task.stage.lines[-1]: Binding(column, (self.exists,), run)})

    def each_thread(self) -> RowTeam:
        """The same threads, each as a team of its own."""
        alone = copy.copy(self)
        alone.size, alone.lane = 1, algebra.ZERO
        return alone

    def shared(self, name: str, dtype: np.dtype, elements: int) -> Value:
        array = Variable(Tile(stored_as(dtype), (elements,), "shared"), name)
        self.task.kernel.shared.append(array)
        return array

    def load(self, array: Value, index: Value, mask: Value, dtype: np.dtype, width: int, moves: bool = True) -> Value:
        """From a shared array. A load that `moves` may be hoisted as far as its index allows."""
        operands, type = [array, index, mask], broadcast(array.type.dtype, index, mask)
        if moves:
            value = self.builder.value("load", operands, type, width=width)
        else:
            (value,) = self.builder.effect("load", operands, [type], width=width)
        return self.builder.value("cast", [value], Tile(BOOL, type.shape)) if dtype == BOOL else value

    def barrier(self, reason: str) -> None:
        if self.size > 1:
            self.builder.effect("barrier" if self.size > WARP else "warp_barrier", reason=reason)

    def place(self, spread: Spread) -> Expression:
        """Which of the threads that share an axis this one is."""
        return algebra.remainder(algebra.quotient(self.lane, spread.apart), spread.threads)

    def widen(self, value: Value, shape: tuple[int, ...]) -> Value:
        whole = np.broadcast_shapes(value.type.shape or (1, 1), shape)
        if whole == (value.type.shape or (1, 1)):
            return value
        return self.builder.value("full", [value], Tile(value.type.dtype, whole))

    def start(self, number: float, dtype: np.dtype, shape: tuple[int, int]) -> Value:
        """The first value of a loop's carry, in registers of its own."""
        return self.own_copy(self.builder.constant(number, dtype), shape)

    def own_copy(self, value: Value, shape: tuple[int, int]) -> Value:
        return value if shape == (1, 1) else self.builder.effect("full", [value], [Tile(value.type.dtype, shape)])[0]

    def fold(self, value: Value, axis: int, name: str) -> Value:
        """Combine a thread's own terms."""
        if not value.type.shape:
            return value
        others = value.type.shape[1 - axis]
        shape = () if others == 1 else (others, 1) if axis else (1, others)
        return self.builder.value("reduce", [value], Tile(value.type.dtype, shape), axis=axis, name=name)

    def pool(self, total: Value, spread: Spread, name: str) -> Value:
        """Combine the totals of the threads that share an axis. Each of them gets the result."""
        builder, reach = self.builder, spread.apart * spread.threads
        distances = (min(reach, WARP) >> shift for shift in range(1, WARP.bit_length()))
        total = builder.pool(total, name, (each for each in distances if each >= spread.apart))
        if reach <= WARP or spread.threads == 1:
            return total
        count, parts = (total.type.shape or (1, 1))[1], reach // max(spread.apart, WARP)
        totals, stride = self.shared("totals", total.type.dtype, parts * spread.apart * count), spread.apart * count
        own = algebra.multiply(algebra.remainder(self.lane, spread.apart), count)
        own = algebra.add(own, ramp(self.task, "across", count, count, count) if count > 1 else 0)
        part = algebra.quotient(self.lane, max(spread.apart, WARP))
        writes = self.plain(algebra.less(algebra.remainder(self.lane, WARP), spread.apart))
        width = min(count, VECTOR_BYTES // totals.type.dtype.itemsize)
        index = self.plain(algebra.affine([(part, stride), (own, 1)]))
        builder.effect("store", [totals, index, total, writes], width=width)
        self.barrier("totals: written above, read below")
        index = self.plain(algebra.add(own, ramp(self.task, "down", parts, 1, stride)))
        return self.fold(self.load(totals, index, self.plain(algebra.TRUE), total.type.dtype, width, False), 0, name)

    def together(self, trips: Value) -> Value:
        """The most trips of any team in the warp. A loop that shuffles needs all of the warp in it."""
        if self.size == 1 or self.size >= WARP:
            return trips
        return self.pool(trips, Spread("across", WARP // self.size, self.size), "maximum")

    def indices(self, spread: Spread, start: Expression, stop: Expression) -> RowIndices:
        own = named(self.task, algebra.multiply(self.place(spread), spread.run), "own")
        if spread.count > 1:
            stride = spread.threads * spread.run
            own = algebra.add(own, ramp(self.task, spread.direction, spread.count, spread.run, stride))
        if algebra.is_constant(stop) and stop.detail % spread.span == 0:
            inside = algebra.TRUE
        else:
            inside = algebra.less(own, algebra.subtract(stop, start))  # unlike the index, this cannot overflow
        return RowIndices(Binding(algebra.add(start, own), (self.exists, inside), spread.run), inside, spread.count)

    def passes(
        self,
        evaluate: Evaluator,
        axis: Axis,
        spread: Spread,
        extent: Expression,
        body: Callable[..., Sequence[Value]],
        carries: Sequence[Value] = (),
        shuffles: bool = False,
    ) -> Sequence[Value]:
        """A loop over an axis that one pass does not cover. `body` takes a Pass and the carries."""
        trips = evaluate.trip_count(extent)
        stop = extent if algebra.is_constant(extent) else held(trips)
        if shuffles and not algebra.is_constant(extent):
            trips = self.together(trips)

        def step(index: Value, *carried: Value) -> Sequence[Value]:
            start = held(self.builder.value("cast", [index], index.type))  # Numba's `range` may be 64-bit
            return body(self.indices(spread, start, stop), *carried)

        name = axis.name if spread.span == 1 else f"first_{axis.name}"
        return self.builder.loop(name, self.builder.constant(0), trips, spread.span, carries, step)
