"""Tensor operations as equations. Those that only choose elements become index expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fractalnb.data.dtypes import FLOAT32, bfloat16
from fractalnb.ir import algebra
from fractalnb.ir.expression import INDEX, LARGEST_INDEX, Expression, is_exact
from fractalnb.ir.nest import Definition
from fractalnb.ir.program import Type
from fractalnb.ir.skeleton import Statement
from fractalnb.specialize.analysis.axes import bound_axis
from fractalnb.specialize.lower import values
from fractalnb.specialize.lower.builder import Builder
from fractalnb.specialize.lower.values import Indices, Value

Rule = Callable[[Builder, Statement[Type], Sequence[Value]], Value]


def _shape(statement: Statement[Type], operand: int | None = None) -> tuple[int, ...]:
    return (statement.results[0] if operand is None else statement.operands[operand]).type.shape


def _broadcast_element(value: Value, shape: Sequence[int], indices: Indices) -> Expression:
    own = indices[len(indices) - len(shape) :]
    return value.element([algebra.ZERO if size == 1 else index for index, size in zip(own, shape, strict=True)])


def _constant(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    type, data = statement.results[0].type, statement.attributes["value"]
    if not type.depth:
        flat = np.ascontiguousarray(data).reshape(-1)
        bits = flat.view(f"u{flat.itemsize}")
        if (bits == bits[0]).all():
            return values.number(algebra.constant(flat[0], type.dtype))
        if type.dtype == INDEX and flat.size in type.shape and (flat == np.arange(flat.size)).all():
            return values.tensor(lambda indices: indices[type.shape.index(flat.size)])
    return builder.constant(type, data)


def pointwise(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    indices = builder.indices(_shape(statement))
    elements = [_broadcast_element(value, _shape(statement, place), indices) for place, value in enumerate(operands)]
    return builder.computed(_shape(statement), algebra.pointwise(statement.operation, *elements))


def _astype(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    element = operands[0].element(builder.indices(_shape(statement)))
    rounded = bool(statement.attributes.get("explicit"))
    return builder.computed(_shape(statement), algebra.cast(element, statement.results[0].type.dtype, rounded))


def _broadcast(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    return values.tensor(lambda indices: _broadcast_element(operands[0], _shape(statement, 0), indices))


def _reshape(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    before, after = _shape(statement, 0), _shape(statement)
    dtype = INDEX if math.prod(after) <= LARGEST_INDEX else np.dtype(np.int64)

    def element(indices: Indices) -> Expression:
        if [size for size in before if size > 1] == [size for size in after if size > 1]:
            kept = (index for index, size in zip(indices, after, strict=True) if size > 1)
            return operands[0].element([next(kept) if size > 1 else algebra.ZERO for size in before])
        # Under a guard, as in a piece of a `concat`, the only index of an axis need not simplify to 0 by itself.
        indices = [index if size > 1 else algebra.ZERO for index, size in zip(indices, after, strict=True)]
        old = iter(
            algebra.split_index(algebra.flat_index(indices, after, dtype), [size for size in before if size > 1])
        )
        return operands[0].element([next(old) if size > 1 else algebra.ZERO for size in before])

    return values.tensor(element)


def _permute(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    inverse = np.argsort(statement.attributes["axes"])
    return values.tensor(lambda indices: operands[0].element([indices[place] for place in inverse]))


def _slice(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    cuts = list(zip(statement.attributes["starts"], statement.attributes["steps"], strict=True))

    def element(indices: Indices) -> Expression:
        moved = [
            algebra.affine([(index, step), (start, 1)]) for index, (start, step) in zip(indices, cuts, strict=True)
        ]
        return operands[0].element(moved)

    return values.tensor(element)


def _concat(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    axis, indices = statement.attributes["axis"], builder.indices(_shape(statement))
    filled = [place for place in range(len(operands)) if _shape(statement, place)[axis]]

    def part(number: int, local: Expression) -> Value:
        return values.number(operands[filled[number]].element([*indices[:axis], local, *indices[axis + 1 :]]))

    counts = [algebra.constant(_shape(statement, place)[axis]) for place in filled]
    return builder.computed(_shape(statement), values.one_after_another(counts, indices[axis], part).number)


def _dot(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    shape, depth = _shape(statement), _shape(statement, 0)[-1]
    *batch, row, column = builder.indices(shape)

    def term(inner: Expression) -> Expression:
        factors = operands[0].element([*batch, row, inner]), operands[1].element([*batch, inner, column])
        return algebra.pointwise("multiply", *(algebra.cast(each, statement.results[0].type.dtype) for each in factors))

    if builder.staged and statement.operands[0].type.dtype == FLOAT32:
        return builder.computed(shape, _in_pieces(builder, statement, operands))
    if depth == 1:  # an outer product, which its readers can then compute in place
        return builder.computed(shape, term(algebra.ZERO))
    return reduction(builder, "sum", shape, algebra.constant(depth), term)


def _in_pieces(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Expression:
    """A product of float32 as a few of bfloat16. The two remainders are too small to be multiplied by each other."""
    (row, column), count = builder.indices(_shape(statement)), algebra.constant(_shape(statement, 0)[-1])
    depth, sides = bound_axis(builder.nest, count), []
    factors = operands[0].element([row, algebra.at(depth)]), operands[1].element([algebra.at(depth), column])
    for factor, pieces in zip(factors, statement.attributes.get("pieces", (0, 0)), strict=False):
        rest = algebra.pointwise("subtract", factor, algebra.cast(algebra.cast(factor, bfloat16(), True), FLOAT32))
        sides.append([algebra.cast(algebra.cast(x, bfloat16()), FLOAT32) for x in (factor, rest)[:pieces]] or [factor])
    terms = [(a, b) for i, a in enumerate(sides[0]) for j, b in enumerate(sides[1]) if i + j < 2]
    sums = (algebra.reduce("sum", depth, algebra.pointwise("multiply", *term), count) for term in terms)
    return functools.reduce(functools.partial(algebra.pointwise, "add"), sums)


def reduction(
    builder: Builder, kind: str, shape: Sequence[int], count: Expression, term: Callable[[Expression], Expression]
) -> Value:
    """`term` at `builder.indices(shape)`, reduced over `range(count)`."""
    axis = bound_axis(builder.nest, count)
    index = algebra.at(axis)
    if kind != "argmax":
        return builder.computed(shape, algebra.reduce(kind, axis, term(index), count))
    value = term(index)
    if value.operation == "read" and isinstance(source := value.detail, Definition) and source.kind == "plain":
        # Both passes must see the very same numbers, which two inlined copies need not give.
        source.kind, source.is_compared = "materialized", True
    largest = builder.computed(shape, algebra.reduce("max", axis, value, count)).element(builder.indices(shape))
    axis = bound_axis(builder.nest, count)
    index = algebra.at(axis)
    value = term(index)
    wins = algebra.pointwise("equal", value, largest)
    if not is_exact(value.dtype):
        wins = algebra.pointwise("or", wins, algebra.pointwise("isnan", value))
    first = algebra.reduce("min", axis, algebra.pointwise("where", wins, index, algebra.constant(LARGEST_INDEX)), count)
    return builder.computed(shape, algebra.pointwise("where", algebra.less(0, count), first, algebra.ZERO))


def _reduce_tensor(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    before, reduced = _shape(statement, 0), statement.attributes["axes"]
    sizes = [before[place] for place in reduced]

    def term(flat: Expression) -> Expression:
        kept, inner = iter(builder.indices(_shape(statement))), iter(algebra.split_index(flat, sizes))
        return operands[0].element([next(inner if place in reduced else kept) for place in range(len(before))])

    count = algebra.constant(math.prod(sizes))
    return reduction(builder, statement.attributes["kind"], _shape(statement), count, term)


TENSOR_RULES: dict[str, Rule] = {
    "constant": _constant,
    "astype": _astype,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "permute": _permute,
    "slice": _slice,
    "concat": _concat,
    "dot": _dot,
    "reduce_tensor": _reduce_tensor,
}
