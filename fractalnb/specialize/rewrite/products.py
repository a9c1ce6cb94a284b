"""Shaping products for tiles: splitting them at seams, summing them in one accumulator, and keeping them apart."""

from __future__ import annotations

import functools

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.algebra import Pair
from fractalnb.ir.expression import Expression, closure, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import depth_axis
from fractalnb.specialize.analysis.contractions import unwidened
from fractalnb.specialize.analysis.products import MOST_ACCUMULATORS, is_product, tile_kind

_MOST_SEAMS = 7


def split_at_seams(nest: Nest) -> None:
    """Split a product wherever its operand changes source, so that `concat([x, h]) @ w` reads `x` and `h` in place.

    Before:
        result[column] = dot(k < 32: (x[k] if (k < 16) else h[k - 16]), w[k, column])

    After:
        result[column] = dot(k < 16: x[k], w[k, column]) + dot(k < 16: h[k], w[k + 16, column])
    """

    def split(pair: Pair) -> list[Pair]:
        left, right, axis = pair
        conditions = (choice.operands[0] for choice in find("choose", left, right))
        seams = sorted({seam for condition in conditions if (seam := algebra.threshold(condition, axis))})
        if not 0 < len(seams) <= _MOST_SEAMS:
            return [pair]
        parts = []
        for start, stop in zip([0, *seams], [*seams, axis.size or 0], strict=True):
            inner = depth_axis(nest, stop - start)
            moved = {axis: algebra.add(algebra.at(inner), start)}
            parts.append((algebra.substitute(left, moved), algebra.substitute(right, moved), inner))
        return parts

    def rule(part: Expression) -> Expression:
        if part.operation != "dot":
            return part
        return algebra.dot([piece for pair in algebra.pairs(part) for piece in split(pair)])

    for definition in nest.definitions:
        definition.body = algebra.rewrite(definition.body, rule, nest.labels)


def _product_and_rest(part: Expression) -> tuple[Expression | None, Expression | None]:
    """The product may have been widened, as one of half types is where it is added to float32."""
    if unwidened(part).operation == "dot":
        return part, None
    if part.operation == "pointwise" and part.detail == "add":
        for product, rest in (part.operands, part.operands[::-1]):
            if unwidened(product).operation == "dot":
                return product, rest
    return None, part


def share_accumulators(nest: Nest) -> None:
    """Reorder a sum so that its products add into one accumulator, and the other terms come last.

    Before:
        result[column] = ((dot(k < 16: x[k], w[k, column])) + b[column]) + (dot(k < 16: h[k], u[k, column]))

    After:
        result[column] = (dot(k < 16: x[k], w[k, column]) + dot(k < 16: h[k], u[k, column])) + b[column]
    """

    def rule(part: Expression) -> Expression:
        if part.operation != "pointwise" or part.detail != "add":
            return part
        (first, first_rest), (second, second_rest) = map(_product_and_rest, part.operands)
        if first and second and tile_kind(unwidened(first)) == tile_kind(unwidened(second)):
            pairs = algebra.pairs(unwidened(first)) + algebra.pairs(unwidened(second))
            total = algebra.cast(algebra.dot(pairs), part.dtype)
            if first in nest.labels:
                nest.labels.setdefault(total, ("total", nest.labels[first][1]))
            for left, _, _ in algebra.pairs(unwidened(second)) if second in nest.labels else ():
                nest.labels.setdefault(left, ("operand", nest.labels[second][1]))  # the total has only the first's line
        elif (first and first_rest) or (second and second_rest):
            total = (first if first and first_rest else second) or part
            first_rest, second_rest = (
                (first_rest, part.operands[1]) if total is first else (part.operands[0], second_rest)
            )
        else:
            return part
        rest = [term for term in (first_rest, second_rest) if term]
        add = functools.partial(algebra.pointwise, "add")
        return add(total, functools.reduce(add, rest)) if rest else total

    for definition in nest.definitions:
        definition.body = algebra.rewrite(definition.body, rule, nest.labels)


def extract(nest: Nest, reader: Definition, part: Expression, name: str) -> Expression:
    """Give `part` an equation of its own, just before `reader`, and return the read of it."""
    name, location = nest.labels.get(part, (name, reader.location))
    definition = Definition(name, closure(part.axes), part, location, "materialized")
    nest.definitions.insert(nest.definitions.index(reader), definition)
    return algebra.read_in_place(definition)


def _replace(nest: Nest, definition: Definition, part: Expression, name: str) -> None:
    stored = extract(nest, definition, part, name)
    definition.body = algebra.rewrite(definition.body, lambda other: stored if other is part else other, {})


def isolate_products(nest: Nest) -> None:
    """Leave in each equation only the products that fit one tile together, and beside them only pointwise work.

    Any other product, and any reduction, gets an equation of its own.

    Before:
        result[column] = (dot(k < 16: x[k], w[k, column])) + max(k < 4: a[k, column])

    After:
        materialized m[column] = max(k < 4: a[k, column])
        result[column] = (dot(k < 16: x[k], w[k, column])) + m[column]
    """
    for definition in list(nest.definitions):
        products = find("dot", definition.body)
        if not products:
            continue
        kept = [product for product in products if tile_kind(product) == tile_kind(products[0])][:MOST_ACCUMULATORS]
        for product in products:
            if product not in kept:
                nest.remark(definition.location, "a product is stored, as it does not fit its reader's tile")
                wide = algebra.cast(product, FLOAT32)
                _replace(nest, definition, wide if wide in find("cast", definition.body) else product, "product")
        while reductions := find("reduce", definition.body):
            _replace(nest, definition, reductions[0], "reduced")


def materialize_products(nest: Nest) -> None:
    """Keep every product out of fusion, for the CPU.

    BLAS cannot apply an epilogue. A whole product is one call for all its slices, and can move out of a loop.

    Before:
        dot[column] = dot(k < 16: x[k], w[k, column])

    After:
        materialized dot[column] = dot(k < 16: x[k], w[k, column])
    """
    for definition in list(nest.definitions):
        if is_product(definition):
            definition.kind = "materialized"
        elif (product := unwidened(definition.body)).operation == "dot":
            _replace(nest, definition, product, definition.name)  # the CPU stores every product in float32
