"""Storing the elements of groups end to end, where each group would otherwise need room for all of them."""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.groups import Members, members_of
from fractalnb.specialize.rewrite.fuse import drop_dead
from fractalnb.specialize.rewrite.reindex import substituted


@dataclass(frozen=True)
class _Flat:
    """One axis, `place`, for the axes of the groups and of each one's `member`s."""

    members: Members
    member: Axis
    place: Axis

    @property
    def group(self) -> Axis:
        return self.members.group

    def fits(self, definition: Definition) -> bool:
        """Whether no other axis of it depends on the group or the member, and no loop runs inside a group."""
        others = [axis for axis in definition.axes if axis not in (self.group, self.member)]
        inner_loop = any(axis.kind == "sequential" and axis.number > self.group.number for axis in others)
        return not inner_loop and {self.group, self.member}.isdisjoint(closure(others))


def flatten_groups(nest: Nest) -> None:
    """Give one axis to an equation over groups and their members: that of the sorted list which they are parts of.

    Before:
        exp[ys_index, x_index] = exp(xs[order[first[ys_index] + x_index]])

    After:
        exp[place.2] = exp(xs[order[place.2]])
    """
    if not nest.groups:
        return
    flats: dict[Axis, _Flat | None] = {}
    # No pass rewrites the length of an axis.
    lengths = (axis.length for each in nest.definitions for axis in each.axes)
    fixed = {read.detail for read in find("read", *lengths)}
    moved: dict[Definition, tuple[_Flat, tuple[Axis, ...]]] = {}
    for definition in list(nest.definitions):
        if definition in fixed or definition.kind not in ("plain", "materialized", "alarm") or definition.scatters:
            continue
        for axis in () if definition.staged else definition.axes[::-1]:
            flat = flats[axis] = flats[axis] if axis in flats else _flat(nest, definition, axis)
            if flat and flat.fits(definition):
                moved[definition] = flat, definition.axes
                break

    def redirected(part: Expression) -> Expression:
        if part.operation != "read" or part.detail not in moved:
            return part
        flat, axes = moved[part.detail]
        indices = dict(zip(axes, part.operands, strict=True))
        first = algebra.substitute(flat.members.first(algebra.at(flat.group)), indices)
        indices[flat.place] = algebra.add(first, indices[flat.member])
        return algebra.read(part.detail, [indices[axis] for axis in part.detail.axes])

    for definition, (flat, axes) in moved.items():
        definition.axes = closure([flat.place, *(axis for axis in axes if axis not in (flat.group, flat.member))])
    for definition in nest.definitions if moved else ():
        definition.body = algebra.rewrite(definition.body, redirected, nest.labels)
    for definition, (flat, _) in moved.items():
        place = algebra.at(flat.place)
        indices = {flat.group: flat.members.owner(place), flat.member: flat.members.rank(place)}
        definition.body = substituted(nest, definition.body, indices)
    drop_dead(nest)


def _flat(nest: Nest, reader: Definition, member: Axis) -> _Flat | None:
    """None unless `member` runs over each group's elements, and the axis outside it over the groups."""
    members = members_of(nest, member.length)
    if not members or {member.kind, members.group.kind} != {"parallel"} or not members.capacity.planned:
        return None
    total = members.total(nest, members.group.length)
    axes = closure(member.outer - {members.group} | total.axes)
    if not set(axes) <= set(closure([member])) - {member}:
        return None
    count = Definition("member_count", axes, total, reader.location, "materialized", (0, members.capacity.high))
    nest.definitions.insert(nest.definitions.index(reader), count)
    place = Axis("place", member.number, "parallel", algebra.read_in_place(count), members.capacity)
    return _Flat(members, member, place)
