"""The operands of a chain that TMA can fetch where they lie: evenly spaced rows, from a row known at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.chain import Chain, Factors, Product, Step
from fractalnb.ir.expression import INDEX, Axis, Expression
from fractalnb.ir.nest import Buffer
from fractalnb.ir.tile import BOX, SLICE, MapSource
from fractalnb.specialize.analysis.addresses import address, stride_along
from fractalnb.specialize.analysis.operands import COPY_ELEMENTS, is_zero


@dataclass(frozen=True)
class Placed:
    """The buffer as rows of `stride` elements. The operand starts at `first_row`, `offset + first_element` in."""

    buffer: Buffer
    stride: int
    offset: int
    first_row: Expression
    first_element: Expression
    present: Expression  # if not, it is all zeros
    contiguous: Axis
    limit: Expression | None = None  # the rows from this one on are zeros

    def available(self, first: Expression, count: Expression) -> Expression:
        """Of `count` rows from row `first` on, how many are read."""
        return count if self.limit is None else algebra.minimum(count, algebra.subtract(self.limit, first))

    def map(self, rows: int) -> MapSource:
        """All the rows of the buffer, in boxes of `rows`."""
        width = self.first_element.high + (self.contiguous.size or 0)
        return MapSource(self.buffer, self.offset, (width, 0), self.stride, 0, (BOX, rows))


def place(operand: Expression, down: Sequence[Axis], contiguous: Axis, summed: bool) -> Placed | None:
    """The operand's rows run over `down`. If `contiguous` is `summed`, what lies beyond its end must not be read."""
    guards, limits = [], []
    while operand.operation == "choose":
        condition, then, otherwise = operand.operands
        if not is_zero(then) and not is_zero(otherwise):
            return None
        if condition.axes.isdisjoint((*down, contiguous)):
            guards.append(condition if is_zero(otherwise) else algebra.negate(condition))
        elif is_zero(otherwise) and len(down) == 1 and (limit := _limit(condition, down[0], contiguous)):
            limits.append(limit)
        else:
            return None
        operand = then if is_zero(otherwise) else otherwise
    if operand.operation != "read" or isinstance(operand.detail, Step) or not contiguous.size:
        return None
    found = stride_along(address(operand), contiguous, *down)
    if found is None or found[0][0] != 1:
        return None
    (_, *strides), terms, offset = found
    stride = strides[-1]
    if stride < contiguous.size or stride % COPY_ELEMENTS:
        return None
    if any(outer != inner * (axis.size or 0) for outer, inner, axis in zip(strides, strides[1:], down[1:])):
        return None
    within = {term: factor for term, factor in terms.items() if factor % stride}
    first_element, (rows, offset) = algebra.affine(within.items()), divmod(offset, stride)
    if math.gcd(offset, *within.values()) % COPY_ELEMENTS:
        return None
    if first_element.low < 0 or offset + first_element.high + contiguous.size > stride:
        return None
    if within and summed and contiguous.size % SLICE:
        return None
    whole = [(term, factor // stride) for term, factor in terms.items() if term not in within]
    present = algebra.TRUE
    for condition in reversed(guards):
        present = condition if present is algebra.TRUE else algebra.choose(condition, present, algebra.FALSE)
    limit = functools.reduce(algebra.minimum, limits) if limits else None
    first_row = algebra.affine([*whole, (rows, 1)])
    return Placed(operand.detail, stride, offset, first_row, first_element, present, contiguous, limit)


def _limit(condition: Expression, row: Axis, contiguous: Axis) -> Expression | None:
    """The `n` for which `condition` is `row < n`."""
    if condition.operation != "pointwise" or condition.detail != "less" or condition.operands[0].dtype != INDEX:
        return None
    limit = algebra.add(algebra.subtract(*condition.operands[::-1]), algebra.at(row))
    return limit if limit.axes.isdisjoint((row, contiguous)) else None


def place_right(chain: Chain, product: Product, factors: Factors) -> Placed | None:
    found = place(factors.right, [factors.inner], product.column, False)
    found = found or place(factors.right, [product.column], factors.inner, True)
    overhangs = found and found.contiguous is factors.inner is chain.axis_map.loop and found.first_element.high
    return None if overhangs else found


def place_left(chain: Chain, factors: Factors) -> Placed | None:
    """Any other left operand is computed in registers."""
    axis_map = chain.axis_map
    if len(axis_map.rows) > 1 or axis_map.loop in factors.left.axes:
        return None
    found = place(factors.left, axis_map.packed, factors.depth, True)
    parts = (found.first_row, found.first_element, found.present) if found else ()
    return found if all(part.planned for part in parts) else None
