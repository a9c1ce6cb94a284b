"""A wavefront inside a task: a warp fills a table whose cells need the cells above them and to their left.

Each lane holds a strip of a few of the table's rows and walks along it, one column behind the lane before. The rows
just above its strip then come from that lane, by a shuffle. A taller table takes several bands of 32 strips, and only
a band's last rows go through memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import LARGEST_INDEX, Axis, Expression
from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import WARP, Tile, Tiling
from fractalnb.specialize.analysis.addresses import address
from fractalnb.specialize.schedule.sweeps import SweepStage, offsets_of
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Guard, Task, held
from fractalnb.specialize.tile.placement import named
from fractalnb.specialize.tile.rows.threads import RowTeam

Cell = tuple[Definition, int, int]  # its row in the strip (negative above it), and how many columns back


def lower_sweep(task: Task, tiling: Tiling, stage: SweepStage) -> Block[Tile]:
    _Sweep(stage, RowTeam(task, tiling), tiling.width).bands()
    return task.builder.finish()


@dataclass
class _CellEvaluator(Evaluator):
    cells: dict[Cell, Value] = field(default_factory=dict)

    def _in_registers(self, read: Expression) -> bool:
        return read.detail in self.task.stage.definitions

    def _read(self, expression: Expression, guard: Guard | None) -> Value:
        if self._in_registers(expression):
            return self.cells[expression.detail, *offsets_of(expression)]
        return super()._read(expression, guard)


class _Sweep:
    def __init__(self, stage: SweepStage, team: RowTeam, strip: int) -> None:
        self.stage, self.team, self.builder, self.strip = stage, team, team.builder, strip
        self.down, self.along = stage.loops
        self.height, self.width = (held(team.row.trip_count(axis.length)) for axis in stage.loops)
        # Row `r` of a strip is `starts[r] + r`. That settles at compile time that only row 0 can be the table's first.
        endless = algebra.constant(LARGEST_INDEX - strip)
        *self.starts, self.last = (replace(self.down, length=endless, capacity=endless) for _ in range(strip + 1))
        reach: dict[tuple[Definition, int], int] = {}
        for source in stage.definitions:
            reach |= {(source, strip - above): 1 for above in range(1, stage.height(source) + 1)}
            for above, back in sorted(offsets_of(read) for read in stage.served if read.detail is source):
                reach |= {(source, row + above): max(back, reach.get((source, row + above), 0)) for row in range(strip)}
        self.carried = [(*place, back) for place, most in reach.items() for back in range(1, most + 1)]

    def _at(self, expression: Expression, axis: Axis, row: int) -> Expression:
        return algebra.substitute(expression, {self.down: algebra.add(algebra.at(axis), row)})

    def _index(self, value: Value) -> Expression:
        return held(self.builder.value("cast", [value], value.type))  # Numba's `range` may be 64-bit

    def bands(self) -> None:
        zero, height = self.builder.constant(0), self.team.plain(self.height)
        self.builder.loop("band", zero, height, WARP * self.strip, [], self._band)

    def _band(self, index: Value) -> list[Value]:
        team, strip, band = self.team, self.strip, self._index(index)
        first = named(team.task, algebra.affine([(band, 1), (team.lane, strip)]), f"first_{self.down.name}")
        left = algebra.subtract(self.height, first)
        bindings = {
            axis: Binding(first, (team.exists, algebra.less(row, left))) for row, axis in enumerate(self.starts)
        }
        # In a rolling buffer, only the last row of a band is stored, and that of the table.
        last = algebra.minimum(algebra.subtract(left, 1), strip - 1)
        ends = algebra.pointwise("or", algebra.equal(team.lane, WARP - 1), algebra.less_equal(left, strip))
        bindings[self.last] = Binding(algebra.add(first, last), (team.exists, algebra.less(0, left), ends))
        rows = team.row.binding(bindings)
        lanes = algebra.quotient(algebra.subtract(algebra.subtract(self.height, band), 1), strip)
        steps = team.plain(algebra.add(self.width, algebra.minimum(lanes, WARP - 1)))
        starts = [self.builder.constant(0, source.dtype) for source, _, _ in self.carried]
        self.builder.loop(
            "diagonal", self.builder.constant(0), steps, 1, starts, functools.partial(self._step, rows, last)
        )
        return []

    def _step(self, rows: Evaluator, last: Expression, index: Value, *before: Value) -> list[Value]:
        stage, team, builder = self.stage, self.team, self.builder
        column = algebra.subtract(self._index(index), team.lane)
        inside = algebra.less_equal(0, column), algebra.less(column, self.width)
        memory = rows.binding({self.along: Binding(column, (team.exists, *inside))})
        cells: dict[Cell, Value] = dict(zip(self.carried, before, strict=True))
        evaluate = _CellEvaluator(team.task, memory.bindings, memory.tabulate, rows, memory.added, cells=cells)
        for source in stage.definitions:
            for above in range(1, stage.height(source) + 1):
                cells[source, -above, 0] = self._above(memory, source, above, cells[source, self.strip - above, 1])
        for row, start in enumerate(self.starts):
            for definition in stage.definitions:
                builder.location = definition.location
                value = cells[definition, row, 0] = evaluate(self._at(definition.body, start, row))
                value.name = value.name or definition.name
        for definition in stage.definitions:
            self._keep(memory, definition, [cells[definition, row, 0] for row in range(self.strip)], last)
        team.barrier("the first lane reads what the last wrote in the band before, and the last overwrites it")
        # One carry may be another's last value, so all are named before any is replaced.
        after = [cells[source, row, back - 1] for source, row, back in self.carried]
        return [builder.copy(value) for value in after]

    def _above(self, memory: Evaluator, source: Definition, above: int, own: Value) -> Value:
        """A cell above the strip. The lane before has just computed it; for the first lane, the band before did."""
        builder, lane, start = self.builder, self.team.lane, self.starts[0]
        (passed,) = builder.effect("shuffle_from", [own, memory(algebra.subtract(lane, 1))], [own.type])
        passed.name = "above"
        is_stored = algebra.all_of([algebra.equal(lane, 0), algebra.less(0, algebra.at(start))])
        stored = memory(self._at(algebra.read_in_place(source), start, -above), memory.guard(is_stored, None))
        return builder.pointwise("where", source.dtype, memory(is_stored), stored, passed)

    def _keep(self, memory: Evaluator, definition: Definition, values: Sequence[Value], last: Expression) -> None:
        if definition in self.stage.private and not self.stage.height(definition):
            return
        places = list(zip(self.starts, range(self.strip), values, strict=True))
        if definition.rolling_axis is self.down:
            value = values[0]
            for row, other in enumerate(values[1:], 1):
                value = self.builder.pointwise(
                    "where", definition.dtype, memory(algebra.equal(last, row)), other, value
                )
            places = [(self.last, 0, value)]
        for axis, row, value in places:
            read = self._at(algebra.read_in_place(definition), axis, row)
            operands = [self.team.task.buffer(definition), memory(address(read)), value, memory.mask(read.axes)]
            self.builder.effect("store", operands, width=1)
