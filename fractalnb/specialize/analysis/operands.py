"""How a product's operand lies in memory, which decides whether an asynchronous copy can fetch it directly."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Buffer
from fractalnb.ir.tile import WIDEST_INSTRUCTION
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES, address, aligned_run, stride_along

COPY_ELEMENTS = 8  # of a half type, in the 16-byte pieces that both kinds of copy move
_LONGEST_RUN = WIDEST_INSTRUCTION


@dataclass(frozen=True)
class Matrix:
    """A right operand as TMA sees it: sheet number `sheet` of a stack in `buffer`. Sheet -1 is all zeros."""

    buffer: Buffer
    offset: int
    sheet_stride: int
    stride: int  # between neighbours along the axis that is not contiguous
    depth_contiguous: bool
    sheet: Expression


def is_half(expression: Expression) -> bool:
    return expression.dtype.itemsize == 2 and expression.dtype.kind not in "iu"


def is_zero(expression: Expression) -> bool:
    return algebra.is_constant(expression) and expression.detail == 0


def unguarded(operand: Expression) -> tuple[list[Expression], Expression]:
    """Of choices between a value and zeros: the conditions for that value, outermost first, and the value."""
    guards = []
    while operand.operation == "choose" and any(map(is_zero, operand.operands[1:])):
        condition, then, otherwise = operand.operands
        guards.append(condition if is_zero(otherwise) else algebra.negate(condition))
        operand = then if is_zero(otherwise) else otherwise
    return guards, operand


def as_matrix(right: Expression, depth: Axis, column: Axis) -> Matrix | None:
    guards, right = unguarded(right)
    is_whole = right.operation == "read" and all(each.axes.isdisjoint((depth, column)) for each in guards)
    found = stride_along(address(right), depth, column) if is_whole else None
    if found is None:
        return None
    strides, terms, offset = found
    stride = max(strides)
    if min(strides) != 1 or math.gcd(stride, offset, *terms.values()) % (VECTOR_BYTES // right.dtype.itemsize):
        return None
    if strides[0] != 1 and not is_half(right):  # only 16-bit elements can be transposed on their way
        return None
    sheet_stride = math.gcd(*terms.values())
    first_sheet, offset = divmod(offset, sheet_stride) if terms else (0, offset)
    sheet = algebra.affine([*((term, factor // sheet_stride) for term, factor in terms.items()), (first_sheet, 1)])
    for condition in reversed(guards):
        sheet = algebra.choose(condition, sheet, algebra.constant(-1))
    return Matrix(right.detail, offset, sheet_stride, stride, strides[0] == 1, sheet)


def unbroken_run(operand: Expression, axis: Axis) -> int:
    """The longest aligned run along `axis` that lies together in memory, or is zeros. 0 if that is under 16 bytes."""
    if operand.operation == "choose":
        condition, *sides = operand.operands
        runs = [unbroken_run(side, axis) for side in sides]
        if axis in condition.axes:
            seam = algebra.threshold(condition, axis) or algebra.threshold(algebra.negate(condition), axis) or 1
            runs.append(math.gcd(seam, _LONGEST_RUN))
        return min(runs) if min(runs) >= COPY_ELEMENTS else 0
    if operand.operation == "read":
        return _LONGEST_RUN * (aligned_run(address(operand), axis, COPY_ELEMENTS) == COPY_ELEMENTS)
    return _LONGEST_RUN * is_zero(operand)
