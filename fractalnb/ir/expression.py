"""The expressions of the nest IR: one element of a value, as a function of the axes around it.

    constant                    detail: the number
    axis                        detail: the Axis
    size                        detail: the Size, a number that the plan knows
    lookup(index)               detail: the Table, an array that the plan knows
    affine(term, ...)           detail: (coefficients, offset); index arithmetic, which never overflows
    pointwise(x, ...)           detail: a name in POINTWISE
    cast(x)                     detail: whether a half result must really be rounded
    choose(condition, x, y)     evaluates only the side that it takes, so it can guard a read
    read(index, ...)            detail: the Buffer
    reduce(x, count)            detail: (kind, the bound Axis); sum, max, min, or search: how many leading `x` are true.
                                Also serial: a sum that is seldom needed, which no pass rearranges.
    dot(a, b, ...)              detail: a bound Axis for each pair; the sum of all the pairs' products
    inverse(x, row, column)     that element of the inverse of `I - x`. Only a staged chain has it.
    order(x, ...)               0, in the index of a read that must come after the writes that the `x` read. No `x` is
                                evaluated.

The whole body of an equation may also say where its element goes. Such an equation *scatters*:

    permute(x, place)           to that place along the equation's last axis. No two points have one place.
    put(x, read, condition)     if the condition holds, over the element of another equation that `read` names

Equal expressions are one object, so sharing common terms needs no pass and `is` compares them.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fractalnb.ir.skeleton import Location

INDEX = np.dtype(np.int32)
ADDRESS = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)
LARGEST_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Stop:
    """How a loop ends by itself. In its last step the equation `definition` puts a shorter length over the loop's own.

    So whatever has the loop's axis comes after that equation's step before. `count` reads the length that it ends with.
    """

    definition: Any
    count: Expression


@dataclass(eq=False)
class Axis:
    """One loop of a nest. `number` grows inwards, and `length` may depend on the axes outside.

    `capacity` is `length` where that follows from the arguments' lengths. Where it follows from data, `capacity`
    is a bound that does not, and the points beyond `length` are masked. A sequential axis counts steps, so it
    runs forwards even for a reversed scan.
    """

    name: str
    number: int
    kind: Literal["parallel", "sequential", "leaf", "bound"]
    length: Expression
    capacity: Expression
    counted: bool = False  # a reduction's, which stops at a count that varies
    location: Location | None = None  # of the pattern that it comes from, if a pass has not made it
    stop: Stop | None = None

    @property
    def size(self) -> int | None:
        """The length, if it is compiled in."""
        return self.length.detail if self.length.operation == "constant" else None

    @property
    def may_be_empty(self) -> bool:
        return self.counted or self.length.low < 1

    @property
    def outer(self) -> frozenset[Axis]:
        return self.length.axes | self.capacity.axes

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Expression:
    operation: str
    operands: tuple[Expression, ...]
    detail: Any
    dtype: np.dtype
    axes: frozenset[Axis]  # the free ones
    planned: bool  # follows from lengths alone, so the host can evaluate it
    reduces: bool  # holds a reduction
    low: int  # the range of an integer or boolean
    high: int
    height: int
    rank: int  # orders terms the same way in every process, which keeps generated source stable


_interned: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def dtype_range(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return int(limits.min), int(limits.max)
    return 0, 1


def is_exact(dtype: np.dtype) -> bool:
    return dtype.kind in "iub"


def node(
    operation: str,
    operands: tuple[Expression, ...],
    detail: Any,
    dtype: np.dtype,
    limits: tuple[int, int] | None = None,
) -> Expression:
    """The one expression with these parts. It simplifies nothing: `algebra` does."""
    key = operation, operands, detail.hex() if isinstance(detail, float) else detail, dtype
    with _lock:
        found = _interned.get(key)
        if found is not None:
            return found
        axes = frozenset([detail] if operation == "axis" else ()).union(*(operand.axes for operand in operands))
        if operation in ("reduce", "dot"):
            axes -= set(detail)
        computed = operation in ("read", "reduce", "dot", "order", "permute", "put") or not is_exact(dtype)
        computed = computed or (operation == "size" and detail.kind == "step")
        planned = not computed and all(operand.planned for operand in operands)
        low, high = dtype_range(dtype)
        if limits is not None:
            low, high = min(max(low, limits[0]), high), max(min(high, limits[1]), low)
        height = 1 + max((operand.height for operand in operands), default=0)
        rank = hash((_stable(operation), _stable(detail), *(operand.rank for operand in operands)))
        if operation == "axis":
            rank = detail.number
        reduces = operation == "reduce" or any(operand.reduces for operand in operands)
        found = Expression(operation, operands, detail, dtype, axes, planned, reduces, low, high, height, rank)
        _interned[key] = found
        return found


def _stable(detail: Any) -> int:
    if isinstance(detail, tuple):
        return hash(tuple(map(_stable, detail)))
    return zlib.crc32(str(getattr(detail, "name", detail)).encode())


def follows_from_indices(part: Expression) -> bool:
    """Whether it is planned, or would be but for the step of a host loop."""
    return part.planned or (is_exact(part.dtype) and not part.reduces and not find("read", part))


def subexpressions(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Each distinct part of `roots` once, outermost and leftmost first."""
    seen: set[Expression] = set()
    pending = list(roots)[::-1]
    while pending:
        expression = pending.pop()
        if expression not in seen:
            seen.add(expression)
            yield expression
            pending += expression.operands[::-1]


def find(operation: str, *roots: Expression) -> list[Expression]:
    return [part for part in subexpressions(roots) if part.operation == operation]


def closure(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """`axes` and those that their lengths depend on, outermost first."""
    found: set[Axis] = set()
    pending = list(axes)
    while pending:
        axis = pending.pop()
        if axis not in found:
            found.add(axis)
            pending += axis.outer
    return tuple(sorted(found, key=lambda axis: axis.number))
