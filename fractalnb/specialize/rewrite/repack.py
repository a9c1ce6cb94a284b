"""Repacking the operands of tensor-core products, which asynchronous copies must fetch straight from memory."""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES, address, aligned_run
from fractalnb.specialize.analysis.axes import new_axis, tensor_axis
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.analysis.instructions import fits_tensor_cores
from fractalnb.specialize.analysis.operands import as_matrix, is_half, is_zero, unbroken_run
from fractalnb.specialize.analysis.ties import instantiate
from fractalnb.specialize.rewrite.outer_sums import as_outer_sum
from fractalnb.specialize.rewrite.products import extract

# Places for a repacked matrix's inner axis that no tensor's own axis has: outside its columns, or inside.
_REPACKED_PLACE, _TRANSPOSED_PLACE = 64, -2
# Under this many lines or columns, a pass to store a factor costs about what the tensor cores would save.
_SMALLEST_STORED = 64


def repack_operands(nest: Nest, target: Target, among: Sequence[Definition] | None = None) -> None:
    """Store a copy, in rows aligned to 16 bytes, of each operand that the tensor cores cannot be fed as it lies.

    Before:
        result[column] = dot(k < 16: x[k], w[k, 2 * column])

    After:
        materialized operand[axis64, column] = w[axis64, 2 * column]
        result[column] = dot(k < 16: x[k], operand[k, column])
    """
    definitions = list(among or nest.definitions)
    _store_operands(nest, definitions, target)
    _store_factors(nest, definitions)


def _store_operands(nest: Nest, definitions: Sequence[Definition], target: Target) -> None:
    """Store, in aligned rows, each operand of a tensor-core product that cannot be copied as it lies."""
    chained = {axis for axis, loop in nest.pair_loops.items() if loop.attributes["derived"] == "tiles"}
    for definition in (each for each in definitions if chained.isdisjoint(each.axes)):
        stager = _Stager(nest, definition, target)
        definition.body = algebra.rewrite(definition.body, stager.product, nest.labels)


class _Stager:
    def __init__(self, nest: Nest, reader: Definition, target: Target) -> None:
        self._nest, self._reader, self._target = nest, reader, target
        self._stored: dict[Expression, Expression] = {}

    def product(self, part: Expression) -> Expression:
        if part.operation != "dot" or not fits_tensor_cores(part.dtype, self._target):
            return part
        return algebra.dot(
            [(self._left(left, axis, ()), self._right(right, axis), axis) for left, right, axis in algebra.pairs(part)]
        )

    def _right(self, right: Expression, depth: Axis) -> Expression:
        column = self._reader.axes[-1]
        if as_matrix(right, depth, column):
            return right
        place = _REPACKED_PLACE if is_half(right) else _TRANSPOSED_PLACE
        return self._store(right, depth, tensor_axis(self._nest, place, depth.size or 0), column)

    def _left(self, left: Expression, depth: Axis, guards: tuple[tuple[Expression, bool], ...]) -> Expression:
        """Each row is a choice among runs in memory and zeros. Only the choices that are neither are stored."""
        if left.operation == "choose" and depth not in left.operands[0].axes:
            condition, then, otherwise = left.operands
            return algebra.choose(
                condition,
                self._left(then, depth, (*guards, (condition, True))),
                self._left(otherwise, depth, (*guards, (condition, False))),
            )
        if is_zero(left):
            return left
        run = VECTOR_BYTES // left.dtype.itemsize
        if left.operation == "read" and aligned_run(address(left), depth, run) == run:
            return left
        zero = algebra.constant(0, left.dtype)
        if any(axis.kind != "leaf" and axis is not depth for axis in left.axes) or _has_computed_index(left, depth):
            for condition, taken in reversed(guards):
                left = algebra.choose(condition, left, zero) if taken else algebra.choose(condition, zero, left)
        return self._store(left, depth, tensor_axis(self._nest, 0, depth.size or 0))

    def _store(self, operand: Expression, depth: Axis, stand_in: Axis, *also: Axis) -> Expression:
        body = algebra.substitute(operand, {depth: algebra.at(stand_in)})
        if body not in self._stored:
            stored = extract(self._nest, self._reader, body, "operand").detail
            stored.axes = closure([*stored.axes, stand_in, *also])
            self._stored[body] = algebra.read_in_place(stored)
            self._nest.remark(self._reader.location, "an operand is repacked into rows aligned to 16 bytes")
        return algebra.substitute(self._stored[body], {stand_in: algebra.at(depth)})


def _has_computed_index(operand: Expression, depth: Axis) -> bool:
    """Whether it might be out of range without its guards, though it depends on no list axis."""
    return any(
        depth not in index.axes or not index.planned
        for read in find("read", operand)
        for index in read.operands
        if not (index.operation == "axis" or (index is algebra.ZERO and index is not read.operands[0]))
    ) or any(getattr(read.detail, "type", None) and read.detail.type.depth for read in find("read", operand))


def _store_factors(nest: Nest, definitions: Sequence[Definition]) -> None:
    """Store, in aligned rows, each factor of a large sum that the tensor cores cannot be fed as it lies."""
    for definition in definitions:
        found, sides = as_outer_sum(definition), definition.axes[-2:]
        if not found or not found.count.planned:
            continue
        if not is_half(found.left) or min(axis.size or 0 for axis in sides) < _SMALLEST_STORED:
            continue
        factors = [
            factor if unbroken_run(factor, side) else _stored(nest, definition, found, factor, side)
            for factor, side in zip((found.left, found.right), sides, strict=True)
        ]
        term = algebra.cast(algebra.pointwise("multiply", *factors), definition.dtype)
        definition.body = algebra.reduce("sum", found.depth, term, found.count)


def _stored(nest: Nest, reader: Definition, sum: Contraction, factor: Expression, side: Axis) -> Expression:
    term, column = new_axis(nest, "term", "parallel", sum.count), tensor_axis(nest, 0, side.size or 0)
    body = instantiate(factor, {sum.depth: algebra.at(term), side: algebra.at(column)})
    stored = extract(nest, reader, body, "operand").detail
    stored.axes = closure([*stored.axes, term, column])
    nest.remark(reader.location, "an operand is repacked into rows aligned to 16 bytes")
    return algebra.substitute(algebra.read_in_place(stored), {term: algebra.at(sum.depth), column: algebra.at(side)})
