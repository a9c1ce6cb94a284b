"""Nest expressions as tile IR, given the indices that each thread holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import (
    ADDRESS,
    BOOL,
    INDEX,
    LARGEST_INDEX,
    Axis,
    Expression,
    closure,
    is_exact,
    node,
)
from fractalnb.ir.nest import Buffer, Definition, Nest
from fractalnb.ir.pointwise import JUMPING, POINTWISE
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.stage import Stage
from fractalnb.ir.tile import ParameterSource, Tile, TileKernel, in_registers
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES, address, aligned_run
from fractalnb.specialize.analysis.dependence import is_in_place
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.analysis.reductions import COMBINE, identity
from fractalnb.specialize.tile.builder import TileBuilder, Value, broadcast
from fractalnb.specialize.tile.control import Control


def held(value: Value, high: int = LARGEST_INDEX) -> Expression:
    """A nonnegative value in registers, as a term of index arithmetic."""
    return node("register", (), value, value.type.dtype, (0, high))


@dataclass(frozen=True)
class Binding:
    """The indices along one axis that a thread holds, in aligned runs, and the conditions for them to be in range."""

    index: Expression
    conditions: tuple[Expression, ...] = ()
    run: int = 1


@dataclass(frozen=True)
class Guard:
    """The sides of the enclosing `choose`s being taken."""

    taken: Value
    conditions: tuple[Expression, ...]
    outer: Guard | None


@dataclass
class Task:
    """What all the evaluators of one block of a stage share."""

    nest: Nest
    kernel: TileKernel
    stage: Stage
    builder: TileBuilder = field(default_factory=TileBuilder)
    lanes: int = 1
    computed: dict[Definition, Value] = field(default_factory=dict)  # the stage's equations so far
    before_load: Callable[[Expression], None] = lambda read: None

    @property
    def code(self) -> Control:
        return Control(self.builder)

    def parameter(self, source: ParameterSource, name: str, dtype: np.dtype = INDEX, pointer: bool = True) -> Value:
        type = Tile(dtype, place="global" if pointer else "registers")
        return self.kernel.parameters.setdefault(source, Variable(type, name))

    def buffer(self, buffer: Buffer) -> Value:
        return self.parameter(buffer, buffer.name, buffer.dtype)


@dataclass
class Evaluator:
    task: Task
    bindings: Mapping[Axis, Binding]
    tabulate: Callable[[Expression], Value | None] = lambda expression: None
    outer: Evaluator | None = None  # evaluates whatever does not depend on `added`
    added: frozenset[Axis] = frozenset()
    products: dict[Expression, Value] = field(default_factory=dict)
    _known: dict[tuple[Expression, Guard | None], Value] = field(default_factory=dict)

    def binding(self, bindings: Mapping[Axis, Binding]) -> Evaluator:
        merged = {**self.bindings, **bindings}
        return replace(self, bindings=merged, outer=self, added=frozenset(bindings), _known={})

    def __call__(self, expression: Expression, guard: Guard | None = None) -> Value:
        if self.outer and guard is None and self._is_invariant(expression):
            return self.outer(expression)
        weaker = guard
        while (expression, weaker) not in self._known and weaker is not None:
            weaker = weaker.outer
        if (expression, weaker) in self._known:
            return self._known[expression, weaker]
        builder = self.task.builder
        outside = builder.location
        name, builder.location = self.task.nest.labels.get(expression, ("", outside))
        value = self.tabulate(expression) or getattr(self, f"_{expression.operation}")(expression, guard)
        if name and not value.name and name not in POINTWISE:
            value.name = name
        builder.location = outside
        self._known[expression, guard] = value
        return value

    def assume(self, expression: Expression, value: Value) -> None:
        """Take `value` for `expression`, which has been computed some other way."""
        self._known[expression, None] = value

    def _is_invariant(self, expression: Expression) -> bool:
        """Whether `outer` may keep it. A reduction stays in the loop where it is met, so its value ends there."""
        # A load is masked by the lengths of its axes, and a row's length may depend on a loop inside the task.
        if not expression.axes or not self.added.isdisjoint(closure(expression.axes)):
            return False
        return not (self.task.builder.in_loop and expression.reduces)

    def mask(self, axes: Iterable[Axis], guard: Guard | None = None, *more: Expression) -> Value:
        """Whether the thread's indices along `axes` are in range, and the guard is passed."""
        guarded = (axis for condition in (guard.conditions if guard else ()) for axis in condition.axes)
        conditions = [each for axis in closure([*axes, *guarded]) for each in self.bindings[axis].conditions]
        live = self(algebra.all_of(dict.fromkeys([*more, *conditions])))
        if guard is None:
            return live
        return self.task.builder.pointwise("and", BOOL, live, guard.taken) if conditions or more else guard.taken

    def guard(self, condition: Expression, outer: Guard | None) -> Guard:
        taken = self(condition, outer)
        if outer is None:
            return Guard(taken, (condition,), None)
        return Guard(
            self.task.builder.pointwise("and", BOOL, outer.taken, taken), (*outer.conditions, condition), outer
        )

    def width(self, position: Expression, dtype: np.dtype, guard: Guard | None = None) -> int:
        """How many neighbouring elements can move as one vector."""
        for axis, binding in self.bindings.items():
            if binding.run > 1:
                width = aligned_run(position, axis, min(binding.run, VECTOR_BYTES // dtype.itemsize))
                for condition in guard.conditions if guard else ():
                    if axis in condition.axes:
                        seam = algebra.threshold(condition, axis) or algebra.threshold(algebra.negate(condition), axis)
                        width = math.gcd(width, seam or 1)
                return math.gcd(width, axis.size or 1)
        return 1

    def _register(self, expression: Expression, guard: Guard | None) -> Value:
        return expression.detail

    def _constant(self, expression: Expression, guard: Guard | None) -> Value:
        return self.task.builder.constant(expression.detail, expression.dtype)

    def _order(self, expression: Expression, guard: Guard | None) -> Value:
        return self.task.builder.constant(0)

    def _axis(self, expression: Expression, guard: Guard | None) -> Value:
        value = self(self.bindings[expression.detail].index)
        value.name = value.name or expression.detail.name
        return value

    def _size(self, expression: Expression, guard: Guard | None) -> Value:
        return self.task.parameter(expression.detail, expression.detail.name, pointer=False)

    def _affine(self, expression: Expression, guard: Guard | None) -> Value:
        # Opening up the column's own sum leaves its constants last, where they fold into the addresses.
        own, offset = algebra.linear_form(expression)
        parts = [
            (self.bindings[term.detail].index if self._is_run(term) else term, factor) for term, factor in own.items()
        ]
        terms, offset = algebra.linear_form(algebra.affine([*parts, (offset, 1)], expression.dtype))
        summands = sorted(
            ((self(term, guard), factor) for term, factor in terms.items()), key=lambda pair: pair[0].type.shape[::-1]
        )
        values, factors = [value for value, _ in summands], tuple(factor for _, factor in summands)
        type = broadcast(expression.dtype, *values)
        return self.task.builder.value("affine", values, type, coefficients=factors, offset=offset)

    def _is_run(self, term: Expression) -> bool:
        return term.operation == "axis" and self.bindings[term.detail].run > 1

    def _rounded(self, expression: Expression, guard: Guard | None) -> Value:
        value = self(expression, guard)
        stored = expression.operation == "read" and not self._in_registers(expression)
        if not is_half(expression) or stored or algebra.is_constant(expression):
            return value
        return self.task.builder.value("round", [value], value.type, to=expression.dtype.name)

    def _pointwise(self, expression: Expression, guard: Guard | None) -> Value:
        name = expression.detail
        # A half value that is held in float32 must be rounded before a jump, to agree with its stored copy.
        evaluate = self._rounded if POINTWISE[name].predicate or name in JUMPING else self
        operands = [evaluate(operand, guard) for operand in expression.operands]
        return self.task.builder.pointwise(name, expression.dtype, *operands, half=is_half(expression))

    def _cast(self, expression: Expression, guard: Guard | None) -> Value:
        (source,), builder = expression.operands, self.task.builder
        value = self._rounded(source, guard) if is_exact(expression.dtype) else self(source, guard)
        type = broadcast(expression.dtype, value)
        rounds = is_half(expression) and (expression.detail or is_exact(source.dtype))
        if value.type != type and not (rounds and not is_exact(source.dtype)):
            value = builder.value("cast", [value], type)
        return builder.value("round", [value], type, to=expression.dtype.name) if rounds else value

    def _choose(self, expression: Expression, guard: Guard | None) -> Value:
        condition, then, otherwise = expression.operands
        taken = self(condition, guard)
        sides = self(then, self.guard(condition, guard)), self(otherwise, self.guard(algebra.negate(condition), guard))
        for loaded, other, value in ((then, otherwise, sides[0]), (otherwise, then, sides[1])):
            # A masked load already gives zero.
            if other is algebra.constant(0, other.dtype) and self._is_loaded_here(loaded, guard):
                return value
        return self.task.builder.pointwise("where", expression.dtype, taken, *sides)

    def _is_loaded_here(self, expression: Expression, guard: Guard | None) -> bool:
        """Whether it is a load under the guard inside `guard`, not one shared with code outside."""
        if expression.operation != "read" or self._in_registers(expression):
            return False
        while (expression, guard) not in self._known and guard is not None:
            guard = guard.outer
        return (expression, guard) not in self._known

    def _lookup(self, expression: Expression, guard: Guard | None) -> Value:
        table = self.task.parameter(expression.detail, expression.detail.name)
        index, mask = self(expression.operands[0], guard), self.mask(expression.axes, guard)
        return self.task.builder.value("load", [table, index, mask], broadcast(INDEX, index, mask), width=1)

    def _in_registers(self, read: Expression) -> bool:
        return read.detail in self.task.stage.definitions and is_in_place(read)

    def _read(self, expression: Expression, guard: Guard | None) -> Value:
        if self._in_registers(expression):
            return self.task.computed[expression.detail]
        position = address(expression)
        index, mask = self(position, guard), self.mask(expression.axes, guard)
        self.task.before_load(expression)
        operands = [self.task.buffer(expression.detail), index, mask]
        width = self.width(position, expression.dtype, guard)
        return self.task.builder.value("load", operands, broadcast(expression.dtype, index, mask), width=width)

    def pointer(self, expression: Expression, guard: Guard | None = None) -> tuple[Value, Value]:
        """Where a choice among reads and zeros lies, and whether it is a read."""
        builder = self.task.builder
        if expression.operation == "choose":
            condition, then, otherwise = expression.operands
            taken = self(condition, guard)
            for lookup in _certain_lookups(expression):  # once for both sides
                self(lookup, guard)
            first = self.pointer(then, self.guard(condition, guard))
            second = self.pointer(otherwise, self.guard(algebra.negate(condition), guard))
            exists = builder.pointwise("where", BOOL, taken, first[1], second[1])
            if algebra.is_constant(then) or algebra.is_constant(otherwise):
                return (second if algebra.is_constant(then) else first)[0], exists
            return builder.pointwise("where", ADDRESS, taken, first[0], second[0]), exists
        if algebra.is_constant(expression):
            return builder.constant(0, ADDRESS), builder.constant(0, BOOL)
        index = self(address(expression), guard)
        place = builder.value("address", [self.task.buffer(expression.detail), index], broadcast(ADDRESS, index))
        return place, builder.constant(1, BOOL)

    def _dot(self, expression: Expression, guard: Guard | None) -> Value:
        return self.products[expression]

    def trip_count(self, count: Expression, guard: Guard | None = None) -> Value:
        """`count`, or 0 in a thread whose indices are out of range."""
        value, builder = self(count, guard), self.task.builder
        if not count.axes:
            return value
        return builder.pointwise("where", INDEX, self.mask(count.axes, guard), value, builder.constant(0))

    def _reduce(self, expression: Expression, guard: Guard | None) -> Value:
        (kind, axis), (body, count) = expression.detail, expression.operands
        builder, dtype = self.task.builder, in_registers(expression.dtype)
        stop = self.trip_count(count, guard)
        if kind == "search":
            return self._search(axis, body, stop, count.high, guard)
        # Threads can pool their terms only where all of them are together, which they need not be in a loop.
        lanes = 1 if builder.in_loop or body.reduces or kind == "serial" else self.task.lanes
        combine = functools.partial(builder.pointwise, COMBINE[kind], dtype)

        def step(index: Value, total: Value) -> list[Value]:
            return [combine(total, self.binding({axis: Binding(held(index))})(body, guard))]

        start = self(algebra.remainder(held(self.task.kernel.thread), lanes))
        total = builder.constant(identity(kind, dtype), dtype)
        if kind == "serial":
            axes = sorted(expression.axes, key=lambda each: each.number)
            type = broadcast(dtype, total, *(self(algebra.at(each)) for each in axes))
            total = builder.effect("full", [total], [type])[0] if type.shape else total
            for axis_number in (number for number, size in enumerate(stop.type.shape) if size > 1):
                stop = builder.value("reduce", [stop], Tile(INDEX), axis=axis_number, name="maximum")
        elif (run := max((self.bindings[each].run for each in expression.axes), default=1)) > 1:
            (total,) = builder.effect("full", [total], [Tile(dtype, (1, run))])
        (total,) = builder.loop(axis.name, start, stop, lanes, [total], step)
        return builder.pool(total, COMBINE[kind], (lanes >> shift for shift in range(1, lanes.bit_length())))

    def _search(self, axis: Axis, passes: Expression, stop: Value, most: int, guard: Guard | None) -> Value:
        """Settle one bit of the answer in each round, from the highest."""
        builder, bits = self.task.builder, max(most.bit_length(), 1)

        def step(_: Value, found: Value, bit: Value) -> list[Value]:
            candidate = algebra.add(held(found), held(bit))
            exists = algebra.less_equal(candidate, held(stop))
            inner = self.binding({axis: Binding(algebra.subtract(candidate, 1))})
            better = inner(algebra.choose(exists, passes, algebra.FALSE), guard)
            return [
                builder.pointwise("where", INDEX, better, inner(candidate), found),
                inner(algebra.quotient(held(bit), 2)),
            ]

        zero = builder.constant(0)
        return builder.loop("round", zero, builder.constant(bits), 1, [zero, builder.constant(1 << bits - 1)], step)[0]


def _certain_lookups(expression: Expression) -> list[Expression]:
    """Those that finding its address makes, whichever sides it takes."""
    if expression.operation == "choose":
        condition, then, otherwise = map(_certain_lookups, expression.operands)
        return condition + [lookup for lookup in then if lookup in otherwise]
    if expression.operation == "lookup":
        return [expression]
    parts = [address(expression)] if expression.operation == "read" else expression.operands
    return [] if expression.reduces else [lookup for part in parts for lookup in _certain_lookups(part)]
