"""Cutting a long reduction that has few results into chunks, so that it uses the whole GPU."""

from __future__ import annotations

import functools
import math

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.analysis.axes import bound_axis, new_axis
from fractalnb.specialize.analysis.numbers import power_above
from fractalnb.specialize.analysis.reductions import has_contiguous_results, is_plain

_MOST_CHUNKS = 255  # so that each still has a whole block
_SMALLEST_CHUNK = 4096  # elements
_FEWEST_TERMS = 16  # in a chunk
_FEWEST_CHUNKS = 8
_MOST_RESULTS = 1 << 15  # more would fill the GPU by themselves
_MOST_TEAMS = 64  # likewise, where each result has a block


def split_reductions(nest: Nest) -> None:
    """Reduce a long axis in two rounds: each chunk by itself, and then the chunks' totals.

    The chunks depend only on the length, so the order of the sum is fixed and results repeat exactly.

    Before:
        result[] = sum(k < 65536: x[k])

    After:
        materialized result_chunks[chunk] = sum(k < 4096: x[4096 * chunk + k])
        result[] = sum(k < 16: result_chunks[k])
    """
    for definition in list(nest.definitions):
        if definition.kind == "alarm" or any(axis.kind != "leaf" for axis in definition.axes):
            continue
        if definition.body.reduces and is_plain(definition.body):
            definition.body = algebra.rewrite(definition.body, functools.partial(_split, nest, definition), nest.labels)


def _split(nest: Nest, reader: Definition, reduction: Expression) -> Expression:
    if reduction.operation != "reduce":
        return reduction
    (kind, axis), (body, count) = reduction.detail, reduction.operands
    axes = tuple(each for each in reader.axes if each in reduction.axes)
    results = math.prod(each.size or 0 for each in axes)
    pooled = not axes or not has_contiguous_results(reduction, axes[-1])
    least = _SMALLEST_CHUNK if pooled else max(_SMALLEST_CHUNK // max(results, 1), _FEWEST_TERMS)
    if not 0 < results <= (_MOST_TEAMS if pooled else _MOST_RESULTS):
        return reduction
    if count.axes or count.high < least * _FEWEST_CHUNKS:
        return reduction
    if not count.planned:
        nest.refuse(reader.location, "this reduction is not shared among blocks: its length follows from data")
        return reduction
    size = algebra.maximum(algebra.add(algebra.quotient(count, _MOST_CHUNKS), 1), least)
    if algebra.is_constant(size):
        size = algebra.constant(power_above(size.detail))  # which keeps vectors aligned
    chunks = algebra.add(algebra.quotient(algebra.subtract(algebra.maximum(count, 0), 1), size), 1)
    chunk = new_axis(nest, "chunk", "parallel", chunks)
    first = algebra.multiply(algebra.at(chunk), size)
    terms = algebra.minimum(size, algebra.subtract(count, first))
    term, other = bound_axis(nest, terms), bound_axis(nest, chunks)
    # A chunk's total keeps the precision that it was summed in.
    shifted = algebra.substitute(body, {axis: algebra.add(first, algebra.at(term))})
    partial = algebra.reduce(kind, term, algebra.cast(shifted, in_registers(body.dtype)), terms)
    partials = Definition(f"{reader.name}_chunks", (chunk, *axes), partial, reader.location, "materialized")
    nest.definitions.insert(nest.definitions.index(reader), partials)
    totals = algebra.read(partials, [algebra.at(other), *map(algebra.at, axes)])
    return algebra.cast(algebra.reduce(kind, other, totals, chunks), reduction.dtype)
