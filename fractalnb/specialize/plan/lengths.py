"""Evaluating, with NumPy, whatever follows from the lengths of one call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fractalnb.data.errors import DataError, too_large
from fractalnb.data.places import placed
from fractalnb.ir.expression import LARGEST_INDEX, Axis, Expression, closure
from fractalnb.ir.nest import Size, Table
from fractalnb.specialize.analysis.numbers import apply

Points = dict[Axis, np.ndarray]


def starts_of(counts: np.ndarray, axes: Sequence[Axis] = ()) -> np.ndarray:
    """Where each of these runs starts when they are laid end to end, and then the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    require_addressable(int(starts[-1]), axes)
    return starts


def require_addressable(count: int, axes: Sequence[Axis] = ()) -> None:
    """`count` is how many points the nest `axes` has. The error names the line of its innermost pattern."""
    if count > LARGEST_INDEX:
        cause = f"the lists made here have {count:,} elements in all, which is past the limit of 2^31 - 1."
        place = next((axis.location for axis in reversed(axes) if axis.location), None)
        raise too_large(placed(DataError(f"{cause} Pass fewer or shorter lists in one call."), place))


def expand(
    points: Mapping[Any, np.ndarray], counts: np.ndarray, axes: Sequence[Axis] = ()
) -> tuple[dict[Any, np.ndarray], np.ndarray]:
    """Repeat each point `counts` times, and number the copies of each."""
    starts = starts_of(counts, axes)
    inner = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    return {axis: indices.repeat(counts) for axis, indices in points.items()}, inner


@functools.lru_cache(maxsize=4096)
def _apply_to_numbers(part: Expression, *operands: Any) -> Any:
    """NumPy is slow over single numbers, and most of them are the same from call to call."""
    return np.asarray(apply(part, *operands))[()]


def argument_of(axes: tuple[Axis, ...]) -> int | None:
    """The argument whose two outer levels these are. Its offsets need not be worked out again."""
    inner = axes[-1].capacity
    if len(axes) != 2 or inner.operation != "lookup" or inner.detail.kind != "lengths":
        return None
    (number, level), (index,) = inner.detail.source, inner.operands
    return number if level == 0 and index.operation == "axis" and index.detail is axes[0] else None


class Lengths:
    """`inputs` holds the FractalTensors and the int32 numbers of a call; other entries are not looked at."""

    def __init__(self, inputs: Sequence[Any], rooms: Sequence[int]) -> None:
        self._inputs, self._rooms = inputs, rooms
        self._known: dict[Any, Any] = {}

    def _remember(self, key: Any, make: Callable[[Any], Any]) -> Any:
        if (found := self._known.get(key)) is None:
            found = self._known[key] = make(key)
        return found

    def evaluate(self, expression: Expression, points: Mapping[Axis, np.ndarray]) -> Any:
        """A number, or an array like those of `points`. Both sides of a choice are evaluated, so lookups clip."""
        return self._visit(expression, points, {})

    def _visit(self, part: Expression, points: Mapping[Axis, np.ndarray], known: dict[Expression, Any]) -> Any:
        operation = part.operation
        if operation == "constant":
            return part.detail
        if operation == "axis":
            return points[part.detail]
        if operation == "size":
            return self.size(part.detail)
        if part not in known:
            operands = [self._visit(operand, points, known) for operand in part.operands]
            if operation == "lookup":
                table = self.table(part.detail)
                known[part] = table.take(operands[0], mode="clip") if len(table) else np.zeros_like(operands[0])[()]
            else:
                known[part] = apply(part, *operands) if part.axes else _apply_to_numbers(part, *operands)
        return known[part]

    def number(self, extent: Expression) -> int:
        """An extent that depends on no axis."""
        return max(int(self._visit(extent, {}, {})), 0)

    def counts(self, extent: Expression, points: Mapping[Axis, np.ndarray], count: int) -> np.ndarray:
        """`extent` at each of `count` points."""
        found = self.evaluate(extent, points)
        return np.maximum(found, 0) if np.ndim(found) else np.full(count, max(int(found), 0))

    def points(self, axes: tuple[Axis, ...], extents: tuple[Expression, ...] | None = None) -> tuple[Points, int]:
        """Every point of a nest, in order, and how many there are."""

        def make(_: Any) -> tuple[Points, int]:
            extent = extents[-1] if extents else axes[-1].capacity
            if len(axes) == 1:
                require_addressable(count := self.number(extent), axes)
                return {axes[0]: np.arange(count)}, count
            outer, count = self.points(axes[:-1], extents and extents[:-1])
            found, inner = expand(outer, self.counts(extent, outer, count), axes)
            return found | {axes[-1]: inner}, len(inner)

        if extents == tuple(axis.capacity for axis in axes):
            extents = None
        return self._remember((axes, extents or None), make) if axes else ({}, 1)

    def size(self, size: Size) -> int:
        return self._remember(size, self._measure)

    def _measure(self, size: Size) -> int:
        source = size.source
        match size.kind:
            case "count":
                return len(self._inputs[source])
            case "leaves":
                return len(self._inputs[source].values)
            case "value":
                return int(self._inputs[source])
            case "step":
                return 0  # each launch is given its own
            case "room":
                return self._rooms[source]
            case "largest":
                return int(self.table(source).max(initial=0))
            case "widest":
                return self.largest(source.capacity)
            case "chunk":
                return source(self.counts(source.loop.capacity, *self.points(source.rows)))
            case "bits":
                return max(self.largest(source.capacity) - 1, 1).bit_length()
        return self.total(source)

    def largest(self, extent: Expression) -> int:
        return int(self.counts(extent, *self.points(closure(extent.axes))).max(initial=0))

    def total(self, axes: tuple[Axis, ...]) -> int:
        if not axes:
            return 1
        if axes[-1].capacity.axes:
            return int(self.starts(axes)[-1])
        total = self.total(axes[:-1]) * self.number(axes[-1].capacity)
        require_addressable(total, axes)
        return total

    def starts(self, axes: tuple[Axis, ...]) -> np.ndarray:
        def make(_: Any) -> np.ndarray:
            if (number := argument_of(axes)) is not None:
                offsets = self._inputs[number].offsets[0]
                if len(offsets) == self.total(axes[:1]) + 1:
                    return offsets
            return starts_of(self.counts(axes[-1].capacity, *self.points(axes[:-1])), axes).astype(np.int32)

        return self._remember(("starts", axes), make)

    def table(self, table: Table) -> np.ndarray:
        return self._remember(table, self._tabulate)

    def _tabulate(self, table: Table) -> np.ndarray:
        if table.kind == "starts":
            return self.starts(table.source)
        if table.kind == "owners":
            starts = self.starts(table.source)
            return np.arange(len(starts) - 1, dtype=np.int32).repeat(starts[1:] - starts[:-1])
        number, level = table.source
        offsets = self._inputs[number].offsets[level]
        return offsets if table.kind == "offsets" else offsets[1:] - offsets[:-1]
