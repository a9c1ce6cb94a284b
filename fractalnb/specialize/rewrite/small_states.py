"""Scalar replacement: a state of a few numbers that feed one another becomes that many recurrences of one number."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.analysis.dependence import indices_of, is_carried, reads, recurrences
from fractalnb.specialize.analysis.loops import carrying_loops, independent_axes
from fractalnb.specialize.analysis.reductions import COMBINE
from fractalnb.specialize.rewrite.fuse import drop_dead

LARGEST_COUPLED_STATE = 4
_MOST_EQUATIONS = 24


def split_small_states(nest: Nest) -> None:
    """One thread then holds the whole state, and the algebra of parallel scans has only numbers to look at.

    Before:
        h[x_step, column] = sum(k < 2: a[column, k] * (0 if (x_step == 0) else h[x_step - 1, k])) + xs[x_step, column]

    After:
        h_0[x_step] = ((a[0, 0] * (... h_0[x_step - 1])) + (a[0, 1] * (... h_1[x_step - 1]))) + xs[x_step, 0]
        h[x_step, column] = h_0[x_step] if (column < 1) else h_1[x_step]
    """
    cycles: dict[int, list[Definition]] = defaultdict(list)
    for member, number in recurrences(nest.definitions).items():
        cycles[number].append(member)
    count = len(nest.definitions)
    for members in cycles.values():
        if inner := _small_axes(members):
            _split(nest, inner)
    if len(nest.definitions) > count:
        drop_dead(nest)


def _small_axes(members: Sequence[Definition]) -> dict[Definition, list[Axis]]:
    """For each member, the axes along which its elements meet; nothing unless those make a small state."""
    if any(
        each.staged or each.loop or (each.limits and each.kind != "plain") or find("dot", each.body) for each in members
    ):
        return {}
    if any(each.scatters for each in members):
        return {}
    independent = independent_axes(members)
    loops = carrying_loops(members, independent)
    inner = {
        each: [axis for axis in each.axes if axis not in (*loops, *(own[each] for own in independent.values()))]
        for each in members
    }
    sizes = {each: math.prod(axis.size or 0 for axis in axes) for each, axes in inner.items()}
    states = {read.detail for each in members for read in reads(each) if read.detail in inner and is_carried(read)}
    small = sum(sizes[each] for each in states) <= LARGEST_COUPLED_STATE and sum(sizes.values()) <= _MOST_EQUATIONS
    return inner if small and len(loops) == 1 and all(sizes.values()) and any(inner.values()) else {}


def _split(nest: Nest, inner: dict[Definition, list[Axis]]) -> None:
    parts: dict[Definition, dict[tuple[int, ...], Definition]] = {}
    for whole, axes in inner.items():
        kept = tuple(axis for axis in whole.axes if axis not in axes)
        parts[whole] = {
            place: Definition("_".join([whole.name, *map(str, place)]), kept, whole.body, whole.location)
            for place in itertools.product(*(range(axis.size or 0) for axis in axes))
        }

    def unrolled(part: Expression) -> Expression:
        if part.operation != "reduce" or not any(read.detail in inner for read in find("read", part)):
            return part
        (kind, axis), (body, count) = part.detail, part.operands
        if kind == "search" or not algebra.is_constant(count) or not 0 < count.detail <= _MOST_EQUATIONS:
            return part
        body = algebra.cast(body, in_registers(body.dtype))
        terms = (algebra.substitute(body, {axis: algebra.constant(index)}) for index in range(count.detail))
        return algebra.cast(functools.reduce(functools.partial(algebra.pointwise, COMBINE[kind]), terms), part.dtype)

    def redirected(part: Expression) -> Expression:
        if part.operation != "read" or part.detail not in inner:
            return part
        indices = indices_of(part)
        place = tuple(indices[axis].detail if algebra.is_constant(indices[axis]) else -1 for axis in inner[part.detail])
        source = parts[part.detail].get(place)
        return algebra.read(source, [indices[axis] for axis in source.axes]) if source else part

    for whole, own in parts.items():
        body = algebra.rewrite(whole.body, unrolled, nest.labels)
        for place, part in own.items():
            indices = dict(zip(inner[whole], map(algebra.constant, place), strict=True))
            part.body = algebra.rewrite(algebra.substitute(body, indices), redirected, nest.labels)
            if any(read.detail in inner for read in reads(part)):
                return  # an index is computed
    for whole, own in parts.items():
        flat = algebra.flat_index([*map(algebra.at, inner[whole])], [axis.size or 0 for axis in inner[whole]])
        *earlier, whole.body = map(algebra.read_in_place, own.values())
        for number, read in reversed(list(enumerate(earlier))):
            whole.body = algebra.choose(algebra.less(flat, number + 1), read, whole.body)
        at = nest.definitions.index(whole)
        nest.definitions[at:at] = own.values()
