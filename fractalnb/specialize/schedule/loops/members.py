"""Which equations a loop holds, and which of the loop's axes each of their own axes stands for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import flipped, new_axis, outer_leaf_axis
from fractalnb.specialize.analysis.dependence import distance, indices_of, is_carried, reads
from fractalnb.specialize.analysis.loops import OwnAxes, carrying_loops, independent_axes
from fractalnb.specialize.rewrite.reindex import substituted


@dataclass(frozen=True)
class Placement:
    """An equation's own axis for each of the loop's. If `backwards`, it counts the steps from the end."""

    own: dict[Axis, Axis]
    backwards: bool
    moved: Definition  # the same equation over the loop's axes, and then the rest of its own
    home: Expression  # the read of the original that each element of `moved` is


@dataclass(frozen=True)
class Members:
    nest: Nest
    axes: tuple[Axis, ...]  # the rows, the loops and the lines
    loops: tuple[Axis, ...]
    placed: Mapping[Definition, Placement] = field(default_factory=dict)

    @classmethod
    def of(
        cls, nest: Nest, cycle: Sequence[Definition], independent: dict[Axis, OwnAxes], loops: tuple[Axis, ...]
    ) -> Members | None:
        """A recurrence, with a task for each point of the `independent` axes."""
        if not all(axis.outer <= {*independent, *loops} for axis in loops):
            return None
        own = {outer_leaf_axis(axis) if axis.kind == "leaf" else axis: each for axis, each in independent.items()}
        own |= {axis: dict.fromkeys(cycle, axis) for axis in loops}
        empty = cls(nest, tuple(sorted(own, key=lambda axis: axis.number)), loops)
        return empty._with({each: {axis: own[axis][each] for axis in own} for each in cycle}, False)

    @property
    def rows(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.kind != "leaf" and axis not in self.loops)

    @property
    def lines(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.kind == "leaf")

    def indices(self, read: Expression) -> list[Expression]:
        """Those of the same element of the moved equation. `read` is of a member, and over the loop's axes."""
        placement, indices = self.placed[read.detail], indices_of(read)
        outer = [indices.pop(placement.own[axis]) for axis in self.axes]
        if placement.backwards:
            place = self.axes.index(self.loops[-1])
            outer[place] = flipped(self.loops[-1], outer[place])
        return [*outer, *indices.values()]

    def joined_by(self, unit: Sequence[Definition], is_recurrence: bool) -> Members | None:
        """With another recurrence, or an equation outside any, if that takes each row and step at one of its own."""
        independent = independent_axes(unit) if is_recurrence else {}
        for guest, own, backwards in self._links(unit):
            owns = {guest: own}
            if is_recurrence:
                classes = {each[guest]: each for each in independent.values()}
                classes[own[self.loops[0]]] = dict.fromkeys(unit, own[self.loops[0]])
                in_step = carrying_loops(unit, independent) == (own[self.loops[0]],) and not backwards
                if not in_step or not classes.keys() >= set(own.values()):
                    continue
                owns = {each: {axis: classes[theirs][each] for axis, theirs in own.items()} for each in unit}
            larger = self._with(owns, backwards)
            if larger and all(steps in (0, 1) for steps in larger.distances(unit)):
                return larger
        return None

    def _links(self, unit: Sequence[Definition]) -> Iterator[tuple[Definition, dict[Axis, Axis], bool]]:
        """How one of `unit` might lie in the loop, to judge by one read."""
        for guest in unit:
            for read in (read for read in reads(guest) if read.detail in self.placed):
                indices = indices_of(read)
                own = {axis: _moving_axis(indices[theirs]) for axis, theirs in self.placed[read.detail].own.items()}
                if all(axis in guest.axes for axis in own.values()):
                    found = {axis: theirs for axis, theirs in own.items() if theirs}
                    yield from ((guest, found, backwards) for backwards in (False, True))
                    break
        for read in find("read", *(each.moved.body for each in self.placed.values())):
            if read.detail in unit:
                moving = {_moving_axis(index): axis for axis, index in indices_of(read).items()}
                if all(axis in moving for axis in self.axes):
                    own_axes = {axis: moving[axis] for axis in self.axes}
                    yield from ((read.detail, own_axes, backwards) for backwards in (False, True))
                    break
        for member, placement in self.placed.items():
            if member.axes == unit[0].axes:
                yield unit[0], placement.own, placement.backwards
                break

    def _with(self, owns: Mapping[Definition, dict[Axis, Axis]], backwards: bool) -> Members | None:
        placed = dict(self.placed)
        for guest, own in owns.items():
            if (placement := self._place(guest, own, backwards)) is None:
                return None
            placed[guest] = placement
        larger = replace(self, placed=placed)
        lengths = (axis.length for each in placed for axis in each.axes)
        if any(read.detail in placed for read in find("read", *lengths)):
            return None
        return larger if all(map(larger._stays_in_its_task, larger._reads_touching(list(owns)))) else None

    def _place(self, guest: Definition, own: dict[Axis, Axis], backwards: bool) -> Placement | None:
        values = {theirs: algebra.at(axis) for axis, theirs in own.items()}
        if len(values) < len(own):
            return None
        if backwards:
            values[own[self.loops[-1]]] = flipped(self.loops[-1], algebra.at(self.loops[-1]))

        def extents(axis: Axis) -> tuple[Expression, ...]:
            return tuple(algebra.substitute(each, values) for each in (axis.length, axis.capacity))

        if any(extents(theirs) != (axis.length, axis.capacity) for axis, theirs in own.items()):
            return None
        inner = []
        for axis in (axis for axis in guest.axes if axis not in own.values()):
            kept = axis.kind != "sequential" and axis not in self.axes and extents(axis) == (axis.length, axis.capacity)
            inner.append(axis if kept else new_axis(self.nest, axis.name, "parallel", *extents(axis)))
            values[axis] = algebra.at(inner[-1])
        body = substituted(self.nest, guest.body, values)
        moved = Definition(guest.name, (*self.axes, *inner), body, guest.location, limits=guest.limits)
        return Placement(own, backwards, moved, algebra.read(guest, [values[axis] for axis in guest.axes]))

    def _reads_touching(self, unit: Sequence[Definition]) -> list[Expression]:
        """The reads among the members that one of `unit` makes, or that are of one."""
        return [
            read
            for reader, placement in self.placed.items()
            for read in find("read", placement.moved.body)
            if read.detail in self.placed and (reader in unit or read.detail in unit)
        ]

    def distances(self, unit: Sequence[Definition]) -> Iterator[int | None]:
        place = self.axes.index(self.loops[-1])
        return (distance(self.loops[-1], self.indices(read)[place]) for read in self._reads_touching(unit))

    def _stays_in_its_task(self, read: Expression) -> bool:
        indices = self.indices(read)
        others = {axis for axis, index in zip(self.axes, indices, strict=False) if index is not algebra.at(axis)}
        moved = algebra.read(self.placed[read.detail].moved, indices)
        return not others or (others <= set(self.loops) and is_carried(moved))


def _moving_axis(index: Expression) -> Axis | None:
    """The innermost axis that is a term of `index`."""
    axes = [term.detail for term in algebra.linear_form(index)[0] if term.operation == "axis"]
    return max(axes, key=lambda axis: axis.number, default=None)
