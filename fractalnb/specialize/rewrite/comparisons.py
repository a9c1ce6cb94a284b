"""Keeps a number equal to itself, as `x == max(x)` needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fractalnb.data.dtypes import FLOAT32, HALVES
from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find, is_exact
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.pointwise import POINTWISE
from fractalnb.specialize.analysis.dependence import is_carried, reachable, reads


def materialize_compared(nest: Nest) -> None:
    """Compute and round once any value that can reach both sides of a comparison.

    Fusion could otherwise compute the value twice with different rounding, and then no element would equal the maximum.

    Before:
        y[column] = exp(x[column])
        reduce_tensor[] = max(k < 8: y[k])
        equal[column] = y[column] == reduce_tensor[]

    After:
        materialized y[column] = exp(x[column])
    """
    pairs = (pair for each in nest.definitions if not each.staged for pair in _compared(each.body))
    shared = {each for left, right in pairs for each in _origins(left) & _origins(right)}
    # A state is never fused anyway.
    states = {read.detail for each in nest.definitions for read in reads(each) if is_carried(read)}
    for definition in [
        each
        for each in nest.definitions
        if each in shared and each.kind != "external" and not (each.staged or each.scatters)
    ]:
        if definition.dtype in HALVES:
            precise = replace(definition, kind="plain")
            nest.definitions.insert(nest.definitions.index(definition), precise)
            wide = algebra.cast(algebra.read_in_place(precise), FLOAT32)
            definition.body = algebra.cast(wide, definition.dtype, rounded=True)
        if definition not in states:
            definition.is_compared |= definition.kind == "plain"
            definition.kind = "materialized"
            definition.why_stored = "it reaches both sides of a comparison, so it is computed and rounded only once"


def _compared(body: Expression) -> Iterator[Sequence[Expression]]:
    """The sides of each comparison of floats, and of each difference that is itself a side."""
    for part in find("pointwise", body):
        if POINTWISE[part.detail].predicate and len(part.operands) == 2 and not is_exact(part.operands[0].dtype):
            yield part.operands
            for origin in (each.body for side in part.operands for each in _origins(side)):
                if origin.operation == "pointwise" and origin.detail == "subtract":
                    yield origin.operands


def _origins(value: Expression) -> set[Definition]:
    """The equations that compute a number which `value` may then be."""
    reads = (part for part in reachable([value], _choices) if part.operation == "read")
    return {read.detail for read in reads if isinstance(read.detail, Definition) and not _choices(read)}


def _choices(part: Expression) -> Sequence[Expression]:
    """The values among which it only chooses."""
    match part.operation, part.detail:
        case "read", Definition(kind="plain", body=body) if body.operation == "read" or _choices(body):
            return [body]
        case ("choose", _) | ("pointwise", "where"):
            return part.operands[1:]
        case "pointwise", "maximum" | "minimum":
            return part.operands
        case "reduce", ("max" | "min", _):
            return part.operands[:1]
        case "cast", _ if not is_exact(source := part.operands[0].dtype) and source.itemsize < part.dtype.itemsize:
            return part.operands
    return ()
