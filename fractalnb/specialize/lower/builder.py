"""The state of lowering: the nest so far, and the patterns that enclose the statement at hand."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from fractalnb.ir import algebra
from fractalnb.ir.expression import INDEX, LARGEST_INDEX, Axis, Expression, closure, is_exact
from fractalnb.ir.nest import Check, Definition, Input, Nest, Size, StagedLoop, Table
from fractalnb.ir.program import Function, Level, Type
from fractalnb.ir.skeleton import Statement
from fractalnb.specialize.analysis.axes import leaf_axes, leaf_indices, new_axis
from fractalnb.specialize.analysis.bounds import upper_bound
from fractalnb.specialize.lower import values
from fractalnb.specialize.lower.values import Indices, Value

# Index arithmetic stays an expression, where the plan can see it, until it is this deep.
_TALLEST_INDEX = 40


class Builder:
    def __init__(self, function: Function) -> None:
        self._equal_levels = function.equal_levels
        self.nest = Nest(function.name, lists=function.lists, measured=function.measured)
        self.statement: Statement[Type] = Statement("return", (), (), location=function.location)
        self.axes: tuple[Axis, ...] = ()
        self.position: tuple[Expression, ...] = ()
        self._order: tuple[int, ...] = ()
        self._clock = itertools.count()
        self.staged: StagedLoop | None = None  # whose loop's body is being lowered
        self.unstored: set[Axis] = set()  # those of the maps that are so marked
        self._defined: dict[Expression, Definition] = {}

    @property
    def name(self) -> str:
        """What the user calls the value being made."""
        results = self.statement.results
        return (results[0].name if results else "") or self.statement.operation

    @contextlib.contextmanager
    def inside(self, axis: Axis, position: Expression | None = None) -> Iterator[Expression]:
        """Lower the function of a pattern, which faults report as being at `position`."""
        outside = self.axes, self.position, self.statement, self._order
        self.axes += (axis,)
        self._order += (next(self._clock),)
        self.position += (position,) if position else ()
        yield algebra.at(axis)
        self.axes, self.position, self.statement, self._order = outside

    def add(self, definition: Definition) -> Definition:
        if self.staged and self.staged.axes[-1] in definition.axes and definition.kind != "alarm":
            definition.staged = self.staged
        self.nest.definitions.append(definition)
        return definition

    def add_all(self, definitions: Sequence[Definition]) -> None:
        for definition in definitions:
            self.add(definition)

    def define(self, body: Expression, materialized: bool = False, name: str = "") -> Definition:
        """Store `body` over the axes that it depends on and no others, which hoists it out of the rest."""
        if body not in self._defined:
            limits = (body.low, body.high) if is_exact(body.dtype) else None
            axes = closure(body.axes)
            if self.staged and self.staged.axes[-1] in axes:  # one task computes it with the rest, at each step
                axes = closure([*axes, *(axis for axis in self.staged.axes if axis.kind == "sequential")])
            definition = Definition(name or self.name, axes, body, self.statement.location, limits=limits)
            definition.bound = body if body.dtype == INDEX else None
            self._defined[body] = self.add(definition)
        if materialized:
            self._defined[body].kind = "materialized"
        return self._defined[body]

    def computed(self, shape: Sequence[int], body: Expression, materialized: bool = False) -> Value:
        """The tensor whose element at `leaf_indices(shape)` is `body`."""
        inlined = self.statement.attributes.get("inlined") and not materialized
        if body.operation != "constant" and not inlined and not (body.planned and body.height < _TALLEST_INDEX):
            body = algebra.read_in_place(self.define(body, materialized))
        axes = leaf_axes(self.nest, shape)

        def element(indices: Indices) -> Expression:
            kept = [index for index, size in zip(indices, shape, strict=True) if size != 1]
            return algebra.substitute(body, dict(zip(axes, kept, strict=True)))

        return values.tensor(element)

    def indices(self, shape: Sequence[int]) -> list[Expression]:
        return leaf_indices(self.nest, shape)

    def settle(self, length: Expression) -> Expression:
        """`length`, with a bound. If the program's structure gives none, the host tries one and is told the need."""
        return length if upper_bound(length) is not None else self._roomed(length)

    def _roomed(self, length: Expression) -> Expression:
        room, alarm = self.reserve_room()
        alarm.body = length
        self.add(alarm)
        return algebra.minimum(length, room)

    def reserve_room(self) -> tuple[Expression, Definition]:
        """A capacity that the host chooses, and the alarm that is to tell it the need. The caller adds that."""
        room = algebra.size(Size("room", len(self.nest.rooms), "room"))
        self.nest.rooms.append(Definition("needed", self.axes, algebra.ZERO, self.statement.location, "alarm"))
        return room, self.nest.rooms[-1]

    @property
    def settled_checks(self) -> int:
        """How many of the checks so far come before the outermost scan that is being lowered, if there is one."""
        scans = [place for place, axis in enumerate(self.axes) if axis.kind == "sequential"]
        return sum(not scans or check.order[-1] < self._order[scans[0]] for check in self.nest.checks)

    def axis(self, name: str, kind: Literal["parallel", "sequential"], length: Expression) -> Axis:
        axis = self._axis(name, kind, length)
        axis.location = self.statement.location
        return axis

    def _axis(self, name: str, kind: Literal["parallel", "sequential"], length: Expression) -> Axis:
        if length.planned:
            return new_axis(self.nest, name, kind, length)
        capacity = upper_bound(length)
        if capacity is None or self.nest.measured:
            with self._over(closure([*self.axes, *length.axes])):
                length = self._roomed(length)
            capacity = upper_bound(length)
        source = length.detail if length.operation == "read" else None
        if not (
            isinstance(source, Definition) and source.kind == "materialized" and length is algebra.read_in_place(source)
        ):
            # No pass rewrites an axis, so its length must be something that no pass removes.
            length = algebra.read_in_place(self.define(length, materialized=True, name=f"{name}_length"))
        return new_axis(self.nest, name, kind, length, capacity)

    @contextlib.contextmanager
    def _over(self, axes: tuple[Axis, ...]) -> Iterator[None]:
        outside, self.axes = self.axes, axes
        yield
        self.axes = outside

    def list_axes(self, value: Value, depth: int, name: str) -> tuple[Axis, ...]:
        """A new axis for each level of `value`."""
        axes: tuple[Axis, ...] = ()
        for level in range(depth):
            length = value.length_at([algebra.at(axis) for axis in axes])
            axes += (self.axis(f"{name}_{'ijklmnop'[level % 8]}", "parallel", length),)
        return axes

    def check(
        self,
        kind: str,
        failed: Expression,
        numbers: tuple[Expression, Expression] = (algebra.ZERO, algebra.ZERO),
        operands: tuple[int, int] = (0, 1),
    ) -> None:
        """Raise a fault where `failed` holds. No read relies on this: each has its own guard."""
        if failed is algebra.FALSE:
            return
        alarm = None
        if not all(part.planned for part in (failed, *numbers, *(axis.length for axis in self.axes))):
            axes, body = _hoisted(self.axes, algebra.cast(failed, INDEX))
            alarm = self.add(Definition(f"bad_{kind}", axes, body, self.statement.location, "alarm"))
        order = *self._order, next(self._clock)
        self.nest.checks.append(
            Check(kind, self.statement, operands, self.axes, failed, numbers, self.position, alarm, order)
        )

    def check_count(self, count: Expression) -> Expression:
        """Raise a fault if no list can have `count` elements, which is of a wide integer. Gives 0 in that case."""
        failed = algebra.pointwise("less", algebra.constant(LARGEST_INDEX, count.dtype), count)
        self.check("count", failed, (count, algebra.ZERO))
        return algebra.pointwise("where", failed, algebra.constant(0, count.dtype), count)

    def input(self, name: str, type: Type) -> Value:
        buffer = Input(name, type, len(self.nest.inputs))
        self.nest.inputs.append(buffer)
        if type == Type(INDEX):
            return values.number(algebra.size(Size("value", buffer.number, name)))

        def measured_by(level: int) -> tuple[Input, int]:
            """The first level of an input that has the lengths of this one's."""
            argument, level = self._equal_levels.get(own := Level(buffer.number, level), own)
            return self.nest.inputs[argument], level

        def table(kind: Literal["offsets", "lengths"], level: int) -> Table:
            source, level = measured_by(level + 1)
            return Table(kind, (source.number, level - 1), f"{source.name}_{kind}{level - 1 or ''}")

        def place(indices: Indices) -> Expression:
            found = indices[0]
            for level, index in enumerate(indices[1:]):
                found = algebra.add(algebra.lookup(table("offsets", level), found), index)
            return found

        def length_at(indices: Indices) -> Expression:
            if type.lengths[len(indices)] is not None:
                return algebra.constant(type.lengths[len(indices)])
            if not indices:
                source, _ = measured_by(0)
                return algebra.size(Size("count", source.number, f"{source.name}_length"))
            return algebra.lookup(table("lengths", len(indices) - 1), place(indices))

        def element(indices: Indices) -> Expression:
            leaf = [place(indices[: type.depth])] if type.depth else []
            return algebra.read(buffer, [*leaf, *indices[type.depth :]])

        return Value(element, length_at)

    def constant(self, type: Type, data: Any) -> Value:
        self.nest.constants.append(data)
        return self.input(self.name, type)


def _hoisted(axes: tuple[Axis, ...], alarm: Expression) -> tuple[tuple[Axis, ...], Expression]:
    """A check that is the same at every step of a loop is made once, if the loop has any steps."""
    kept: list[Axis] = []
    for axis in reversed(axes):
        if axis.kind != "sequential" or axis in closure([*alarm.axes, *kept]):
            kept.insert(0, axis)
        else:
            alarm = algebra.choose(algebra.less(0, axis.length), alarm, algebra.ZERO)
    return tuple(kept), alarm
