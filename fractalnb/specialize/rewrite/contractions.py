"""Finding the products that are worth tiles, however they were spelled."""

from __future__ import annotations

from collections import defaultdict

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, closure
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import depth_axis, leaf_axes
from fractalnb.specialize.analysis.contractions import SMALLEST_SIDE, Contraction, body_at
from fractalnb.specialize.analysis.dependence import reachable, reads
from fractalnb.specialize.rewrite.fuse import drop_dead
from fractalnb.specialize.rewrite.reindex import rename_axes

# A matrix for each token with fewer columns than this leaves most of a tile empty.
_FILLS_A_TILE = 64


def find_contractions(nest: Nest) -> None:
    """Make a `dot` of each sum of products in which many rows share one matrix. Either factor may be that matrix.

    Before:
        dot[x_index, column] = sum(k < 16: w[column, k] * xs[x_index, k])

    After:
        dot[x_index, column] = dot(k < 16: xs[x_index, k], w[column, k])
    """
    _transpose(nest, [each for each in nest.definitions if _is_sideways(each)])
    for definition in (each for each in nest.definitions if not each.staged):
        if _has_static_list_for_columns(definition):
            _make_leaf(nest, definition)
        columns = [axis for axis in definition.axes[-1:] if axis.kind == "leaf"]
        if columns and (found := _tiled(definition, columns[0])):
            depth = depth_axis(nest, found.count.detail)
            left, right = (algebra.substitute(x, {found.depth: algebra.at(depth)}) for x in (found.left, found.right))
            definition.body = algebra.cast(algebra.dot([(left, right, depth)]), definition.dtype)
    drop_dead(nest)


def _tiled(definition: Definition, column: Axis) -> Contraction | None:
    """Its body as a product with these columns. With a matrix of its own for every row, a tile would reuse nothing."""
    found = Contraction.of(definition.body, body_at)
    found = found and found.toward(column)
    if found is None or not algebra.is_constant(found.count) or (column.size or 0) < SMALLEST_SIDE:
        return None
    return found if found.rows or found.right.axes <= {found.depth, column} else None


def _is_sideways(definition: Definition) -> bool:
    """Whether it is `w @ x` for a narrow matrix `x`, whose columns are better off among the rows of a tile."""
    leaves = [axis for axis in definition.axes if axis.kind == "leaf"]
    if len(leaves) < 2 or (leaves[-1].size or 0) >= _FILLS_A_TILE or definition.kind != "plain":
        return False
    found = _tiled(definition, leaves[-2])
    if found is None or leaves[-1] not in found.rows:
        return False
    # Where both are elements of lists, as two blocks of attention are, neither is a weight.
    is_weight = all(axis.kind != "parallel" for axis in found.right.axes)
    return (is_weight and any(axis.kind != "leaf" for axis in found.rows)) or (leaves[-1].size or 0) < SMALLEST_SIDE


def _transpose(nest: Nest, products: list[Definition]) -> None:
    """Swap the last two axes of these, and of all the equations that hand their last axis on to them or take it."""
    neighbours: dict[Definition, list[Definition]] = defaultdict(list)

    def can_turn(each: Definition) -> bool:
        return each.kind == "plain" and sum(axis.kind == "leaf" for axis in each.axes) > 1

    for reader in filter(can_turn, nest.definitions if products else ()):
        for read in reads(reader):
            if can_turn(read.detail) and read.operands[-1] is algebra.at(reader.axes[-1]):
                neighbours[reader].append(read.detail)
                neighbours[read.detail].append(reader)
    turned, changes = reachable(products, neighbours.__getitem__), {}
    for definition in (each for each in nest.definitions if each in turned):
        *outer, line, column = (axis for axis in definition.axes if axis.kind == "leaf")
        old = *outer, column, line
        changes[definition] = dict(zip(old, leaf_axes(nest, [axis.size or 0 for axis in old]), strict=True))
    rename_axes(nest, changes)


def _has_static_list_for_columns(definition: Definition) -> bool:
    last = definition.axes[-1] if definition.axes else None
    if last is None or last.kind != "parallel" or definition.kind != "plain":
        return False
    return _tiled(definition, last) is not None and closure(definition.axes[:-1]) == definition.axes[:-1]


def _make_leaf(nest: Nest, definition: Definition) -> None:
    """A list whose length is compiled in serves as a tensor's axis does."""
    last = definition.axes[-1]
    rename_axes(nest, {definition: {last: leaf_axes(nest, [last.size or 0])[0]}})
