"""The base lowering: any program as one equation for each operation that computes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Check, Definition, Nest, Note, Result, StagedLoop
from fractalnb.ir.operation import OPERATIONS
from fractalnb.ir.pointwise import POINTWISE
from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Block, Statement, Variable
from fractalnb.specialize.analysis.axes import leaf_axes
from fractalnb.specialize.lower import values
from fractalnb.specialize.lower.builder import Builder
from fractalnb.specialize.lower.copies import copied, values_to_copy
from fractalnb.specialize.lower.derived import DERIVED_RULES
from fractalnb.specialize.lower.in_place import Uses
from fractalnb.specialize.lower.lists import common_length, elements_at
from fractalnb.specialize.lower.segments import segments
from fractalnb.specialize.lower.states import CopiedState, GrowingState, State, UpdatedState
from fractalnb.specialize.lower.stopping import StoppingLoop
from fractalnb.specialize.lower.tensors import TENSOR_RULES, pointwise
from fractalnb.specialize.lower.values import Indices, Value

_RULES = TENSOR_RULES | DERIVED_RULES | dict.fromkeys(POINTWISE, pointwise)
_SHORTEST_ROW = 32
_VIEWS = {
    "constant",
    "broadcast",
    "reshape",
    "permute",
    "slice",
    "concat",
    "dot",
    "astype",
    "reduce_tensor",
    *POINTWISE,
}
# What each kind of derived loop goes through. The user has no name for it.
_DERIVED_ELEMENTS = {"staged": "chunk", "plain": "chunk", "tiles": "tile", "pieces": "piece"}
_WIDE_CHUNKS = "each product of a chunk is a kernel of its own, since only those of a half type stay on the chip"


def lower(function: Function, explain: int | None = None, derived: Collection[Statement[Type]] = ()) -> Nest:
    """Turn a traced program into equations. A pattern becomes an axis, and a state becomes a read of the step before.

    With `explain`, the nest instead computes that check's verdict, numbers and position at each of its points. From
    these the host writes the error message. The equations of the loops `derived` are marked to become staged chains.

    Before:
        %2: float32, %3: list of float32 = scan(%1, xs, states=1, reverse=False)
        region(s: float32, x: float32):
        s.1: float32 = add(s, x)
        yield s.1, s.1

    After:
        s[x_step] = (0 if (x_step == 0) else s.2[x_step - 1]) + xs[x_step]
        s.2[x_step] = s[x_step]
        result[result_i] = s[result_i]
    """
    lowering = _Lowering(function, derived)
    builder, body = lowering.builder, function.body
    arguments = [builder.input(parameter.name, parameter.type) for parameter in body.parameters]
    builder.nest.early_results = function.early_results
    results = lowering.block(body, arguments)
    if explain is None:
        for variable, value in zip(body.results, results, strict=True):
            lowering.result(variable.type, value)
    else:
        lowering.explain(builder.nest.checks[explain])
    return builder.nest


class _Lowering:
    def __init__(self, function: Function, derived: Collection[Statement[Type]]) -> None:
        self.builder, self._derived = Builder(function), derived
        self._values: dict[Variable[Type], Value] = {}
        self._copies = values_to_copy(function)
        self._uses, self._in_place = Uses(function), dict[Statement[Type], UpdatedState]()

    def block(self, block: Block[Type], arguments: Sequence[Value]) -> list[Value]:
        self._values.update(zip(block.parameters, arguments, strict=True))
        for statement in block.statements:
            self.builder.statement = statement
            if reason := statement.attributes.get("slow"):
                self.builder.nest.refuse(statement.location, reason)
            if form := statement.attributes.get("form"):
                self.builder.nest.notes.append(Note(statement.location, form, slow=False, derived=True))
            results = self._statement(statement, [self._values[operand] for operand in statement.operands])
            for variable, value in zip(statement.results, results, strict=True):
                self._values[variable] = (
                    copied(self.builder, value, variable.type) if variable in self._copies else value
                )
        return [self._values[variable] for variable in block.results]

    def _statement(self, statement: Statement[Type], operands: list[Value]) -> list[Value]:
        if statement.operation == "map":
            return self._map(statement, operands)
        if statement.regions:
            return self._scan(statement, operands)
        if statement.operation == "same_length":
            common_length(self.builder, operands)
            return []
        type = statement.results[0].type
        if statement.operation == "cotangent":
            return [self._cotangent(type, operands[0])]
        if 0 in type.shape and not type.depth and statement.operation in _VIEWS:
            return [values.blank(type)]
        if rules := OPERATIONS.get(statement.operation):
            value = rules(statement).lower(self.builder, *operands)
        else:
            value = _RULES[statement.operation](self.builder, statement, operands)
        if statement in self._in_place:
            return [self._touch(self._in_place[statement], type, value)]
        if statement.attributes.get("stored"):
            return [copied(self.builder, value, type)]
        if _only_regroups(statement):
            return [replace(value, regroups=operands[0].regroups or (operands[0], statement.operands[0].type))]
        return [value]

    @contextlib.contextmanager
    def _marking(self, loop: Statement[Type]) -> Iterator[None]:
        outside = self.builder.staged
        kind = loop.attributes["derived"] if loop in self._derived else None
        self.builder.staged = StagedLoop(loop, self.builder.axes) if kind == "staged" else outside
        if loop.attributes.get("derived") == "plain":
            self.builder.nest.remark(loop.location, _WIDE_CHUNKS)
        if kind in ("tiles", "pieces"):
            self.builder.nest.pair_loops[self.builder.axes[-1]] = loop
        if loop.attributes.get("unstored"):
            self.builder.unstored.add(self.builder.axes[-1])
        yield
        self.builder.staged = outside

    def _map(self, statement: Statement[Type], lists: list[Value]) -> list[Value]:
        (body,) = statement.regions
        length = common_length(self.builder, lists)
        axis = self.builder.axis(_axis_name(statement, body.parameters[0], "index"), "parallel", length)
        with self.builder.inside(axis, algebra.at(axis)) as index, self._marking(statement):
            results = self.block(body, elements_at(lists, index, axis.length))
        return [_over(axis, result, False, axis.length) for result in results]

    def _scan(self, statement: Statement[Type], operands: list[Value]) -> list[Value]:
        builder, (body,) = self.builder, statement.regions
        count, reverse = statement.attributes["states"], statement.attributes["reverse"]
        initial, lists = operands[:count], operands[count:]
        if statement.attributes.get("offsets") and lists[0].length.planned and lists[0][algebra.ZERO].number.planned:
            found = segments(builder, lists[0].length, lambda index: lists[0][index].number)
            return [
                values.number(found.total),
                values.listed(lists[0].length, lambda at: values.number(found.start(at))),
            ]
        name, stopping = _axis_name(statement, body.parameters[count], "step"), None
        if statement.attributes.get("until"):
            stopping = StoppingLoop(builder, name, lists[0].length)
        axis = stopping.axis if stopping else builder.axis(name, "sequential", common_length(builder, lists, count))
        index, steps = _directed(axis, algebra.at(axis), reverse), stopping.count if stopping else axis.length
        states = [self._state(statement, axis, number, value) for number, value in enumerate(initial)]
        with builder.inside(axis, index), self._marking(statement):
            before = [state.after(algebra.at(axis)) for state in states]
            results = self.block(body, [*before, *elements_at(lists, index, axis.length)])
            # A change of length is the fault of the whole loop, and is reported at the loop's own position.
            builder.statement, builder.position = statement, builder.position[:-1]
            for operand, (state, result) in enumerate(zip(states, results, strict=False)):
                state.close(operand, result)
            if stopping:
                stopping.close(results[count].number, states)
            is_pieces = statement.attributes.get("derived") == "pieces" and statement in self._derived
            builder.nest.host_axes += [axis] * ("on_host" in statement.attributes or is_pieces)
            if statement.attributes.get("on_host") == "pieces" or is_pieces:
                results[count:] = self._kept_by_each_step(body, states, results[count:])
        if stopping:
            stopping.finish(results[count].number, statement.attributes["endless"])
        return [state.after(steps) for state in states] + [_over(axis, y, reverse, steps) for y in results[count:]]

    def _state(self, loop: Statement[Type], step: Axis, number: int, initial: Value) -> State:
        arguments = self.builder, step, loop.regions[0].parameters[number], initial
        for growth in loop.attributes.get("grows", ()):
            if growth.state == number:
                return GrowingState(*arguments, growth)
        found = self._uses.in_place(loop, number)
        if isinstance(found, str):
            if found:
                self.builder.nest.refuse(loop.location, f"each step copies a whole state to change a part: {found}")
            return CopiedState(*arguments)
        state = UpdatedState(*arguments, len(found.updates))
        self._copies -= {update.results[0] for update in found.updates}
        self._in_place |= dict.fromkeys([*found.updates, *found.reads], state)
        return state

    def _touch(self, state: UpdatedState, type: Type, value: Value) -> Value:
        """Tell a state that is changed in place of a change, or of a read. What is read is stored at once."""
        if value.change:
            state.changes.append(value.change)
            return value
        stored = self.builder.computed(type.shape, value.element(self.builder.indices(type.shape)), materialized=True)
        if (read := stored.element(self.builder.indices(type.shape))).operation == "read":
            state.seen.append(read.detail)
        return stored

    def _kept_by_each_step(self, body: Block[Type], states: Sequence[State], outputs: Sequence[Value]) -> list[Value]:
        """Store what leaves a step of the host's, so that all else can be dropped when the step ends."""
        for state in states:
            state.last.kind = "materialized"
        return [
            value if variable in body.parameters else copied(self.builder, value, variable.type)
            for variable, value in zip(body.results[len(states) :], outputs, strict=True)
        ]

    def _cotangent(self, type: Type, like: Value) -> Value:
        nest = self.builder.nest
        axes = self.builder.list_axes(like, type.depth, "cotangent") + leaf_axes(nest, type.shape)
        blank = algebra.constant(0, type.dtype)
        nest.cotangents.append(
            given := Definition("cotangent", axes, blank, self.builder.statement.location, "external")
        )
        self.builder.add(given)

        def element(indices: Indices) -> Expression:
            leaf = [index for index, size in zip(indices[type.depth :], type.shape, strict=True) if size != 1]
            return algebra.read(given, [*indices[: type.depth], *leaf])

        return Value(element, like.length_at)

    def result(self, type: Type, value: Value) -> None:
        builder = self.builder
        levels = axes = builder.list_axes(value, type.depth, "result")
        stored = type
        if value.regroups and all(axis.length.planned for axis in levels) and _is_planned(*value.regroups):
            # The numbers lie in the same order, so the equation that computes them can store them as it has them.
            value, stored = value.regroups
            axes = builder.list_axes(value, stored.depth, "result")
        body = value.element([*map(algebra.at, axes), *builder.indices(stored.shape)])
        self._hand_back(type, levels, axes + leaf_axes(builder.nest, stored.shape), body)

    def explain(self, check: Check) -> None:
        for part in (check.failed, *check.numbers, *check.position):
            self._hand_back(Type(part.dtype, (), (None,) * len(check.axes)), check.axes, check.axes, part)

    def _hand_back(self, type: Type, levels: tuple[Axis, ...], axes: tuple[Axis, ...], body: Expression) -> None:
        def define(name: str, over: tuple[Axis, ...], part: Expression) -> Definition:
            return self.builder.add(Definition(name, over, part, self.builder.statement.location, "result"))

        lengths = {
            level: define("result_length", levels[:level], axis.length)
            for level, axis in enumerate(levels)
            if not axis.length.planned
        }
        self.builder.nest.results.append(Result(type, levels, define("result", axes, body), lengths))


