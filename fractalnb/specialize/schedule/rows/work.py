"""What one equation asks of the team that holds a row: the axes inside the row, and those of its reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition
from fractalnb.specialize.analysis.reductions import has_contiguous_terms, is_plain


@dataclass(frozen=True)
class RowWork:
    inner: tuple[Axis, ...]
    bound: tuple[Axis, ...]
    extents: dict[Axis, Expression]
    pools_across: bool  # neighbouring threads take neighbouring terms of a reduction, not neighbouring results
    longest: int | None = None  # no list inside the row is longer, if the kernel is only for such rows

    def size(self, axis: Axis) -> int | None:
        extent = self.extents[axis]
        return extent.detail if algebra.is_constant(extent) else self.longest

    @property
    def is_bounded(self) -> bool:
        """Whether it has a list that is laid out as if it had the greatest length."""
        return self.longest is not None and not all(map(algebra.is_constant, self.extents.values()))

    @property
    def ragged(self) -> int:
        """How many of the factors of its work are known only at run time."""
        return sum(self.size(axis) is None for axis in self.inner) + self.has_ragged_reduction

    @property
    def has_ragged_reduction(self) -> bool:
        return any(self.size(axis) is None for axis in self.bound)

    @property
    def terms(self) -> int:
        return max((self.size(axis) or 1 for axis in self.bound), default=1)

    @property
    def amount(self) -> int:
        """The product of the other factors."""
        return math.prod(self.size(axis) or 1 for axis in self.inner) * self.terms

    @property
    def is_flat(self) -> bool:
        return len(self.inner) + bool(self.bound) <= 1


def are_alike(own: Sequence[Axis], rows: Sequence[Axis]) -> bool:
    """Whether the first of an equation's `own` axes have the points of `rows`."""
    values = {axis: algebra.at(other) for axis, other in zip(own, rows, strict=False)}
    return all(
        (axis.kind == "leaf") == (other.kind == "leaf")
        and algebra.substitute(axis.length, values) is other.length
        and algebra.substitute(axis.capacity, values) is other.capacity
        for axis, other in zip(own, rows, strict=False)
    )


def find_work(definition: Definition, depth: int) -> RowWork | None:
    """The work in one row, if the first `depth` axes make the rows. None if no team can do it."""
    row, inner = set(definition.axes[:depth]), definition.axes[depth:]
    if definition.kind == "alarm" or depth > len(definition.axes) or not is_plain(definition.body):
        return None
    extents = {axis: axis.length for axis in inner}
    reductions = find("reduce", definition.body)
    for reduction in reductions:
        count = reduction.operands[1]
        if extents.setdefault(reduction.detail[1], count) is not count:
            return None
    # The threads of a team must agree on how often each loop runs.
    if not all(axis.outer <= row for axis in inner) or not all(each.axes <= row for each in extents.values()):
        return None
    if any(axis.size == 0 for axis in definition.axes) or any(each.high <= 0 for each in extents.values()):
        return None
    bound = tuple(axis for axis in extents if axis not in inner)
    pools_across = bool(reductions) and (not inner or has_contiguous_terms(reductions[0], inner[-1]))
    return RowWork(inner, bound, extents, pools_across)
