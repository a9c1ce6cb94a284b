"""Why a kernel's numbers are wrong: which other product they are the right answer to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fractalnb.cli.lesson.phases import bounds
from fractalnb.ladder.kernels import Shape
from fractalnb.ladder.trials import Trial, operands, spelled

_CLOSE = 1e-2  # relative, in norm. Sums in float16 are within it, and a single missing term is not.
_LEAST_SQUARE = 48


def likely_cause(trials: Sequence[Trial], side: int, run: Callable[[Shape], Trial]) -> str | None:
    """`side` is that of the kernel's tile, and `run` tries it on a further shape."""
    wrong = [trial for trial in trials if trial.wrong.any()]
    if not wrong:
        return None
    # A transposed index stays inside its matrix only if that is square.
    size = side * max(-(-_LEAST_SQUARE // side), 2)
    square = run((size, size, size))
    by_indices = _transposed(square) or _crossed(square, side) or _standing(square)
    return by_indices or _unwritten(wrong, square, side) or _by_terms(wrong)


def _close(found: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.linalg.norm(found - expected) <= _CLOSE * np.linalg.norm(expected))


def _turned(matrix: np.ndarray, side: int) -> np.ndarray:
    """Each square of that side is transposed in its place."""
    count = len(matrix) // side
    return matrix.reshape(count, side, count, side).swapaxes(1, 3).reshape(matrix.shape)


def _transposed(trial: Trial) -> str | None:
    if not trial.wrong.any() or not np.isfinite(trial.found).all():
        return None
    size, (a, b) = trial.shape[0], operands(trial.shape, "float32")
    if _close(trial.found, b @ a):
        return "The result is b @ a. The operands have changed places, or every index is transposed."
    sides = [side for side in range(size, 1, -1) if size % side == 0]
    choices = sorted(itertools.product((False, True), repeat=3), key=sum)[1:]
    for chosen, side in itertools.product(choices, sides):
        left, right, result = (_turned(each, side) if turn else each for each, turn in zip((a, b, trial.found), chosen))
        if _close(result, left @ right):
            names = " and ".join(itertools.compress("abc", chosen))
            if side == size:
                return (
                    f"A transposed index. On square matrices the result is right but for the transpose of {names}. "
                    "The row comes first: a[row, step], b[step, column] and c[row, column]."
                )
            return (
                f"A transposed index in a tile. The result is what one gets if every {side} x {side} tile of {names} "
                "is transposed. Look for [tx, ty] in one place and [ty, tx] in another: a tile must be read in the "
                "order in which it was stored."
            )
    return None


def _crossed(trial: Trial, side: int) -> str | None:
    """A thread's row follows the index that picks its column in the tiles, so only their diagonals are loaded."""
    (a, b), steps = operands(trial.shape, "float32"), np.arange(trial.shape[0])
    diagonals = (steps // side * side)[:, None] + steps % side
    if side == 1 or not _close(trial.found, a[diagonals, steps] @ b[steps, diagonals].T):
        return None
    return (
        "A thread's row and column have changed places, but not those that it has in the tiles. cuda.grid(2) gives x "
        "first, so write column, row = cuda.grid(2) where the tiles are indexed [ty, tx]."
    )


def _standing(trial: Trial) -> str | None:
    """One operand's first tile is used in every step. If both are, `_by_terms` finds it."""
    size, (a, b) = trial.shape[0], operands(trial.shape, "float32")
    for depth in (depth for depth in range(1, size) if size % depth == 0):
        repeated = np.arange(size) % depth
        for name, product in (("a", a[:, repeated] @ b), ("b", a @ b[repeated])):
            if _close(trial.found, product):
                return (
                    f"The loads of {name} do not move along k. Every step uses the first {depth} along k again. Add "
                    "the start of the step to that index."
                )
    return None


def _unwritten(wrong: Sequence[Trial], square: Trial, side: int) -> str | None:
    """c starts as NaN. A NaN that was read from unwritten memory has its own hazard."""
    trials = [trial for trial in wrong if np.isnan(trial.found).any()]
    if not trials or any(hazard.kind == "uninitialized" for trial in trials for hazard in trial.report.hazards):
        return None
    if not any(trial.report.counters.global_stores for trial in (*wrong, square)):
        return "The kernel never stores to c."
    trial = max(trials, key=lambda each: np.isfinite(each.found).sum())
    written = np.isfinite(trial.found)
    if not written.any() or written.sum() != written.any(axis=0).sum() * written.any(axis=1).sum():
        what = f"{(~written).sum():,} elements of c are never written"
    else:
        what = f"the kernel writes nothing outside c{bounds(written)}"
    if square.wrong.any():
        why = "Check that each element has a thread: its row and column need the block's index as well as the thread's."
    elif any(each.shape[0] % side == each.shape[2] % side == 0 for each in trials):
        why = "Square matrices come out right, so look for m and n in each other's place, in the grid or in a guard."
    else:
        why = "Round the number of blocks up, as in (n + 31) // 32, and see that its x and y go with the right axes."
    return f"Part of c is left out. At {spelled(trial.shape)}, {what}. {why}"


def _weights(wrong: Sequence[Trial]) -> Iterator[tuple[Trial, np.ndarray]]:
    """How often each term a[:, step] * b[step, :] is in the result, wherever the result is such a sum."""
    for trial in sorted(wrong, key=lambda each: -each.shape[1]):
        m, k, n = trial.shape
        if m * n > 2 * k > 2 and np.isfinite(trial.found).all():
            a, b = (each.astype(np.float64) for each in operands(trial.shape, "float32"))
            # The normal equations of the least squares fit.
            weights = np.linalg.lstsq((a.T @ a) * (b @ b.T), ((a.T @ trial.found) * b).sum(axis=1))[0].round()
            if weights.any() and _close(trial.found, (a * weights) @ b):
                yield trial, weights.astype(int)


def _by_terms(wrong: Sequence[Trial]) -> str | None:
    for trial, weights in _weights(wrong):
        k, present, at = len(weights), np.flatnonzero(weights), f"At k = {len(weights)}"
        first, stop = int(present[0]), int(present[-1]) + 1
        run = len(present) == stop - first
        if (weights == 1).all():
            return "The numbers are nearly right. Something rounds them: look for a tile or a total of float16."
        if run and first == 0 and stop <= k // 2 and weights.max() > 1:
            return (
                f"The loads do not move along k. {at}, the first {stop} terms of each sum are added again and again. "
                "Add the start of the step to the index along k, in both a and b."
            )
        if weights.max() > 1:
            return (
                f"Some terms are added twice. {at}, those are steps {_runs(weights > 1)}. A last tile that overhangs k "
                "still holds the step before, unless you store 0 there. Or the steps overlap."
            )
        if weights.min() < 0:
            return f"{at}, terms are subtracted from the total. Look for a wrong sign."
        if run and first == 0 and stop > k // 2:
            return (
                f"A dropped last tile. {at}, each sum has its first {stop} terms and lacks the last {k - stop}. "
                "The loop along k ends too soon: k // TILE rounds down. Use range(0, k, TILE), and load 0 beyond k."
            )
        if run and first == 0:
            return (
                f"Only the first step counts. {at}, each sum has its first {stop} terms and no more. See that the loop "
                "along k covers all of k, and that no inner loop takes the name k for its own variable."
            )
        if run and stop == k and first >= k // 2:
            return (
                f"The total is reset in the loop. {at}, each sum has only its last {k - first} of {k} terms. Set the "
                "total to zero once, before the loop along k, and add to it with +=."
            )
        return (
            f"Terms are missing. At {spelled(trial.shape)}, each sum lacks steps {_runs(weights == 0)} along k. Look "
            "at where each loop starts and ends, and at its stride."
        )
    if all(not trial.found.any() for trial in wrong):
        return "Every element of c is 0. The loop along k never runs, or its sum is not what is stored."
    return None


def _runs(mask: np.ndarray) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start} to {stop - 1}" if stop > start + 1 else str(start) for start, stop in edges]
    return ", ".join(runs[:3]) + " and more" * (len(runs) > 3)
