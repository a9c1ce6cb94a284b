"""The cost model of a loop stage: how many threads hold a row, and how they share small matrices."""

from __future__ import annotations

import math
from typing import NamedTuple

from fractalnb.ir.expression import Axis, find
from fractalnb.ir.nest import Definition
from fractalnb.ir.tile import COMPUTE_THREADS, WARP
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.analysis.numbers import power_above
from fractalnb.specialize.analysis.reductions import has_contiguous_results
from fractalnb.specialize.schedule.loops.step import Step
from fractalnb.specialize.schedule.rows.layout import RowLayout, Spread, stage_works
from fractalnb.specialize.schedule.rows.work import RowWork

# A kernel is compiled for the first of these that no list in a state exceeds. With None, such lists go through memory.
LONGEST_LISTS = (64, 512, 2048, None)
FILLING_THREADS = 1024  # on each processor
_SMALL_BLOCK = 128  # spreads a few thousand threads over more processors
_SHARED_BYTES = 40 << 10
_MOST_TERMS = 128  # of one reduction in a thread
_VECTOR = 4


class Variant(NamedTuple):
    """What the plan tells about one call. A kernel is compiled for each that it meets."""

    many: bool = False  # the rows fill the GPU, so throughput counts and latency does not
    longest: int | None = None
    across_lanes: bool = False  # the lanes of a warp take neighbouring steps, and scan them together
    lane_steps: int = 1  # how many steps in a row each of those lanes takes


VARIANTS = [
    *(Variant(many, longest) for many in (False, True) for longest in LONGEST_LISTS),
    Variant(across_lanes=True),
    Variant(across_lanes=True, lane_steps=4),
]


def _team_size(step: Step, variant: Variant) -> int:
    works = stage_works(step, variant.longest)
    if variant.across_lanes:
        return 1
    if step.weights:
        return min(power_above(step.weights // (32 if variant.many else 8)), COMPUTE_THREADS)
    sizes = []
    for definition, work in works.items():
        reductions = find("reduce", definition.body)
        if work.ragged:
            sizes.append(COMPUTE_THREADS)
        elif step.lines and any(has_contiguous_results(each, step.lines[-1]) for each in reductions):
            sizes.append(power_above(work.amount // 64))  # neighbouring teams read neighbours, so they stay small
        elif work.is_bounded:
            sizes.append(power_above(work.amount // 2))
        elif work.amount <= 16 * WARP:
            sizes.append(min(power_above(-(-work.amount // (16 if variant.many else 4))), WARP))
        else:
            sizes.append(power_above(work.amount // 8))
    return min(max(sizes), COMPUTE_THREADS)


class LoopLayout(RowLayout):
    stage: Step

    def __init__(self, step: Step, variant: Variant) -> None:
        team = _team_size(step, variant)
        super().__init__(step, team, _SHARED_BYTES, team if team > WARP else _SMALL_BLOCK, variant.longest)
        self.variant, self.run = variant, 1  # the neighbours along the last line that one thread takes
        if variant.many and step.lines and not any(work.extents for work in self.works.values()):
            widest = max(each.dtype.itemsize for each in step.definitions)
            self.run = math.gcd(step.lines[-1].size or 1, _VECTOR, VECTOR_BYTES // widest)

    def is_primed(self, state: Definition) -> bool:
        """Whether all of it is on the chip, so that its initial value can be put there before the first step."""
        whole = state in self.shared and not self.works[state].ragged
        return whole or state not in self.exchanged

    def _spread(self, definition: Definition, work: RowWork) -> dict[Axis, Spread]:
        """With weights, the results go to the high bits of a thread's number and their terms to the low bits.

        The weights are loaded once, so their order in memory does not count. A thread finds its own elements of any
        value of the same shape in its registers.
        """
        if not self.stage.weights:
            return super()._spread(definition, work)
        spreads, lanes = {}, self.team
        for axis in work.inner or work.bound:
            size = work.size(axis) or 1
            threads = min(power_above(size), lanes if work.inner else self.team)
            lanes, count = (lanes if work.inner else self.team) // threads, -(-size // threads)
            may_hold = count == 1 or axis is (work.inner or [axis])[-1]
            spreads[axis] = Spread("down", threads, lanes, 1, count if may_hold else 1, may_hold)
        for axis in work.bound if work.inner else ():
            size = work.size(axis) or 1
            threads = min(lanes, WARP, power_above(size))
            spreads[axis] = self._across(work, axis, threads, min(_VECTOR, power_above(size) // threads), _MOST_TERMS)
        for reduction in find("reduce", definition.body) if self.team > WARP and not work.inner else ():
            self._reserve(self.team, reduction.dtype, always=True)
        return spreads
