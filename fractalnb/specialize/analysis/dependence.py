"""Which equations read which, and at what distance."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition, StagedLoop
from fractalnb.ir.stage import Stage

T = TypeVar("T")


def reads(definition: Definition) -> list[Expression]:
    """Its reads of other equations or of itself, those in the lengths of its axes included."""
    roots = [definition.body]
    for axis in () if definition.holds else definition.axes:  # a stack takes only its layout from its axes
        roots.append(axis.length)
        if axis.stop:
            before = {axis: algebra.subtract(algebra.at(axis), 1)}
            roots.append(algebra.substitute(algebra.read_in_place(axis.stop.definition), before))
    roots += map(algebra.read_in_place, definition.follows)
    return list(_reads(*roots))


@functools.lru_cache(maxsize=1 << 15)
def _reads(*roots: Expression) -> list[Expression]:
    """Every pass asks for these, and most equations have not changed since the last one did."""
    return [read for read in find("read", *roots) if isinstance(read.detail, Definition)]


def stage_reads(stage: Stage) -> list[Expression]:
    return list(dict.fromkeys(read for each in (*stage.definitions, *stage.repeated) for read in reads(each)))


def sources(definition: Definition) -> list[Definition]:
    return list(dict.fromkeys(read.detail for read in reads(definition)))


def sources_by_task(definitions: Sequence[Definition]) -> Callable[[Definition], list[Definition]]:
    """`sources`, and the other equations of the same staged chain, since one task computes them all."""
    chains: dict[StagedLoop | None, list[Definition]] = {}
    for each in definitions:
        chains.setdefault(each.staged, []).append(each)
    return lambda each: [*sources(each), *(chains[each.staged] if each.staged else ())]


def indices_of(read: Expression) -> dict[Axis, Expression]:
    return dict(zip(read.detail.axes, read.operands, strict=True))


def distance(axis: Axis, index: Expression) -> int | None:
    """How many steps back along `axis` the index is, if that is the same everywhere."""
    terms, offset = algebra.linear_form(index)
    return -offset if terms == {algebra.at(axis): 1} else None


def is_last_step(axis: Axis, indices: Mapping[Axis, Expression]) -> bool:
    length = axis.stop.count if axis.stop else axis.length
    return indices[axis] is algebra.subtract(algebra.substitute(length, indices), 1)


def distances(read: Expression) -> dict[Axis, int | None]:
    """The dependence distance vector, over the sequential axes of what is read."""
    return {axis: distance(axis, index) for axis, index in indices_of(read).items() if axis.kind == "sequential"}


def carrier(read: Expression) -> Axis | None:
    """The loop, among those that the reader is in, of which it reads an earlier step."""
    axis, steps = next(((axis, steps) for axis, steps in distances(read).items() if steps != 0), (None, None))
    return axis if steps is not None and steps > 0 else None


def is_carried(read: Expression) -> bool:
    return carrier(read) is not None


def leaves_the_step(read: Expression, members: Iterable[Definition], cycles: Mapping[Definition, int]) -> bool:
    """Whether it goes back to an earlier step of all of `members`. One of an inner loop is still within theirs."""
    axis, cycle = carrier(read), cycles.get(read.detail)
    return cycle is not None and all(axis in each.axes and cycles.get(each) == cycle for each in members)


def is_in_place(read: Expression, ignoring: Callable[[Axis], bool] = lambda _: False) -> bool:
    return all(index is algebra.at(axis) or ignoring(axis) for axis, index in indices_of(read).items())


def reachable(starts: Iterable[T], edges: Callable[[T], Iterable[T]]) -> set[T]:
    found: set[T] = set()
    pending = list(starts)
    while pending:
        item = pending.pop()
        if item not in found:
            found.add(item)
            pending += edges(item)
    return found


def components(items: Sequence[T], edges: Callable[[T], Iterable[T]]) -> list[list[T]]:
    """The strongly connected components, each after those that it has edges to. (Kosaraju's algorithm.)"""
    forward = {item: list(edges(item)) for item in items}
    backward: dict[T, list[T]] = {item: [] for item in items}
    for item, targets in forward.items():
        for target in targets:
            backward[target].append(item)
    finished: list[T] = []
    seen: set[T] = set()
    for root in reversed(items):
        path = [] if root in seen else [(root, iter(backward[root]))]
        seen.add(root)
        while path:
            following = next((other for other in path[-1][1] if other not in seen), None)
            if following is None:
                finished.append(path.pop()[0])
            else:
                seen.add(following)
                path.append((following, iter(backward[following])))
    place = {item: number for number, item in enumerate(items)}
    unplaced, found = set(items), []

    def unplaced_targets(item: T) -> list[T]:
        return [other for other in forward[item] if other in unplaced]

    for root in reversed(finished):
        if root in unplaced:
            members = reachable([root], unplaced_targets)
            unplaced -= members
            found.append(sorted(members, key=place.__getitem__))
    return found


def wavefront_neighbours(definitions: Sequence[Definition]) -> dict[Definition, list[Definition]]:
    """Further edges, which put the equations of one wavefront on one cycle."""
    members: dict[Axis, list[Definition]] = {}
    for each in definitions:
        if each.wavefront:
            members.setdefault(each.wavefront, []).append(each)
    return {each: [own[place - 1]] for own in members.values() for place, each in enumerate(own)}


def recurrences(definitions: Sequence[Definition]) -> dict[Definition, int]:
    """A number for each equation on a cycle, shared by all those of one recurrence."""
    joined = wavefront_neighbours(definitions)
    return {
        member: number
        for number, members in enumerate(components(definitions, lambda each: [*sources(each), *joined.get(each, ())]))
        if len(members) > 1 or members[0] in sources(members[0])
        for member in members
    }


def awaits_later_steps(
    members: Collection[Definition],
    cycles: Mapping[Definition, int],
    reads_of_stage: Callable[[Definition], Iterable[Expression]],
) -> bool:
    """Whether `members`, as one stage, would need later steps of their own, as by way of a sum over their loop."""
    first, *others = members
    if first not in cycles:
        return False
    loops = [axis for axis in first.axes if axis.kind == "sequential" and all(axis in each.axes for each in others)]

    def needs(level: int, found: tuple[Definition, bool]) -> Iterator[tuple[Definition, bool]]:
        """Within one step of the outer loops; and whether any step of the loop at `level` may be meant."""
        for read in reads_of_stage(found[0]):
            steps = [distances(read).get(axis, 0) for axis in loops[: level + 1]]
            if cycles.get(read.detail) == cycles[first] and not any(steps[:-1]):
                yield read.detail, found[1] or steps[-1] is None

    starts = [(member, False) for member in members]
    ends = (end for level in range(len(loops)) for end in reachable(starts, functools.partial(needs, level)))
    return any(any_step and definition in members for definition, any_step in ends)
