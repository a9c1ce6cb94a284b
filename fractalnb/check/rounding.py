"""What rounding alone does to a program's results on one input.

No bound read from the types fits a deep recurrence or a sum that cancels. For those the check measures: it runs the
reference at the declared types, and sees how far that strays from float64.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from fractalnb.check import nests
from fractalnb.check.precision import PRECISIONS, Precision
from fractalnb.check.rows import RowReference
from fractalnb.data.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES
from fractalnb.data.errors import DataError
from fractalnb.interp.reference import Round
from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Statement, walk

_FEW = 256  # with fewer numbers than this, one run's error may be small by luck
_TRIALS = 8
_TRIAL_SECONDS = 1.0
_FEWEST_ROUNDINGS, _ROUNDINGS = 6, 32
_STEPS = {"floor", "sign", "floor_divide", "remainder"}
_SINGLE, _DOUBLE, _PROBE = 2.0**-23, 2.0**-52, 2.0**-45
_LUCK = 4  # how many times too small the largest of a few samples may be
_JUMP = 2.0**20  # a result that moves this many times more than the input has met a step in the function


class Rounding:
    """`expected` holds the reference's results in float64 for `rows`. Nothing runs until it is asked for."""

    def __init__(self, function: Function, values: Sequence[Any], rows: Sequence[int], expected: Sequence[Any]) -> None:
        self._function, self._values, self._rows, self._expected = function, values, rows, expected
        self._rng = np.random.default_rng(0)
        self._moved: dict[float, list[list[Any]]] = {}
        self._rounded: list[list[Any]] = []

    @functools.cached_property
    def declared(self) -> list[Any]:
        """The results at the declared types; each is None if the program faults at them."""
        return self._evaluate(self._values, wide=False)

    def noises(self, number: int, precision: Precision | None) -> list[np.ndarray]:
        """Samples of the error in each of that result's numbers."""
        if precision is None:
            return []
        expected = self._expected[number]
        few = nests.numbers(expected).size < _FEW
        pairs = [(self.declared, self._expected), *(self._neighbours if few else ())]
        noises = [_difference(narrow[number], wide[number], expected) for narrow, wide in pairs]
        # Beside the rounding of half types, that of their accumulators shows only where next to nothing is left.
        if few or precision.tolerance <= PRECISIONS["float32"].tolerance or _largest(expected) < precision.tolerance:
            noises += self._sensitivities(number, precision.tolerance <= PRECISIONS["float64"].tolerance)
        if few and precision.tolerance == PRECISIONS["float32"].tolerance:
            noises += [_difference(results[number], expected, expected) for results in self._dithered]
        return noises

    def outcomes(self, number: int) -> Iterator[np.ndarray]:
        """That result's numbers under other roundings of the half-precision values, for as long as there is time.

        A back end rounds some of those values and keeps others in float32, so at a step, such as a comparison, it may
        go another way than both of the reference's runs. Values that a half type holds exactly stay as they are.
        """
        statements = list(walk(self._function.body))
        halves = any(result.type.dtype in HALVES for each in statements for result in each.results)
        if not (halves and any(map(_is_step, statements))):
            return
        deadline = time.perf_counter() + _TRIAL_SECONDS
        for trial in range(_ROUNDINGS):
            if trial == len(self._rounded):
                if trial >= _FEWEST_ROUNDINGS and time.perf_counter() > deadline:
                    return
                round = functools.partial(self._round, HALVES, trial if trial < 2 else 0.5)
                self._rounded.append(self._evaluate(self._values, True, round))
            result = self._rounded[trial][number]
            if result is not None and not nests.length_difference(result, self._expected[number]):
                yield nests.numbers(result)

    @functools.cached_property
    def _dithered(self) -> list[list[Any]]:
        """The results with each float32 rounded up or down at random, unless a step could turn that into a jump.

        Copies of a constant cancel exactly in the reference, whatever is done to the inputs, but not in a back end.
        """
        if any(map(_is_step, walk(self._function.body))):
            return []
        return _repeated(lambda: self._evaluate(self._values, True, functools.partial(self._round, [FLOAT32], 0.5)))

    def _round(self, dtypes: Collection[np.dtype], upwards: float, exact: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A number of those `dtypes` as its neighbour: the one above with the chance `upwards`, else the one below."""
        if dtype not in dtypes:
            return exact
        nearest = exact.astype(dtype)
        up, close = self._rng.random(exact.shape) < upwards, nearest.astype(FLOAT64)
        beyond = np.nextafter(nearest, np.where(up, np.inf, -np.inf).astype(dtype))
        return np.where(np.where(up, close < exact, close > exact), beyond.astype(FLOAT64), close)

    @functools.cached_property
    def _neighbours(self) -> list[tuple[list[Any], list[Any]]]:
        """The results at the declared types and in float64, for inputs so close to ours that only rounding differs."""

        def trial() -> tuple[list[Any], list[Any]]:
            values = [self._nudged(value) for value in self._values]
            return self._evaluate(values, wide=False), self._evaluate(values, wide=True)

        return _repeated(trial)

    def _sensitivities(self, number: int, double: bool) -> list[np.ndarray]:
        """How far the result moves when inputs and computed values do by the last place of an accumulator.

        This stands for the error of sums, which the reference takes exactly, and for terms that cancel there whatever
        the input. A far smaller change is made and its effect scaled up, so that a step in the function stands out, and
        is not taken for rounding.
        """
        unit, step = (_DOUBLE, _DOUBLE) if double else (_SINGLE, _PROBE)
        ceiling = _JUMP * step * max(map(_largest, [*self._values, self._expected[number]]))
        # Scaling overrates a move that is not in proportion, as at the root of zero. A full-sized change bounds it.
        most = _LUCK * max(np.max(move, where=np.isfinite(move), initial=0) for move in self._moves(number, unit))
        scaled = (np.where(move <= ceiling, move, 0) * (unit / step) for move in self._moves(number, step))
        return [np.minimum(move, most) for move in scaled]

    def _moves(self, number: int, step: float) -> list[np.ndarray]:
        if step not in self._moved:
            shake = functools.partial(self._shake, step)
            self._moved[step] = _repeated(
                lambda: self._evaluate([self._nudged(value, step) for value in self._values], True, shake)
            )
        expected = self._expected[number]
        return [np.abs(_difference(results[number], expected, expected)) for results in self._moved[step]]

    def _shake(self, step: float, exact: np.ndarray, _: np.dtype) -> np.ndarray:
        """Each number moved up or down by the fraction `step`, or not. One that float32 holds was never rounded."""
        signs = self._rng.integers(-1, 2, exact.shape, np.int8)
        return np.where(exact.astype(FLOAT32) == exact, exact, exact + exact * signs * step)

    @np.errstate(all="ignore")
    def _nudged(self, value: Any, step: float | None = None) -> Any:
        """Each float moved up or down, or not: in float64 by the fraction `step`, or else by its own last place."""
        if value.dtype not in FLOATS:
            return value
        leaves = nests.numbers(value).astype(FLOAT64 if step else value.dtype)
        signs = self._rng.integers(-1, 2, leaves.shape, np.int8).astype(leaves.dtype)
        return nests.with_numbers(value, leaves + leaves * signs * (step or np.spacing(leaves.dtype.type(1))))

    def _evaluate(self, values: Sequence[Any], wide: bool, round: Round | None = None) -> list[Any]:
        try:
            reference = RowReference(self._function, values, wide, round)
            if all(row < reference.row_count for row in self._rows):
                return reference.results(self._rows)
        except DataError:
            pass
        return [None] * len(self._expected)


def _is_step(statement: Statement[Type]) -> bool:
    """Whether the result jumps as a float operand moves."""
    if statement.regions or not any(operand.type.dtype in FLOATS for operand in statement.operands):
        return False
    counts = statement.operation != "length" and any(result.type.dtype not in FLOATS for result in statement.results)
    return counts or statement.operation in _STEPS


def _repeated(trial: Callable[[], Any]) -> list[Any]:
    deadline = time.perf_counter() + _TRIAL_SECONDS
    outcomes = [trial()]
    while len(outcomes) < _TRIALS and time.perf_counter() < deadline:
        outcomes.append(trial())
    return outcomes


@np.errstate(all="ignore")
def _difference(left: Any, right: Any, like: Any) -> np.ndarray:
    """Zero if either side is missing, or has other lengths than `like`."""
    if any(side is None or nests.length_difference(side, like) for side in (left, right)):
        return np.zeros(nests.numbers(like).shape)
    return nests.numbers(left).astype(np.float64) - nests.numbers(right).astype(np.float64)


def _largest(value: Any) -> float:
    leaves = nests.numbers(value)
    return float(np.abs(leaves[np.isfinite(leaves)]).max(initial=0)) if leaves.dtype in FLOATS else 0.0
