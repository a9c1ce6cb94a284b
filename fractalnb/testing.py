"""Checking programs from a test suite, and what the files that `fractalnb fuzz` writes need."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.check import Report, check, split_rows
from fractalnb.check.fuzz.values import Random, draw
from fractalnb.check.gradients import differentiated, slope_problem, without_value
from fractalnb.check.verify import examine
from fractalnb.cli.fuzz_program import replay
from fractalnb.data.constructors import from_lengths
from fractalnb.data.dtypes import FLOATS, as_dtype

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

    from fractalnb.data.fractal import FractalTensor
    from fractalnb.runtime.program import Program

__all__ = ["Random", "assert_agrees", "assert_gradients", "differentiated", "draw", "fractal_tensors", "replay"]


def assert_agrees(program: Program, /, *arguments: Any, backend: str | None = None, **constants: Any) -> Report:
    """`ft.check`, but any verdict other than "agrees" is an AssertionError that holds the report."""
    __tracebackhide__ = True  # pytest then points at the caller
    return _require(program, check(program, *arguments, backend=backend, **constants))


def assert_gradients(program: Program, /, *arguments: Any, backend: str | None = None, **constants: Any) -> Report:
    """Asserts that the reference's gradients agree with central differences, and those of `backend` with them."""
    __tracebackhide__ = True
    gradient = differentiated(program).on(backend or program.backend)
    rows, constants = split_rows(gradient, constants)
    call = gradient._bind(*arguments, **constants)
    if problem := slope_problem(call):
        raise AssertionError(f"{program.name}: {problem}")
    report = examine(gradient, call, rows=rows)[1]
    if report.verdict == "inconclusive":  # the sum that is differentiated may cancel, though no gradient does
        report = examine(gradient, without_value(call), rows=rows)[1]
    return _require(program, report)


def _require(program: Program, report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(f"{program.name}: {report}")
    return report


def fractal_tensors(
    depth: int, leaf_shape: tuple[int, ...] = (), dtype: Any = "float32", *, max_length: int = 6, elements: Any = None
) -> SearchStrategy[FractalTensor]:
    """A Hypothesis strategy for lists of uneven lengths, empty ones included.

    `elements` is a strategy for their numbers. By default those lie between -2 and 2, or 0 and 2 if unsigned.
    """
    from hypothesis import strategies
    from hypothesis.extra.numpy import arrays

    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    dtype = as_dtype(dtype)
    if elements is None:
        low, high = -2 * (dtype.kind not in "ub"), 1 if dtype.kind == "b" else 2
        elements = strategies.floats(low, high) if dtype in FLOATS else strategies.integers(low, high)

    @strategies.composite
    def lists(take: Any) -> FractalTensor:
        levels = [[1]]
        for _ in range(depth):
            levels.append([take(strategies.integers(0, max_length)) for _ in range(sum(levels[-1]))])
        count = sum(levels[-1])
        numbers = take(
            arrays(np.float64 if dtype in FLOATS else dtype, count * math.prod(leaf_shape), elements=elements)
        )
        values = numbers.astype(dtype).reshape(count, *leaf_shape)
        return from_lengths(values, *(np.array(level, np.int32) for level in levels[2:]))

    return lists()
