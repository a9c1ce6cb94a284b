"""Choosing the kernel of a loop stage for one set of lengths."""

from __future__ import annotations

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import closure
from fractalnb.ir.tile import WARP
from fractalnb.specialize.plan.lengths import Lengths
from fractalnb.specialize.schedule.loops.layout import FILLING_THREADS, LONGEST_LISTS, VARIANTS, Variant
from fractalnb.specialize.schedule.loops.stage import LoopStage

_SHUFFLE_ROUNDS = 5
_IN_RUNS = VARIANTS[-1]


def choose_variant(lengths: Lengths, stage: LoopStage, rows: int, processors: int) -> int:
    tasks, loop = rows * stage.line_count, stage.loops[-1]
    if stage.scans_across_lanes:
        steps = lengths.counts(loop.capacity, *lengths.points(closure(loop.capacity.axes)))
        steps = steps.clip(max=lengths.number(stage.chunks.size)) if stage.chunks else steps
        if _takes_runs(stage, steps):
            return VARIANTS.index(_IN_RUNS)
        if tasks * WARP <= FILLING_THREADS * processors or 2 * steps.mean() >= WARP:
            return VARIANTS.index(Variant(across_lanes=True))
    inner = {axis for each in stage.step.definitions for axis in stage.step.inner_axes(each)}
    longest = max((lengths.largest(axis.capacity) for axis in inner if not algebra.is_constant(axis.length)), default=0)
    bound = next(each for each in LONGEST_LISTS if each is None or longest <= each)
    return VARIANTS.index(Variant(tasks >= FILLING_THREADS * processors, bound))


def _takes_runs(stage: LoopStage, steps: np.ndarray) -> bool:
    """A lane that takes several steps saves shuffles. But the warp's loads spread out, so a step must be one number."""
    is_long = steps.size and steps.mean() >= 2 * WARP * _IN_RUNS.lane_steps
    return bool(is_long) and stage.line_count == 1 and stage.has_few_states


def count_steps(lengths: Lengths, stage: LoopStage, variant: int) -> int:
    """Those of its longest task, if it has one loop."""
    steps = lengths.largest(stage.loops[0].capacity)
    steps = min(steps, lengths.number(stage.chunks.size)) if stage.chunks else steps
    if not VARIANTS[variant].across_lanes:
        return steps
    run = VARIANTS[variant].lane_steps  # a lane composes these, and takes them again after the shuffles
    return min(steps, -(-steps // (WARP * run)) * (2 * run - 1 + _SHUFFLE_ROUNDS))
