"""The operands of a chain that can be fetched where they lie: evenly spaced rows, from a row known at run time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.chain import AxisMap, Chain, Factors, PipelineKey, Step
from fractalnb.ir.expression import INDEX, Axis, Expression
from fractalnb.ir.nest import Buffer
from fractalnb.ir.tile import BOX, SLICE, MapSource
from fractalnb.specialize.analysis.addresses import address, stride_along
from fractalnb.specialize.analysis.operands import COPY_ELEMENTS, unguarded
from fractalnb.specialize.schedule.chains.translation import Unchainable


@dataclass(frozen=True)
class Placed:
    """The buffer as rows of `stride` elements. The operand starts at `first_row`, `offset + first_element` in."""

    buffer: Buffer
    stride: int
    offset: int
    first_row: Expression
    first_element: Expression
    present: Expression  # if not, it is all zeros
    down: Axis  # the innermost that its rows run over
    contiguous: Axis
    summed: bool  # `contiguous` is the depth of its product
    limit: Expression | None = None  # the rows from this one on are zeros

    def map(self, rows: int) -> MapSource:
        """All the rows of the buffer, in boxes of `rows`."""
        width = self.first_element.high + (self.contiguous.size or 0)
        return MapSource(self.buffer, self.offset, (width, 0), self.stride, 0, (BOX, rows))


def place(operand: Expression, down: Sequence[Axis], contiguous: Axis, summed: bool) -> Placed | None:
    """The operand's rows run over `down`. If `contiguous` is `summed`, what lies beyond its end must not be read."""
    conditions, operand = unguarded(operand)
    guards = [each for each in conditions if each.axes.isdisjoint((*down, contiguous))]
    limits = [_limit(each, down[0], contiguous) for each in conditions if each not in guards]
    if limits and (len(down) > 1 or not all(limits)):
        return None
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
    # A copy takes in what follows the operand in its row. That must not be summed, nor be padding that nobody wrote.
    if within and contiguous.size % (SLICE if summed else COPY_ELEMENTS):
        return None
    whole = [(term, factor // stride) for term, factor in terms.items() if term not in within]
    present = algebra.TRUE
    for condition in reversed(guards):
        present = condition if present is algebra.TRUE else algebra.choose(condition, present, algebra.FALSE)
    limit = functools.reduce(algebra.minimum, filter(None, limits)) if limits else None
    first_row = algebra.affine([*whole, (rows, 1)])
    return Placed(
        operand.detail, stride, offset, first_row, first_element, present, down[-1], contiguous, summed, limit
    )


def _limit(condition: Expression, row: Axis, contiguous: Axis) -> Expression | None:
    """The `n` for which `condition` is `row < n`."""
    if condition.operation != "pointwise" or condition.detail != "less" or condition.operands[0].dtype != INDEX:
        return None
    limit = algebra.add(algebra.subtract(*condition.operands[::-1]), algebra.at(row))
    return limit if limit.axes.isdisjoint((row, contiguous)) else None


def place_operands(chain: Chain) -> dict[PipelineKey, Placed]:
    """All the right operands, and the left ones that need not be computed in registers."""
    found: dict[PipelineKey, Placed] = {}
    for product in chain.products:
        for number, each in enumerate(product.factors):
            if left := _place_left(chain.axis_map, each):
                found[each.left] = left
            right = place(each.right, [each.inner], product.column, False)
            right = right or place(each.right, [product.column], each.inner, True)
            if not right or (right.summed and each.inner is chain.axis_map.loop and right.first_element.high):
                raise Unchainable("an operand does not lie in evenly spaced rows")
            found[product, number] = right
    return found


def _place_left(axis_map: AxisMap, factors: Factors) -> Placed | None:
    if len(axis_map.rows) > 1 or axis_map.loop in factors.left.axes:
        return None
    found = place(factors.left, axis_map.packed, factors.depth, True)
    parts = (found.first_row, found.first_element, found.present) if found else ()
    return found if all(part.planned for part in parts) else None
