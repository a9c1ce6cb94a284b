"""Making axes, and numbering the points of a ragged nest of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure
from fractalnb.ir.nest import Nest, Size, Table

# Tensor axes sort inside every list axis.
_TENSOR_AXES = 1 << 30
_TENSOR_NAMES = ("column", "line", "sheet")
_DEPTH = -1
_OUTSIDE_LEAVES = 1024


def new_axis(
    nest: Nest,
    name: str,
    kind: Literal["parallel", "sequential", "bound"],
    length: Expression,
    capacity: Expression | None = None,
) -> Axis:
    nest.axis_count += 1
    return Axis(name, nest.axis_count, kind, length, capacity or length)


def bound_axis(nest: Nest, count: Expression) -> Axis:
    """The axis of a reduction. Its true count is an operand of the reduction, where substitution can reach it."""
    axis = new_axis(nest, "k", "bound", algebra.constant(count.high))
    axis.counted = not algebra.is_constant(count)
    return axis


def tensor_axis(nest: Nest, place: int, size: int) -> Axis:
    """The shared axis of this size that is `place` from the right."""
    if (place, size) not in nest.tensor_axes:
        length = algebra.constant(size)
        name = "k" if place <= _DEPTH else _TENSOR_NAMES[place] if place < len(_TENSOR_NAMES) else f"axis{place}"
        kind: Literal["bound", "leaf"] = "bound" if place == _DEPTH else "leaf"
        nest.tensor_axes[place, size] = Axis(name, _TENSOR_AXES - place, kind, length, length)
    return nest.tensor_axes[place, size]


def leaf_axes(nest: Nest, shape: Sequence[int]) -> tuple[Axis, ...]:
    """The axes of a tensor, less those of size 1. Tensors of one shape share them, so their equations can merge."""
    sizes = [size for size in shape if size != 1]
    return tuple(tensor_axis(nest, len(sizes) - 1 - place, size) for place, size in enumerate(sizes))


def outer_leaf_axis(axis: Axis) -> Axis:
    """A copy of a tensor's axis that comes before every tensor's own, and still after the lists'."""
    return replace(axis, name="line", number=axis.number - _OUTSIDE_LEAVES)


def leaf_indices(nest: Nest, shape: Sequence[int]) -> list[Expression]:
    axes = iter(leaf_axes(nest, shape))
    return [algebra.ZERO if size == 1 else algebra.at(next(axes)) for size in shape]


def depth_axis(nest: Nest, size: int) -> Axis:
    """The inner axis of a product. Products never nest, so all of one depth share it, and so share operands."""
    return tensor_axis(nest, _DEPTH, size)


def flipped(axis: Axis, index: Expression) -> Expression:
    """The same place, counted from the end."""
    return algebra.subtract(algebra.subtract(axis.length, 1), index)


def _nest_name(axes: Sequence[Axis]) -> str:
    return "_".join(axis.name for axis in axes[-2:])


def starts_table(axes: Sequence[Axis]) -> Table:
    return Table("starts", tuple(axes), f"{_nest_name(axes)}_starts")


def owners_table(axes: Sequence[Axis]) -> Table:
    return Table("owners", tuple(axes), f"{_nest_name(axes)}_owners")


def point_count(axes: Sequence[Axis]) -> Expression:
    return algebra.size(Size("total", tuple(axes), f"{_nest_name(axes)}_count")) if axes else algebra.constant(1)


def widest(axis: Axis) -> Expression:
    """A capacity for `axis` that depends on no other axis."""
    return algebra.size(Size("widest", axis, f"{axis.name}_widest")) if axis.capacity.axes else axis.capacity


def point_number(axes: Sequence[Axis], indices: Mapping[Axis, Expression]) -> Expression:
    """Where a point comes when all those of `axes` are listed in order, each axis up to its capacity."""
    number = start = algebra.ZERO
    for level, axis in enumerate(axes):
        table, step = starts_table(axes[: level + 1]), axes[level - 1]
        is_in_a_step = level > 0 and (step.kind, axis.kind) == ("sequential", "parallel")
        if is_in_a_step and axis.capacity.axes and step not in closure(axis.capacity.axes):
            # This list has the same room at every step, so no step need wait for a load from the table.
            passed = algebra.multiply(indices[step], algebra.substitute(axis.capacity, indices))
            start = algebra.add(algebra.lookup(table, start), passed)
        elif axis.capacity.axes:
            start = algebra.lookup(table, number)
        else:
            start = algebra.multiply(number, axis.capacity)
        number = algebra.add(start, indices[axis])
    return number


def point_indices(axes: Sequence[Axis], number: Expression, extents: Sequence[Expression] = ()) -> list[Expression]:
    """The inverse of `point_number`. The points may be listed up to other `extents` than the capacities."""
    extents = extents or [axis.capacity for axis in axes]
    indices: list[Expression] = []
    for level in range(len(axes) - 1, 0, -1):
        if extents[level].axes:
            outer = algebra.lookup(owners_table(axes[: level + 1]), number)
            number, index = outer, algebra.subtract(number, algebra.lookup(starts_table(axes[: level + 1]), outer))
        else:
            number, index = algebra.split_index(number, [1, algebra.maximum(extents[level], 1)])
        indices.insert(0, index)
    return [number, *indices] if axes else []