def _is_planned(value: Value, type: Type) -> bool:
    """Whether the host knows all its lengths."""
    return all(value.length_at([algebra.ZERO] * level).planned for level in range(type.depth))


def _only_regroups(statement: Statement[Type]) -> bool:
    """Whether its result has the numbers of its operand in the same order, and that has rows worth storing by."""
    if statement.operation not in ("flatten", "unstack", "stack", "reshape"):
        return False
    before, after = statement.operands[0].type, statement.results[0].type
    rows = [[size for size in type.shape if size != 1][-1:] for type in (before, after)]
    return rows[0] == rows[1] or (rows[0] or [0])[0] >= _SHORTEST_ROW


def _axis_name(loop: Statement[Type], element: Variable[Type], suffix: str) -> str:
    name = _DERIVED_ELEMENTS.get(loop.attributes.get("derived", ""), element.name.partition("[")[0])
    return f"{name}_{suffix}" if name else suffix


def _directed(axis: Axis, index: Expression, reverse: bool) -> Expression:
    """The element that a step takes, or the step that takes an element."""
    return algebra.subtract(algebra.subtract(axis.length, 1), index) if reverse else index


def _over(axis: Axis, item: Value, reverse: bool, length: Expression) -> Value:
    """The list of `item` at each point of `axis`."""
    listed = values.listed(length, lambda index: item.substituted({axis: _directed(axis, index, reverse)}))
    if item.regroups is None:
        return listed
    source, type = item.regroups
    return replace(listed, regroups=(_over(axis, source, reverse, length), type.listed()))
