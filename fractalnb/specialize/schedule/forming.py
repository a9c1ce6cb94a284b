"""Forming stages: passes that claim several equations for one task to go through, before the rest are cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.program import Type
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.skeleton import Statement
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.dependence import (
    awaits_later_steps,
    distance,
    indices_of,
    leaves_the_step,
    reachable,
    reads,
    recurrences,
)
from fractalnb.specialize.analysis.order import Order
from fractalnb.specialize.analysis.sections import find_sections


class Unfit(Exception):
    """One task cannot go through these derived loops, so they must be compiled as the user's loops are.

    The compiler then starts again, so a pass names all such loops at once.
    """

    def __init__(self, reasons: dict[Statement[Type], str]) -> None:
        super().__init__(*reasons.values())
        self.reasons = reasons


@dataclass(eq=False, repr=False)
class FormedStage(Stage, ABC):
    """A stage that comes with its own mapping of axes and its own tiling. Nothing is merged into it.

    Each equation has the stage's axes, and may have more of its own.
    """

    served: frozenset[Expression] = frozenset()  # the reads of its equations that the task orders by itself
    private: frozenset[Definition] = frozenset()  # those with no other reads; a kernel need not store them

    @property
    def axes(self) -> tuple[Axis, ...]:
        axes = *self.points, *self.rows, *self.loops, *self.lines, *filter(None, [self.column])
        return tuple(sorted(axes, key=lambda axis: axis.number))

    def serves(self, read: Expression) -> bool:
        return read in self.served

    def steps_back(self, read: Expression) -> int | None:
        """0 or 1, if a read that it serves is of this step of its innermost loop or the one just before."""
        indices = indices_of(read)
        *outer, last = [0, *(distance(axis, indices[axis]) for axis in self.loops)]
        return last if last in (0, 1) and all(steps == 0 for steps in outer) else None

    @abstractmethod
    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling: ...


class Forming:
    """The stages formed so far, and what a pass needs to know to form another."""

    def __init__(self, nest: Nest, schedule: Schedule, target: Target) -> None:
        self.nest, self.schedule, self.target = nest, schedule, target
        # An equation that scatters is a stage by itself.
        self.stage_of: dict[Definition, Stage] = {each: Stage([each]) for each in nest.definitions if each.scatters}
        self.repeated_reads: list[Expression] = []  # those of the equations that some stage computes again
        self.survey()

    def survey(self) -> None:
        """Look at the equations, which a pass may have added to."""
        nest = self.nest
        self.cycles, self.sections = recurrences(nest.definitions), find_sections(nest)
        self.reads = {definition: reads(definition) for definition in nest.definitions}
        self.readers: dict[Definition, dict[Definition, None]] = defaultdict(dict)
        for reader, found in self.reads.items():
            for read in found:
                self.readers[read.detail][reader] = None
        self.order = Order(nest.definitions)
        for stage in self.stages:
            self.order.unite(stage.definitions)

    @property
    def stages(self) -> list[FormedStage]:
        return [stage for stage in dict.fromkeys(self.stage_of.values()) if isinstance(stage, FormedStage)]

    def may_share_a_stage(self, first: Definition, second: Definition) -> bool:
        return "external" not in (first.kind, second.kind) and self.sections[first] == self.sections[second]

    def recurrence(self, member: Definition) -> list[Definition]:
        """The equations on a cycle with `member`, itself included; none if it is on no cycle."""
        return [other for other, number in self.cycles.items() if number == self.cycles.get(member)]

    def passes_through_others(self, members: Collection[Definition]) -> bool:
        """Whether `members` need an equation outside them that needs one of them, in the same step or a later one."""
        places = self.order.places
        first = min(places[each] for each in members)

        def needs(definition: Definition) -> Iterator[Definition]:
            for read in self.stage_reads(definition):
                if places[read.detail] >= first and not leaves_the_step(read, members, self.cycles):
                    yield read.detail

        others = [source for member in members for source in needs(member) if source not in members]
        if self.cycles.keys().isdisjoint(members) and self.order.surely_needs(others, members):
            return True
        within_a_step = not reachable(others, needs).isdisjoint(members)
        return within_a_step or awaits_later_steps(members, self.cycles, self.stage_reads)

    def stage_reads(self, definition: Definition) -> list[Expression]:
        together = self.stage_of[definition].definitions if definition in self.stage_of else [definition]
        return [read for each in together for read in self.reads[each]]

    def reads_among(self, members: Collection[Definition]) -> frozenset[Expression]:
        return frozenset(read for each in members for read in self.reads[each] if read.detail in members)

    def claim(self, stage: FormedStage) -> None:
        """Take the stage's equations, which its pass may have rewritten, and mark the private ones."""
        for member in stage.definitions:
            self.stage_of[member], self.reads[member] = stage, reads(member)
        self.order.unite(stage.definitions)
        self.repeated_reads += [read for each in stage.repeated for read in self.reads[each]]

        def is_private(member: Definition) -> bool:
            if any(read.detail is member for read in self.repeated_reads):
                return False
            return member.kind in ("plain", "materialized") and all(
                self.stage_of.get(reader) is stage and stage.serves(read)
                for reader in self.readers[member]
                for read in self.reads[reader]
                if read.detail is member
            )

        stage.private = frozenset(filter(is_private, stage.definitions))


def in_order(members: Sequence[Definition], needs: Sequence[tuple[Definition, Expression]]) -> list[Definition]:
    """`members`, each after those that it reads by one of `needs`."""
    ordered: dict[Definition, None] = {}

    def place(member: Definition) -> None:
        if member not in ordered:
            for source in (read.detail for reader, read in needs if reader is member):
                place(source)
            ordered[member] = None

    for member in members:
        place(member)
    return list(ordered)
