"""Holding a program's gradient to its central differences."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fractalnb.check import nests
from fractalnb.data import tree
from fractalnb.data.dtypes import FLOAT64, FLOATS
from fractalnb.data.errors import DataError
from fractalnb.data.pairs import with_pairs
from fractalnb.interp.reference import evaluate
from fractalnb.lang import parallel, reductions
from fractalnb.lang.promotion import settle
from fractalnb.lang.shapes import arange, zeros
from fractalnb.lang.values import lift
from fractalnb.runtime.call import Call
from fractalnb.runtime.derivatives import value_and_grad
from fractalnb.runtime.engine import with_leaves
from fractalnb.runtime.program import Program
from fractalnb.transform.gradients.nests import tabulate

_STEP, _NUDGE = 1e-6, 1e-3
_TOLERANCE = 1e-5


def differentiated(program: Program) -> Program:
    """A program that gives a weighted sum of the float results of `program`, and its gradient for each float argument.

    Every element has a different weight, so a cotangent that goes to the wrong place shows.
    """

    @functools.wraps(program._function, updated=())
    def both(*arguments: Any, **constants: Any) -> Any:
        leaves, structure = tree.flatten(with_pairs(arguments))
        floats = [number for number, leaf in enumerate(leaves) if leaf.dtype in FLOATS]

        def loss(chosen: list[Any]) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(floats, chosen, strict=True))
            results = tree.flatten(with_pairs(program(*tree.unflatten(structure, given.values()), **constants)))[0]
            sums = [_weighted_sum(settle(lift(result))) for result in results if lift(result).dtype in FLOATS]
            return sum(sums[1:], sums[0]) if sums else zeros((), "float32")

        return value_and_grad(loss)([leaves[number] for number in floats])

    return Program(both)._placed_like(program)


def _weighted_sum(result: Any) -> Any:
    shape, wide = result.type.shape, np.promote_types(result.dtype, "float32")
    within = arange(math.prod(shape)).reshape(shape)

    def weights(indices: tuple[Any, ...]) -> Any:
        return ((sum((level + 2) * index for level, index in enumerate(indices)) + within) % 7 - 2.5).astype(wide) / 4

    def total(value: Any, weight: Any) -> Any:
        return (
            reductions.sum(parallel.map(total, value, weight)) if value.type.depth else reductions.sum(value * weight)
        )

    return total(result, tabulate(result, weights))


def without_value(call: Call) -> Call:
    """A call of a `differentiated` program that gives only the gradients."""
    body = replace(call.function.body, results=call.function.body.results[1:])
    structure = tree.flatten(list(body.results))[1]
    return replace(call, function=replace(call.function, body=body), result_structure=structure)


@np.errstate(all="ignore")
def slope_problem(call: Call, seed: int = 0) -> str | None:
    """For a call of a `differentiated` program, where the reference's gradient is not the slope, in float64.

    Each argument is moved in a random direction. One with a kink, a jump or an infinity there has no slope to compare.
    """
    values, rng = [nests.on_host(value) for value in call.values], np.random.default_rng(seed)

    def changed(change: Callable[[np.ndarray], np.ndarray]) -> list[Any]:
        return [with_leaves(value, change) if value.dtype in FLOATS else value for value in values]

    wide = changed(lambda x: x.astype(FLOAT64))
    problem = _problem_at(call, wide, rng)
    if problem is None or (_has_nan(evaluate(call.function, wide, wide=True)) and not _has_nan(wide)):
        return problem
    # Two kinks can cancel, and a NaN that is not used still has a NaN for a slope. A wrong rule is wrong nearby too.
    nearby = changed(lambda x: np.where(np.isnan(x), 0, x.astype(FLOAT64)) + _NUDGE * rng.normal(size=x.shape))
    try:
        return problem if _problem_at(call, nearby, rng) else None
    except DataError:
        return problem


def _has_nan(values: list[Any]) -> bool:
    return any(np.isnan(nests.numbers(value)).any() for value in values)


def _problem_at(call: Call, values: list[Any], rng: np.random.Generator) -> str | None:
    floats = [number for number, value in enumerate(values) if value.dtype in FLOATS]
    middle, *gradients = evaluate(call.function, values, wide=True)
    for number, gradient in zip(floats, gradients, strict=True):
        name, numbers = call.function.body.parameters[number].name, nests.numbers(values[number])
        if nests.length_difference(gradient, values[number]):
            return f"the gradient for {name} does not have its lengths"
        direction = rng.normal(size=numbers.shape)

        try:
            right, left = ((_moved(call, values, number, step * direction) - middle) / step for step in (_STEP, -_STEP))
        except DataError:
            continue
        terms = nests.numbers(gradient) * direction
        slack = _TOLERANCE * (np.linalg.norm(terms[np.isfinite(terms)]) + abs(right)) + 1e-8 * (abs(middle) + 1)
        found, expected = float(terms.sum()), (right + left) / 2
        if math.isfinite(expected) and abs(right - left) <= 10 * slack and not abs(found - expected) <= 6 * slack:
            return f"in a random direction, the gradient for {name} gives {found:.8g}, and differences {expected:.8g}"
    return None


def _moved(call: Call, values: list[Any], number: int, step: np.ndarray) -> float:
    moved = with_leaves(values[number], lambda x: x + step.reshape(x.shape))
    return float(evaluate(call.function, [*values[:number], moved, *values[number + 1 :]], wide=True)[0])
