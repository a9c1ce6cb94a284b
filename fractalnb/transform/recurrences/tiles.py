"""What a chunked program is written with: blocks of tokens, loops that one task can run, and their products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fractalnb.data.dtypes import FLOAT32, HALVES, bfloat16
from fractalnb.ir.program import Type
from fractalnb.lang import access, parallel, sequential
from fractalnb.lang.context import current
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import permute, reshape
from fractalnb.lang.values import apply

SIDE = 64  # the rows of a chunk's tiles, which is what one tensor-core instruction of Hopper takes


@dataclass(frozen=True)
class Precision:
    """Sums are kept in `wide`, and products take their operands in `operand`.

    With `pieces`, 16 bits of each operand are enough, so the tensor cores may take it as a sum of two bfloat16.
    """

    wide: np.dtype
    operand: np.dtype
    pieces: bool = False

    @classmethod
    def of(cls, wide: np.dtype, data: set[np.dtype]) -> Precision:
        """A state or a decayed key can leave the range of float16, so that type is never an operand."""
        if wide != FLOAT32 or data.isdisjoint(HALVES):
            return cls(wide, wide)
        return cls(wide, bfloat16()) if data == {bfloat16()} else cls(wide, wide, pieces=True)

    @property
    def is_half(self) -> bool:
        return self.pieces or self.operand != self.wide

    def narrow(self, x: Any) -> Any:
        return convert(x, self.operand)

    def widen(self, x: Any) -> Any:
        return convert(x, self.wide)

    def product(self, left: Any, right: Any, transposed: bool = False) -> Any:
        """`left @ right`, or `left @ right.T`."""
        left, right = self.narrow(left), self.narrow(right)
        return dot(left, permute(right) if transposed else right, self.wide, (2, 2, 2) if self.pieces else None)

    def sums(self, left: Any, right: Any) -> Any:
        """A product of which one factor is a mask, and the other needs more bits than a half type has."""
        counts = [1 if x.dtype.kind == "b" else 2 for x in (left, right)]
        pieces = (counts[0], counts[1], 1 + self.pieces) if self.is_half else None
        return dot(self.widen(left), self.widen(right), self.wide, pieces)


def dot(left: Any, right: Any, dtype: np.dtype, pieces: tuple[int, int, int] | None) -> Any:
    attributes: dict[str, Any] = {"pieces": pieces} if pieces else {}
    return apply("dot", [left, right], Type(dtype, (left.shape[0], right.shape[1])), **attributes)


def indices(count: int) -> Any:
    """Unlike a constant, they need no memory."""
    return access.stack(access.range(count))


def to_blocks(xs: Any, levels: int, size: int, reverse: bool, fill: float = 0.0) -> Any:
    """A list for each index of the first `levels` axes of the leaves, of blocks of `size` elements each."""
    outer, rest = xs.type.shape[:levels], xs.type.shape[levels:]
    return apply("blocks", [xs], Type(xs.type.dtype, (size, *rest), (*outer, None)), reverse=reverse, fill=fill)


def from_blocks(blocks: Any, like: Any, reverse: bool) -> Any:
    """The inverse of `to_blocks`, with as many elements as the list `like`."""
    *outer, _ = blocks.type.lengths
    type = Type(blocks.type.dtype, (*outer, *blocks.type.shape[1:]), like.type.lengths[:1])
    return apply("unblock", [blocks, like], type, reverse=reverse)


def side_by_side(parts: Any) -> Any:
    """From a list of blocks for each range of columns, one list of blocks that have all the columns."""

    def joined(own: Any) -> Any:
        stacked = access.stack(own, axis=len(own.type.shape) - 1)
        return reshape(stacked, (*stacked.shape[:-2], -1))

    return parallel.map(joined, access.transpose(parts))


def map_tiles(function: Callable[[Any], Any], lists: Any, precision: Precision) -> Any:
    """A `map` whose function one task computes, from memory to memory."""
    return _marked(parallel.map(function, lists), precision)


def scan_tiles(function: Callable[[Any, Any], Any], lists: Any, initial: Any, precision: Precision) -> Any:
    """A `map_accum` that one task goes through, with its state on the chip."""
    return _marked(sequential.map_accum(function, lists, initial), precision)


def _marked(results: Any, precision: Precision) -> Any:
    current().scopes[-1].block.statements[-1].attributes["derived"] = "staged" if precision.is_half else "plain"
    return results
