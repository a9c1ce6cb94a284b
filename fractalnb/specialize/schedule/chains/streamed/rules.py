"""Rewrites of the pointwise work between products, which runs once for every element of every tile."""

from __future__ import annotations

import math

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import Exponential, Masking, steps_in
from fractalnb.ir.expression import Expression, is_exact
from fractalnb.specialize.analysis.contractions import unwidened
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.schedule.chains.streamed.builder import StepBuilder, widened

# A factor within this many binades of 1 can move past a maximum or an exponential without overflowing.
_MILD = 2.0**20
_TINY, _LIFT = 2.0**-100, 2.0**64


def _is(part: Expression, name: str) -> bool:
    return part.operation == "pointwise" and part.detail == name


def scaled(value: Expression) -> tuple[Expression, float]:
    """`value` as another times a positive constant. Only a multiple of a half value is taken apart."""
    inner, scale = _scaled(value)
    return (inner, scale) if is_half(inner) and 1 / _MILD < scale < _MILD else (value, 1.0)


def _scaled(value: Expression) -> tuple[Expression, float]:
    value = unwidened(value)
    if _is(value, "multiply") or _is(value, "divide"):
        for other, number in (value.operands, value.operands[::-1])[: 1 + _is(value, "multiply")]:
            if algebra.is_constant(number) and 0 < number.detail < math.inf:
                inner, scale = _scaled(other)
                return inner, scale * number.detail if _is(value, "multiply") else scale / number.detail
    return value, 1.0


def times(value: Expression, scale: float) -> Expression:
    value = widened(value)
    return value if scale == 1 else algebra.pointwise("multiply", value, algebra.constant(scale, value.dtype))


def simplify(builder: StepBuilder, part: Expression) -> Expression:
    """A quicker form of `part`, whose operands are already simplified. It may have a wider dtype."""
    if is_exact(part.dtype) or not steps_in(part):
        return part
    if _is(part, "exp") and builder.quick and part.dtype.itemsize <= 4:
        return _exponential(builder, part)
    if not builder.column_of(part):
        return part
    if _is(part, "where"):
        return _mask(builder, part)
    if _is(part, "tanh"):
        # Its argument may be rounded to a half type, which loses more than the hardware's approximation does.
        inner, scale = scaled(part.operands[0])
        if is_half(inner):
            return algebra.pointwise("tanh", algebra.cast(times(inner, scale), inner.dtype))
    if part.operation == "cast" and is_half(part) and _is(part.operands[0], "divide"):
        return algebra.cast(_quotient(builder, part.operands[0]), part.dtype, part.detail)
    return _quotient(builder, part) if _is(part, "divide") and is_half(part) else part


def _mask(builder: StepBuilder, part: Expression) -> Expression:
    condition, kept, fill = part.operands
    if not steps_in(kept):
        condition, kept, fill = algebra.negate(condition), fill, kept
    column = builder.column_of(condition)
    if steps_in(condition) or not (column and column in kept.axes and algebra.is_constant(fill)):
        return part
    inner, scale = scaled(kept) if math.isinf(fill.detail) or not fill.detail else (kept, 1.0)
    masked = builder.step(Masking, inner, column, condition=condition, fill=widened(fill))
    return _rescaled(masked, inner, scale) if is_half(inner) else masked


def _rescaled(value: Expression, like: Expression, scale: float) -> Expression:
    """`value * scale`, in a form that `scaled` takes apart again."""
    wide = algebra.cast(algebra.cast(value, like.dtype), FLOAT32)
    return wide if scale == 1 else algebra.pointwise("multiply", wide, algebra.constant(scale, FLOAT32))


def _is_a_shift(builder: StepBuilder, part: Expression) -> bool:
    """Whether it is one number for each row, or for each column."""
    return not builder.column_of(part) or (not builder.axis_map.has_rows(part.axes) and part.operation == "read")


def _exponential(builder: StepBuilder, part: Expression) -> Expression:
    (argument,) = part.operands
    column = builder.column_of(argument)
    if not (column and _is(argument, "subtract")) or not _is_a_shift(builder, argument.operands[1]):
        inner, scale = scaled(argument)
        return builder.step(Exponential, inner, column, scale=scale)
    tile, shift = argument.operands
    inner, scale = scaled(tile)
    return builder.step(Exponential, inner, column, scale=scale, shift=widened(shift))


def _quotient(builder: StepBuilder, part: Expression) -> Expression:
    """One division for each row, where a second rounding is lost in that to a half type."""
    if builder.column_of(part.operands[1]) or part.dtype.itemsize > 4:
        return part
    dividend, divisor = map(widened, part.operands)
    one, tiny, lift = (algebra.constant(number, FLOAT32) for number in (1, _TINY, _LIFT))
    # The reciprocal of a tiny divisor would overflow.
    lift = algebra.pointwise("where", algebra.pointwise("less", algebra.pointwise("abs", divisor), tiny), lift, one)
    reciprocal = algebra.pointwise("divide", one, algebra.pointwise("multiply", divisor, lift))
    return algebra.pointwise("multiply", algebra.pointwise("multiply", dividend, lift), reciprocal)
