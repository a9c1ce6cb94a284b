"""The operations that only rewrites write, and the loops whose bodies can become staged chains."""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find, follows_from_indices, node
from fractalnb.ir.program import Type
from fractalnb.ir.skeleton import Statement
from fractalnb.specialize.analysis.axes import bound_axis
from fractalnb.specialize.lower import values
from fractalnb.specialize.lower.builder import Builder
from fractalnb.specialize.lower.copies import copied
from fractalnb.specialize.lower.tensors import Rule
from fractalnb.specialize.lower.values import Indices, Value


def _directed(statement: Statement[Type], place: Expression, length: Expression) -> Expression:
    return algebra.subtract(algebra.subtract(length, 1), place) if statement.attributes["reverse"] else place


def _is_chosen_by_data(builder: Builder, items: Value, type: Type) -> bool:
    """Whether data says where its elements lie, as after a gather. A tile is fetched before any data is there."""
    element = items.element([algebra.at(bound_axis(builder.nest, items.length)), *builder.indices(type.shape)])
    indices = [index for read in find("read", element) for index in read.operands]
    return not all(map(follows_from_indices, [*indices, *(each.operands[0] for each in find("choose", element))]))


def _blocks(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    (items,), type = operands, statement.results[0].type
    size, outer = type.shape[0], type.depth - 1
    if _is_chosen_by_data(builder, items, statement.operands[0].type):
        items = copied(builder, items, statement.operands[0].type)
    count = algebra.add(algebra.quotient(algebra.subtract(items.length, 1), size), 1)

    def element(indices: Indices) -> Expression:
        place = algebra.affine([(indices[outer], size), (indices[outer + 1], 1)])
        found = items.element([_directed(statement, place, items.length), *indices[:outer], *indices[outer + 2 :]])
        fill = algebra.constant(statement.attributes["fill"], type.dtype)
        return algebra.choose(algebra.less(place, items.length), found, fill)

    lengths = [*(algebra.constant(length) for length in type.lengths[:-1]), algebra.maximum(count, 0)]
    return Value(element, lambda indices: lengths[len(indices)])


def _unblock(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    """Stored, so that its readers find their rows in order. A staged chain stores its tiles straight there."""
    (blocks, like), type, shape = operands, statement.operands[0].type, statement.results[0].type.shape
    outer, axis = type.depth - 1, builder.axis("token", "parallel", like.length)
    place, indices = _directed(statement, algebra.at(axis), axis.length), builder.indices(shape)
    body = blocks.element([*indices[:outer], *algebra.split_index(place, [1, type.shape[0]]), *indices[outer:]])
    leaf = builder.computed(shape, body, materialized=True)
    return values.listed(like.length, lambda index: leaf.substituted({axis: index}))


def _inverted(builder: Builder, statement: Statement[Type], operands: Sequence[Value]) -> Value:
    if builder.staged is None:
        return operands[0]
    type = statement.results[0].type
    row, column = indices = builder.indices(type.shape)
    return builder.computed(type.shape, node("inverse", (operands[1].element(indices), row, column), None, type.dtype))


DERIVED_RULES: dict[str, Rule] = {
    "blocks": _blocks,
    "unblock": _unblock,
    "inverted": _inverted,
    **dict.fromkeys(("solved", "approximated"), lambda builder, statement, operands: operands[0]),
}
