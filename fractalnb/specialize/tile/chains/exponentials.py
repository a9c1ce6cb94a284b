"""The exponentials between a chain's products, and how large their shifts can be."""

from __future__ import annotations

import functools
import math

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir.chain import Exponential, Masking, Outcome, Reduction, State
from fractalnb.ir.expression import BOOL, Expression, is_exact
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.chains.site import ChainSite

_LOG2_E = math.log2(math.e)
# Up to this shift, rounding it apart from the tile moves an exponential by a few parts in 10,000, as its own does.
_LARGEST_FOLDED_SHIFT = 1024.0
_AT_MOST_ONE = ("tanh", "sigmoid", "sin", "cos", "erf")
_ONE_OF_THEIR_OPERANDS = ("maximum", "minimum", "where", "abs", "negative")


def exponential(site: ChainSite, step: Exponential) -> Value:
    """One multiply-add and one instruction for each element: `exp2(x * (scale * log2 e) - shift * log2 e)`."""
    builder, tile = site.builder, site.whole(site(step.body), step.column)

    def apply(name: str, value: Value, other: Value | float) -> Value:
        other = builder.constant(other, FLOAT32) if isinstance(other, float) else other
        return builder.pointwise(name, BOOL if name == "greater" else FLOAT32, value, other)

    def shifted_first() -> list[Value]:
        # The maximum keeps the product from fusing with the difference, which must be 0 for the largest element.
        rounded = apply("maximum", apply("multiply", tile, step.scale), -math.inf)
        difference = apply("multiply", apply("subtract", rounded, shift), 1 / step.scale)
        return [difference, builder.value("full", [builder.constant(0, FLOAT32)], shift.type)]

    if step.shift is None:
        power = apply("multiply", tile, step.scale * _LOG2_E)
    else:
        shift = site(step.shift) if site.axis_map.column_of(step.shift) else site.whole(site(step.shift), None)
        # The assembler moves no instruction across a branch, so even one that is never taken costs time.
        if not _stays_within(step.shift, _LARGEST_FOLDED_SHIFT):
            large = apply("greater", builder.pointwise("abs", FLOAT32, shift), _LARGEST_FOLDED_SHIFT)
            tile, shift = site.amend(large, [tile, shift], shifted_first)
        power = apply("subtract", apply("multiply", tile, step.scale * _LOG2_E), apply("multiply", shift, _LOG2_E))
    return builder.call("exp2", [power], power.type)


def _stays_within(value: Expression, limit: float) -> bool:
    """Infinities and NaN are not counted. A state keeps to the limit if it starts so, and each update leaves it so."""
    assumed: list[State] = []

    @functools.cache
    def largest(part: Expression) -> float:
        if is_exact(part.dtype):
            return max(-part.low, part.high)
        match part.operation, part.detail:
            case "constant", number:
                return abs(number) if math.isfinite(number) else 0
            case "cast", _:
                return largest(part.operands[0])
            case "pointwise", name if name in _AT_MOST_ONE:
                return 1
            case "pointwise", name if name in _ONE_OF_THEIR_OPERANDS:
                return max(map(largest, part.operands))
            case "pointwise", "add" | "subtract":
                return sum(map(largest, part.operands))
            case "pointwise", "multiply":
                sizes = list(map(largest, part.operands))
                return math.inf if math.inf in sizes else math.prod(sizes)
            case "read", State() as state:
                assumed.append(state)
                return limit
            case "read", Masking() as step:
                return max(largest(step.body), largest(step.fill))
            case "read", (Outcome() | Reduction(operator="max" | "min")) as step:
                return largest(step.body)
        return math.inf

    # The list grows as the updates are read.
    return largest(value) <= limit and all(
        state.update is not None and max(largest(state.body), largest(state.update)) <= limit for state in assumed
    )
