"""What a nest reads, where and at what distance, and what follows from that for its loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Nest
from fractalnb.ir.skeleton import Location
from fractalnb.ir.stage import Group, Stage
from fractalnb.specialize.analysis.dependence import indices_of, is_in_place, is_last_step, reads
from fractalnb.specialize.analysis.vectors import Vector, distance_vector, sequential_axes

_MOST_REGIONS = 8


@dataclass(frozen=True)
class Dependence:
    """A read, by `stage`, of something that the same recurrence computes."""

    stage: Stage
    read: Expression
    vector: Vector  # steps back along each sequential axis of what is read; None where that varies
    location: Location | None

    @property
    def carried(self) -> bool:
        return any(steps != 0 for steps in self.vector)


@dataclass(frozen=True)
class Region:
    """The points of a nest that are at the first step of the axes in `first`, and at a later one of the others."""

    first: Mapping[Axis, bool]
    reads: list[Expression]
    constants: list[tuple[Expression, Expression]]  # a number, and the read that it stands in for


def stored_reads(stage: Stage) -> list[Expression]:
    """Its reads of equations, less those that it has in registers."""
    found = dict.fromkeys(read for definition in stage.definitions for read in reads(definition))
    return [read for read in found if not (read.detail in stage.definitions and is_in_place(read))]


def axes_of(stage: Stage) -> tuple[Axis, ...]:
    """With the loop of a chain, which only some of its equations have."""
    loops = (axis for each in stage.definitions for axis in sequential_axes(each.axes))
    return tuple(sorted({*stage.axes, *loops}, key=lambda axis: axis.number))


def dependences(nest: Nest, group: Group, stage: Stage) -> list[Dependence]:
    inside, places = set(group.definitions), nest.locations(stage.definitions)
    return [
        Dependence(stage, read, distance_vector(stage.axes, read), places.get(read, stage.definitions[0].location))
        for read in stored_reads(stage)
        if read.detail in inside and not follows_the_loop(stage, read)
    ]


def follows_the_loop(stage: Stage, read: Expression) -> bool:
    """Whether it takes the last state of a loop that its task has finished, which is no dependence between steps."""
    indices = indices_of(read) if stage.serves(read) else {}
    return any(is_last_step(axis, indices) for axis in sequential_axes(tuple(indices)) if axis not in stage.axes)


def skew(vectors: list[Vector]) -> list[int] | None:
    """The least weights of the axes for which every dependence points to a smaller weighted sum, if there are any."""
    depth = max(map(len, vectors), default=0)
    if any(None in vector for vector in vectors):
        return None
    padded = [[steps or 0 for steps in vector] + [0] * (depth - len(vector)) for vector in vectors]
    weights = [1] * depth
    for place in reversed(range(depth)):
        for vector in padded:
            if vector[place] > 0 and not any(vector[:place]):
                inner = sum(weight * steps for weight, steps in zip(weights[place + 1 :], vector[place + 1 :]))
                weights[place] = max(weights[place], -((inner - 1) // vector[place]))
    return weights


def control_regions(stage: Stage) -> tuple[list[Region], int]:
    """Some or all of the regions, and how many there are: two for each axis whose first step is special."""
    conditions = [part.operands[0] for part in find("choose", *(each.body for each in stage.definitions))]
    axes = [
        axis
        for axis in sequential_axes(stage.axes)
        if any(
            axis in condition.axes
            and any(
                algebra.is_constant(algebra.substitute(condition, _steps({axis: first}))) for first in (True, False)
            )
            for condition in conditions
        )
    ]
    choices = list(itertools.islice(itertools.product((True, False), repeat=len(axes)), _MOST_REGIONS))
    choices[-1] = (False,) * len(axes)  # most points lie in this one
    return [_region(stage, dict(zip(axes, choice, strict=True))) for choice in choices], 2 ** len(axes)


def _steps(first: Mapping[Axis, bool]) -> dict[Axis, Expression]:
    """An axis is at least 0, so one more than it stands for any later step."""
    return {axis: algebra.ZERO if at_first else algebra.add(algebra.at(axis), 1) for axis, at_first in first.items()}


def _region(stage: Stage, first: Mapping[Axis, bool]) -> Region:
    region = Region(first, [], [])
    for part, passed_over in _taken(stage, _steps(first)):
        if part.operation == "read" and not (part.detail in stage.definitions and is_in_place(part)):
            region.reads.append(part)
        elif passed_over is not None and algebra.is_constant(part):
            region.constants.extend((part, read) for read in find("read", passed_over)[:1])
    return region


def _taken(stage: Stage, steps: Mapping[Axis, Expression]) -> Iterator[tuple[Expression, Expression | None]]:
    """The parts that are evaluated at these steps, each with the other side of the choice that led to it."""
    seen = set()
    pending: list[tuple[Expression, Expression | None]] = [(each.body, None) for each in reversed(stage.definitions)]
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        yield item
        part = item[0]
        verdict = algebra.substitute(part.operands[0], steps) if part.operation == "choose" else None
        if verdict in (algebra.TRUE, algebra.FALSE):
            _, then, otherwise = part.operands
            pending.append((then, otherwise) if verdict is algebra.TRUE else (otherwise, then))
        else:
            pending += [(operand, None) for operand in reversed(part.operands)]
