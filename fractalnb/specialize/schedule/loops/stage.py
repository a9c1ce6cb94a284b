"""A loop stage: a few threads take a row, or a chunk of one, and go through its steps with the state on the chip."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.ir.tile import WARP, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.addresses import address, stride_along
from fractalnb.specialize.analysis.dependence import is_in_place
from fractalnb.specialize.schedule.forming import FormedStage
from fractalnb.specialize.schedule.loops.affine import Affine, next_states
from fractalnb.specialize.schedule.loops.layout import FILLING_THREADS, VARIANTS, LoopLayout, Variant
from fractalnb.specialize.schedule.loops.step import Step
from fractalnb.specialize.schedule.rows.layout import team_tiling

_NARROW = 8  # with fewer elements in a step, neighbouring threads find no sector of memory to share


@dataclass(frozen=True)
class Chunks:
    """A task takes the steps from `first` up to `stop`, and starts from `states`. All are functions of its chunk."""

    size: Expression
    first: Expression
    stop: Expression
    states: dict[Definition, Expression]


@dataclass(eq=False, repr=False)
class LoopStage(FormedStage):
    step: Step = field(kw_only=True)
    affine: Affine | None = None
    chunks: Chunks | None = None
    why_sequential: str = ""  # if it is not affine

    def layout(self, variant: Variant) -> LoopLayout:
        return LoopLayout(self.step.without_storing(self.private), variant)

    @functools.cached_property
    def scans_across_lanes(self) -> bool:
        """Whether it can, and neighbours in memory are steps, so that a thread for each element would read apart."""
        if self.affine is None or not self._is_narrow() or any(map(self.step.inner_axes, self.affine.forms)):
            return False
        if any(each.reduces for each in next_states(self.step).values()):  # which each lane would compute again
            return False
        layout = self.layout(Variant(across_lanes=True))
        return not layout.exchanged and all(
            work.amount <= 2 * _NARROW and not work.ragged for work in layout.works.values()
        )

    @property
    def has_few_states(self) -> bool:
        return self.affine is not None and len(self.affine.forms) <= 2

    def _is_narrow(self) -> bool:
        if self.line_count < _NARROW:
            return True
        loop, line = self.loops[0], self.lines[-1]
        reads = set(find("read", *(each.body for each in self.step.definitions))) - self.step.served
        strides = [stride_along(address(read), loop) for read in reads if {loop, line} <= read.axes]
        return bool(strides) and all(found and abs(found[0][0]) == 1 for found in strides)

    def may_roll(self, definition: Definition, axis: Axis) -> bool:
        """Whether the task itself has no use for more than two steps of it along that axis."""
        (copy,) = (each for each in self.step.definitions if each.overwrites and each.overwrites.detail is definition)
        assert copy.overwrites is not None
        index = copy.overwrites.operands[definition.axes.index(axis)]
        if index.operation != "axis" or index.detail not in self.loops:
            return False
        reads = [read for read in self.step.served if read.detail is copy]
        if self.chunks:  # which would all use the same two places
            return all(is_in_place(read, self.loops.__contains__) for read in reads)
        return len(self.loops) > 1 or all(self.step.steps_back(read) is not None for read in reads)

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        layout = self.layout(VARIANTS[rows_class])
        team = WARP if layout.variant.across_lanes else layout.team
        if layout.variant.across_lanes:
            description = f"a warp scans {WARP * layout.variant.lane_steps} steps at a time"
        elif team > 1:
            description = f"{team} threads hold each row" + " and its weights" * bool(self.step.weights)
        else:
            description = f"a thread for each {f'{layout.run} elements' if layout.run > 1 else 'element'}"
        own = (each for each in self.step.definitions if each.overwrites and each not in layout.buffered)
        if unstored := [each.name for each in own]:
            description += f"; kept on the chip: {', '.join(unstored)}"
        tiling = team_tiling(self.line_count // layout.run, team, description, layout.shared_bytes)
        multiplies = bool(find("dot", *(each.body for each in self.definitions)))
        if layout.variant.across_lanes and self.has_few_states:
            tiling = replace(tiling, resident=FILLING_THREADS // layout.threads)  # so that all the chunks run at once
        return replace(tiling, rows=layout.threads, width=layout.run, variant=rows_class, multiplies=multiplies)
