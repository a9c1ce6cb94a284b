"""Nest expressions inside a row: reductions that the team shares, and reads of what it already holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Buffer, Definition
from fractalnb.ir.tile import Tile, in_registers
from fractalnb.specialize.analysis.addresses import address
from fractalnb.specialize.analysis.axes import point_number
from fractalnb.specialize.analysis.reductions import COMBINE, identity
from fractalnb.specialize.schedule.rows.layout import RowLayout, Spread, place_in
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.evaluation import Evaluator, Guard, held
from fractalnb.specialize.tile.rows.threads import RowIndices, RowTeam


@dataclass
class Row:
    """What a team holds as it goes through the equations of one step."""

    team: RowTeam
    layout: RowLayout
    shared: dict[Definition, Value]
    equation: Definition  # the one being computed
    values: dict[tuple[Definition, int | None], Value] = field(default_factory=dict)  # by how many steps back
    loaded: dict[tuple[Buffer, tuple[Expression, ...]], tuple[Value, Spread, int]] = field(default_factory=dict)
    primed: frozenset[Expression] = frozenset()  # choices of an initial value that lies where the step before would
    # The conditions that are settled in the passes at hand: which operand a choice takes, and the guard for its loads.
    sides: dict[Expression, tuple[int, Guard]] = field(default_factory=dict)

    def buffer(self, definition: Definition) -> Value:
        is_copy = definition not in self.team.task.stage.definitions
        return self.team.task.buffer(definition.overwrites.detail if definition.overwrites and is_copy else definition)

    def shape(self, definition: Definition, expression: Expression) -> tuple[int, int]:
        """Of the fragment that holds `expression`, a part of `definition`."""
        spreads = [spread for axis, spread in self.layout.spreads[definition].items() if axis in expression.axes]
        down, across = (
            max((spread.count for spread in spreads if spread.direction == direction), default=1)
            for direction in ("down", "across")
        )
        return down, max(across, self.team.run)

    def passes(
        self,
        evaluate: Evaluator,
        axis: Axis,
        body: Callable[..., Sequence[Value]],
        carries: Sequence[Value] = (),
        shuffles: bool = False,
    ) -> Sequence[Value]:
        """Go along an axis of the equation that one pass does not cover. `body` takes the indices and the carries.

        A few elements that are joined to a list get a pass of their own, so that the loop has no choice to make.
        """
        team, spread = self.team, self.layout.spreads[self.equation][axis]
        extent, condition = self.layout.works[self.equation].extents[axis], self._seam(axis)
        if condition is None:
            return team.passes(evaluate, axis, spread, extent, body, carries, shuffles)
        seam = condition.operands[1]
        self.sides[condition] = 1, Guard(evaluate.mask(self.layout.stage.axes, None, algebra.less(0, seam)), (), None)
        carries = team.passes(evaluate, axis, spread, seam, body, carries, shuffles)
        self.sides[condition] = 2, Guard(evaluate.mask(self.layout.stage.axes), (), None)
        carries = body(team.indices(replace(spread, count=1), seam, held(evaluate.trip_count(extent))), *carries)
        del self.sides[condition]
        return carries

    def _seam(self, axis: Axis) -> Expression | None:
        """A choice's condition that fails only for the last elements along `axis`, fewer than its threads."""
        extent, spread = self.layout.works[self.equation].extents[axis], self.layout.spreads[self.equation][axis]
        if self.layout.stage.loops or algebra.is_constant(extent):
            return None
        for condition in (choice.operands[0] for choice in find("choose", self.equation.body)):
            if condition.detail == "less" and condition.operands[0] is algebra.at(axis):
                seam = condition.operands[1]
                rest = algebra.subtract(extent, seam)
                if seam.low >= 0 and algebra.is_constant(rest) and 0 < rest.detail <= spread.threads:
                    return condition
        return None

    def shared_position(self, read: Expression) -> tuple[Expression, Expression]:
        """Where an element lies in shared memory, and the condition for it to lie there and not in the buffer."""
        stage, work = self.layout.stage, self.layout.works[read.detail]
        inner, kept = read.operands[len(stage.axes) :], self.layout.shared[read.detail]
        copy = self.team.number
        if stage.loops:
            # Depending on the step also keeps a load from being hoisted out of the loop.
            step = read.operands[stage.axes.index(stage.loops[-1])]
            copy = algebra.affine([(copy, 2), (algebra.remainder(step, 2), 1)])
        sizes = [work.size(axis) for axis in work.inner]
        position = algebra.flat_index([copy, *inner], [1, *(size or kept for size in sizes)])
        return position, algebra.less(inner[0], kept) if None in sizes else algebra.TRUE

    def shared_mask(self, evaluate: Evaluator, read: Expression, guard: Guard | None, *more: Expression) -> Value:
        """In a loop, a team always fills its own copy of a tensor, so a load from it need not ask if the row exists."""
        stage = self.layout.stage
        inner = read.operands[len(stage.axes) :]
        axes = closure(axis for index in inner for axis in index.axes)
        is_tensor = all(axis.size is not None for axis in self.layout.works[read.detail].inner)
        is_plain = all(index.planned for index in inner) and all(axis.kind in ("leaf", "bound") for axis in axes)
        # With at most two steps, `step % 2` simplifies to `step`, which an unrolled loop takes past the last copy.
        alternates = bool(stage.loops) and algebra.at(stage.loops[-1]).high > 1
        if guard or not (alternates and is_tensor and (is_plain or more)):
            return evaluate.mask(read.axes, guard, self.team.exists, *more)
        conditions = (each for axis in axes for each in evaluate.bindings[axis].conditions)
        return evaluate(algebra.all_of([*more, *(each for each in conditions if each is not self.team.exists)]))


