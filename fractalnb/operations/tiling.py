"""What the loops of a reduction over pairs are written with. They are written after differentiation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fractalnb.data.dtypes import BOOL, FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression
from fractalnb.ir.operation import COUNT, Operation
from fractalnb.ir.program import Type
from fractalnb.specialize.analysis.axes import bound_axis, leaf_axes
from fractalnb.specialize.analysis.bounds import upper_bound
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.lower import lists, masks, values
from fractalnb.specialize.lower.builder import Builder
from fractalnb.specialize.lower.copies import copied
from fractalnb.specialize.lower.values import Indices, Value
from fractalnb.specialize.schedule.chains.streamed.operands import place
from fractalnb.transform.pairs import gradient


class _Derived(Operation):
    internal = True


class Pairs(_Derived, name="pairs"):
    """See `transform.pairs.form`. No back end sees it."""

    has_several_results = True

    def has_types(self, *operands: Type) -> bool:
        pairs = self.attributes["pairs"]
        return [each.dtype for each in operands] == [each.type.dtype for each in pairs.inputs] and [
            each.type.dtype for each in self.statement.results
        ] == [dtype for _, dtype, _ in pairs.results]

    def pull_back(self, primal: Any, flows: Sequence[Any], wanted: set[int]) -> list[Any]:
        return gradient.pull_back(self.statement, primal, flows, wanted)


class BlockStarts(_Derived, name="block_starts"):
    """The multiples of `size` below the length of a list. There may be more, so that the host knows how many."""

    def has_types(self, xs: Type) -> bool:
        return xs.depth > 0 and self.type == COUNT.listed()

    def evaluate(self, xs: list[Any]) -> list[Any]:
        return list(np.arange(0, len(xs), self.attributes["size"], dtype=np.int32))

    def lower(self, builder: Builder, items: Value) -> Value:
        size = self.attributes["size"]
        count = lists.group_count(upper_bound(items.length) or items.length, size)
        return values.listed(count, lambda index: values.number(algebra.multiply(index, size)))


class Block(_Derived, name="block"):
    """The elements from `start` on as one tensor, with zeros beyond the end of the list.

    If it is `whole`, it is instead the one element at `start`, which exists. A product takes it if it is an `operand`.
    """

    def has_types(self, xs: Type, start: Type) -> bool:
        shape = self.type.shape[not self.attributes.get("whole") :]
        return start == COUNT and not self.type.depth and Type(self.type.dtype, shape) == xs.element

    def evaluate(self, xs: list[Any], start: Any) -> Any:
        if self.attributes.get("whole"):
            return xs[int(start)]
        block, taken = np.zeros(self.type.shape, self.held), xs[int(start) :][: self.type.shape[0]]
        block[: len(taken)] = np.array(taken, self.held).reshape(len(taken), *self.type.shape[1:])
        return block

    def lower(self, builder: Builder, items: Value, start: Value) -> Value:
        if self.attributes.get("whole"):
            return items[start.number]
        # Where the list is made of blocks, the arithmetic of `start` shows that the tile lies within one of them.
        start = values.number(masks.written_out(builder, start.number))

        def element(items: Value, indices: Indices) -> Expression:
            at, blank = algebra.add(start.number, indices[0]), values.blank(self.type)
            return lists.guarded(items, items.length, at, algebra.less(at, items.length), blank).element(indices[1:])

        # A copy of each tile would take memory for each pair of blocks.
        tile = element(items, builder.indices(self.type.shape)) if self.attributes.get("operand") else None
        if tile is not None and _is_chained(builder, tile):
            first, *_, last = leaf_axes(builder.nest, self.type.shape)
            is_placed, count = place(tile, [first], last, True), self.statement.operands[0].type.lengths[0]
            if not is_placed and count is not None and count <= self.type.shape[0]:
                start = values.number(algebra.ZERO)
                return builder.computed(self.type.shape, element(items, builder.indices(self.type.shape)), True)
            if not is_placed:
                items = copied(builder, items, self.statement.operands[0].type)
        return values.tensor(functools.partial(element, items))


def _is_chained(builder: Builder, tile: Expression) -> bool:
    """Whether a chain will fetch it. One of float32 gives up at times, and its loop is then lowered again without."""
    return is_half(tile) or (tile.dtype == FLOAT32 and not builder.nest.pair_loops.keys().isdisjoint(builder.axes))


class MaskTile(_Derived, name="mask_tile"):
    """A tile of a list of equally long lists of booleans. It is false past their ends, and may be below the last."""

    def has_types(self, whole: Type, row: Type, column: Type) -> bool:
        return (
            whole.depth == 2 == len(self.type.shape)
            and row == column == COUNT
            and whole.dtype == self.type.dtype == BOOL
        )

    def evaluate(self, whole: list[Any], row: Any, column: Any) -> np.ndarray:
        tile = np.zeros(self.type.shape, bool)
        for own, line in zip(tile, whole[int(row) :]):
            taken = line[int(column) :][: len(own)]
            own[: len(taken)] = taken
        return tile

    def lower(self, builder: Builder, whole: Value, row: Value, column: Value) -> Value:
        mask = masks.Mask(builder, whole)
        return values.tensor(lambda at: mask.at(algebra.add(row.number, at[0]), algebra.add(column.number, at[1])))


class Visited(_Derived, name="visited"):
    """Where the tiles of such a mask start that are not all false, among those of some rows. There may be more."""

    def has_types(self, whole: Type, row: Type) -> bool:
        return whole.depth == 2 and whole.dtype == BOOL and row == COUNT and self.type == COUNT.listed()

    def evaluate(self, whole: list[Any], row: Any) -> list[Any]:
        size, seen = self.attributes["columns"], np.any(whole[int(row) :][: self.attributes["rows"]], axis=0)
        return list(np.unique(np.flatnonzero(seen) // size * size).astype(np.int32))

    def lower(self, builder: Builder, whole: Value, row: Value) -> Value:
        mask, sides = masks.Mask(builder, whole), (self.attributes["rows"], self.attributes["columns"])
        builder.nest.pair_tiles.append(mask.tiles(*sides))
        return mask.visited(row.number, *sides)


class AddedAgain(_Derived, name="added_again"):
    """`total`, but the sum of `terms` wherever it is `unsound`. That is seldom, so the terms are never stored."""

    def has_types(self, total: Type, unsound: Type, terms: Type) -> bool:
        return self.type == total == terms.element and unsound == Type(BOOL, (*total.shape[:-1], 1))

    def evaluate(self, total: Any, unsound: Any, terms: list[Any]) -> Any:
        return np.where(unsound, functools.reduce(np.add, terms, np.zeros_like(total)), total)

    def lower(self, builder: Builder, total: Value, unsound: Value, terms: Value) -> Value:
        indices, axis = builder.indices(self.type.shape), bound_axis(builder.nest, terms.length)
        needed = unsound.element([*indices[:-1], algebra.ZERO])
        term = masks.written_out(builder, terms[algebra.at(axis)].element(indices))
        again = algebra.reduce("serial", axis, term, algebra.pointwise("where", needed, terms.length, algebra.ZERO))
        return builder.computed(self.type.shape, algebra.pointwise("where", needed, again, total.element(indices)))