@dataclass
class RowEvaluator(Evaluator):
    row: Row = field(kw_only=True)

    def _in_registers(self, read: Expression) -> bool:
        return self.row.layout.stage.serves(read)

    def _choose(self, expression: Expression, guard: Guard | None) -> Value:
        if expression in self.row.primed:
            return self(expression.operands[2], guard)
        if guard is None and expression.operands[0] in self.row.sides:
            side, taken = self.row.sides[expression.operands[0]]
            return self(expression.operands[side], taken)
        return super()._choose(expression, guard)

    def _lookup(self, expression: Expression, guard: Guard | None) -> Value:
        """Every row has a start, so that takes one load, and not one for each element that passes a guard."""
        if guard and expression.detail.kind == "starts" and not self.row.layout.stage.loops:
            rows = expression.detail.source[:-1]
            if expression.operands[0] is point_number(rows, {axis: algebra.at(axis) for axis in rows}):
                return self(expression)
        return super()._lookup(expression, guard)

    def _read(self, expression: Expression, guard: Guard | None) -> Value:
        row, source = self.row, expression.detail
        if not self._in_registers(expression):
            return self._read_outside(expression, guard)
        back = row.layout.stage.steps_back(expression)
        columns = row.layout.in_registers(row.equation, expression)
        if columns is not None:
            return self._part(row.values[source, back], columns)
        if back is None or source not in row.shared:
            return self._read_buffer(expression, guard)
        position, near = row.shared_position(expression)
        array, inside = row.shared[source], guard if near is algebra.TRUE else self.guard(near, guard)
        width = self.width(position, array.type.dtype, inside)
        mask = row.shared_mask(self, expression, inside)
        value = row.team.load(array, self(position, guard), mask, source.dtype, width)
        if near is algebra.TRUE:
            return value
        far = self._read_buffer(expression, self.guard(algebra.negate(near), guard))
        return self.task.builder.pointwise("where", source.dtype, self(near, guard), value, far)

    def _read_buffer(self, expression: Expression, guard: Guard | None) -> Value:
        position = address(expression)
        index, mask = self(position, guard), self.mask(expression.axes, guard, self.row.team.exists)
        operands = [self.row.buffer(expression.detail), index, mask]
        width = self.width(position, expression.dtype, guard)
        return self.task.builder.value("load", operands, broadcast(expression.dtype, index, mask), width=width)

    def _read_outside(self, expression: Expression, guard: Guard | None) -> Value:
        """A row that was loaded whole serves the later reads of its slices."""
        row, leading = self.row, expression.operands[:-1]
        if guard or not expression.operands or any(not each.axes <= set(row.layout.stage.axes) for each in leading):
            return super()._read(expression, guard)
        spreads, work = row.layout.spreads[row.equation], row.layout.works[row.equation]
        key, last = (expression.detail, leading), expression.operands[-1]
        if key in row.loaded:
            value, spread, size = row.loaded[key]
            columns = place_in([(spread, size)], [last], spreads)
            if columns is not None and last.high < size:
                return self._part(value, columns)
        value = super()._read(expression, guard)
        if last.operation == "axis" and last.detail in spreads:
            row.loaded.setdefault(key, (value, spreads[last.detail], work.size(last.detail) or 0))
        return value

    def _part(self, value: Value, columns: slice) -> Value:
        rows, width = value.type.shape or (1, 1)
        if columns.stop is None or width in (1, columns.stop - columns.start):
            return value
        type = Tile(value.type.dtype, (rows, columns.stop - columns.start))
        part = self.task.builder.value("part", [value], type, first=columns.start)
        return self.row.team.fold(part, 1, "maximum") if type.shape == (1, 1) else part

    def _reduce(self, expression: Expression, guard: Guard | None) -> Value:
        (kind, axis), (body, count) = expression.detail, expression.operands
        row, team, builder = self.row, self.row.team, self.task.builder
        spread, dtype = row.layout.spreads[row.equation][axis], in_registers(expression.dtype)
        name, nothing, along = COMBINE[kind], identity(kind, dtype), int(spread.direction == "across")

        def terms(each: RowIndices) -> Value:
            inner = self.binding({axis: each.binding})
            value = inner(body)
            if each.inside is not algebra.TRUE and not (kind == "sum" and self._ends_in_zeros(body, axis)):
                value = builder.pointwise("where", dtype, inner(each.inside), value, builder.constant(nothing, dtype))
            if each.count == 1:
                return value
            return team.fold(team.widen(value, (1, each.count) if along else (each.count, 1)), along, name)

        if spread.whole:
            return team.pool(terms(team.indices(spread, algebra.ZERO, count)), spread, name)

        def step(each: RowIndices, total: Value) -> list[Value]:
            return [builder.pointwise(name, dtype, total, terms(each))]

        start = team.start(nothing, dtype, row.shape(row.equation, expression))
        return team.pool(row.passes(self, axis, step, [start])[0], spread, name)

    def _ends_in_zeros(self, term: Expression, axis: Axis) -> bool:
        """Whether it is zero past the end of a list without being told, since a masked load gives zero."""
        row = self.row
        if row.layout.stage.loops or row.layout.works[row.equation].size(axis) is not None:
            return False
        if term.operation == "choose" and term.operands[0] in row.sides:
            return self._ends_in_zeros(term.operands[row.sides[term.operands[0]][0]], axis)
        if term.operation == "cast" or (term.operation, term.detail) == ("pointwise", "multiply"):
            return all(self._ends_in_zeros(operand, axis) for operand in term.operands)
        return term.operation == "read" and axis in term.axes
