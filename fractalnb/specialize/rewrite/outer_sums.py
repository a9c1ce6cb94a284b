"""Sums of outer products over lists, such as a weight's gradient, as one matrix product."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find, is_exact
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.analysis.axes import (
    bound_axis,
    new_axis,
    point_count,
    point_indices,
    point_number,
    starts_table,
)
from fractalnb.specialize.analysis.bounds import upper_bound
from fractalnb.specialize.analysis.contractions import SMALLEST_SIDE, Contraction, unwidened
from fractalnb.specialize.analysis.dependence import indices_of, recurrences, sources
from fractalnb.specialize.analysis.groups import members_of
from fractalnb.specialize.analysis.operands import is_half, is_zero
from fractalnb.specialize.rewrite.fuse import ALWAYS_LIVE, drop_dead
from fractalnb.specialize.rewrite.reindex import substituted

_MOST_TERMS = 8
_TILE = 128 * 256
_TASKS = 264  # enough to fill a GPU; chunks make up what the tiles lack
_SHORTEST_CHUNK = 512
_UNPLANNED_CHUNKS = 16  # the most, for a list whose length follows from data and has no bound


def as_outer_sum(definition: Definition) -> Contraction | None:
    """What `join_outer_products` has made. `left` runs along its last axis but one, and `right` along its last."""
    body = definition.body
    if definition.kind != "outer" or body.operation != "reduce":
        return None
    term = body.operands[0].operands[0] if body.operands[0].operation == "cast" else body.operands[0]
    return Contraction(term.operands[0], term.operands[1], body.detail[1], body.operands[1])


@dataclass(frozen=True)
class _Term:
    loops: tuple[tuple[Axis, Expression], ...] = ()  # and their counts
    guards: tuple[Expression, ...] = ()
    factors: tuple[Expression, ...] = ()


class _NoProduct(Exception):
    pass


def join_outer_products(nest: Nest, among: Sequence[Definition] | None = None) -> None:
    """Turn a sum of outer products over any nest of lists into one product, whose depth is all their elements.

    The depth is cut into a few chunks (split-K), so that a small result still gives every processor a task.

    Before:
        multiply[x_index, line, column] = xs[x_index, line] * ds[x_index, column]
        dw[line, column] = sum(k < minimum(xs_length, ds_length): multiply[k, line, column])

    After:
        outer dw_chunks[chunk, line, column] = sum(k < ...: xs[k + ..., line] * ds[k + ..., column])
        dw[line, column] = sum(k < ...: dw_chunks[k, line, column])
    """
    cycles, count = recurrences(nest.definitions), len(nest.definitions)
    readers = Counter(source for each in nest.definitions for source in sources(each))

    def is_own(each: Definition) -> bool:
        return readers[each] == 1 and each.kind == "plain" and each not in cycles

    for definition in (among or nest.definitions)[::-1]:  # the outermost sum has the first choice
        sides = [axis.size or 0 for axis in definition.axes if axis.kind == "leaf"][-2:]
        if len(sides) < 2 or min(sides) < SMALLEST_SIDE or definition.body.operation != "reduce":
            continue
        plain = all(axis.capacity is axis.length for axis in definition.axes) and not definition.staged
        if not plain or definition.kind == "outer" or definition in cycles or _is_unread(definition, readers):
            continue
        try:
            terms = _Expander(definition.axes[-2], definition.axes[-1], is_own).expand(definition.body, _Term())
        except _NoProduct:
            continue
        terms = [_over_room(nest, _over_places(nest, definition, term)) for term in terms]
        if not all(count.planned for term in terms if len(term.loops) > 1 for _, count in term.loops):
            what = "this sum of outer products is computed element by element, not in tiles"
            nest.refuse(definition.location, f"{what}: the length of its list follows from data")
        elif 0 < len(terms) <= _MOST_TERMS:
            parts, unread = [_define(nest, definition, term) for term in terms], sources(definition)
            total = functools.reduce(functools.partial(algebra.pointwise, "add"), parts)
            definition.body = algebra.cast(total, definition.dtype)
            chunks = [each for each in sources(definition) if not readers[each]]
            readers.update(source for each in (definition, *chunks) for source in sources(each))
            while unread:
                readers[source := unread.pop()] -= 1
                unread += sources(source) if _is_unread(source, readers) else ()
    if len(nest.definitions) > count:
        drop_dead(nest)


def _over_places(nest: Nest, reader: Definition, term: _Term) -> _Term:
    """A loop over groups around one over their members is one loop over the list that they came from."""
    if len(term.loops) != 2:
        return term
    (group, count), (member, length) = term.loops
    members = members_of(nest, length)
    if not members or members.group is not group:
        return term
    found = members.total(nest, count)
    total = Definition("member_count", closure(found.axes), found, reader.location, "materialized")
    total.limits, total.bound = (0, members.capacity.high), members.capacity
    nest.definitions.insert(nest.definitions.index(reader), total)
    place = bound_axis(nest, algebra.read_in_place(total))
    indices = {group: members.owner(algebra.at(place)), member: members.rank(algebra.at(place))}
    factors = tuple(substituted(nest, factor, indices) for factor in term.factors)
    return _Term(((place, algebra.read_in_place(total)),), (), factors)


def _over_room(nest: Nest, term: _Term) -> _Term:
    """Where each row takes its own number of steps, go through all that it has room for, with zeros past its end."""
    stored = (indices_of(read) for read in find("read", *term.factors) if isinstance(read.detail, Definition))
    steps = {x for each in stored for axis, index in each.items() if axis.kind == "sequential" for x in index.axes}
    place = max((number for number, (_, count) in enumerate(term.loops) if not count.planned), default=0)
    if not place:
        return term
    (axis, count), inner = term.loops[place], term.loops[place + 1 :]
    if axis not in steps or any(axis in own.axes for _, own in inner) or (room := upper_bound(count)) is None:
        return term
    taken = algebra.less(algebra.at(step := bound_axis(nest, room)), count)
    moved = (algebra.substitute(factor, {axis: algebra.at(step)}) for factor in term.factors)
    factors = tuple(algebra.choose(taken, factor, algebra.constant(0, factor.dtype)) for factor in moved)
    return _Term((*term.loops[:place], (step, room), *inner), (), factors)


def _is_unread(definition: Definition, readers: Counter[Definition]) -> bool:
    return not readers[definition] and definition.kind not in ALWAYS_LIVE


@dataclass(frozen=True)
class _Expander:
    line: Axis
    column: Axis
    is_own: Callable[[Definition], bool]  # whether nobody else reads it

    def expand(self, part: Expression, term: _Term) -> list[_Term]:
        operation, operands = part.operation, part.operands
        if is_zero(part):
            return []
        if operation == "reduce" and part.detail[0] == "sum":
            return self.expand(operands[0], self._inside(term, part.detail[1], operands[1]))
        if operation == "dot":
            return [self._product(a, b, self._inside(term, axis, axis.length)) for a, b, axis in algebra.pairs(part)]
        if operation == "pointwise" and part.detail == "multiply":
            return [self._product(operands[0], operands[1], term)]
        if operation == "pointwise" and part.detail == "add":
            return self.expand(operands[0], term) + self.expand(operands[1], term)
        if operation == "cast" and not (part.detail or is_exact(operands[0].dtype)):
            return self.expand(operands[0], term)
        if operation == "choose" and not operands[0].axes >= {self.line, self.column}:
            sides = zip(operands[1:], (operands[0], algebra.negate(operands[0])), strict=True)
            return [x for side, guard in sides for x in self.expand(side, replace(term, guards=(*term.guards, guard)))]
        # An equation that is the same all along a loop would be computed again at each of its steps.
        own = operation == "read" and isinstance(part.detail, Definition) and self.is_own(part.detail)
        if own and all(axis in part.axes for axis, _ in term.loops):
            return self.expand(algebra.substitute(part.detail.body, indices_of(part)), term)
        raise _NoProduct

    def _inside(self, term: _Term, axis: Axis, count: Expression) -> _Term:
        if any(each.kind == "leaf" for each in count.axes):
            raise _NoProduct
        return replace(term, loops=(*term.loops, (axis, count)))

    def _product(self, first: Expression, second: Expression, term: _Term) -> _Term:
        if is_half(unwidened(first)) and unwidened(first).dtype == unwidened(second).dtype:
            first, second = unwidened(first), unwidened(second)
        left, right = (first, second) if self.column in second.axes else (second, first)
        if self.column in left.axes or self.line in right.axes or is_exact(left.dtype):
            raise _NoProduct
        # A left operand that runs along the depth belongs to an ordinary product, which has better ways.
        along = [read for read in find("read", left) if self.line in read.axes]
        if not along or self.column not in right.axes or any(self.line not in read.operands[-1].axes for read in along):
            raise _NoProduct
        zero = algebra.constant(0, left.dtype)
        for guard in reversed(term.guards):
            left = left if self.column in guard.axes else algebra.choose(guard, left, zero)
            right = right if self.line in guard.axes else algebra.choose(guard, right, zero)
        return replace(term, factors=(left, right))


def _define(nest: Nest, reader: Definition, term: _Term) -> Expression:
    """Give the term's chunks an equation, and return their sum."""
    lists = tuple(axis for axis in reader.axes if axis.kind != "leaf")
    leaves, wide = reader.axes[len(lists) :], in_registers(term.factors[0].dtype)
    is_planned = all(count.planned for _, count in term.loops)
    axes, first, count = _nest_of(nest, term.loops) if is_planned else ((), algebra.ZERO, term.loops[0][1])
    tiles = -(-(leaves[-2].size or 0) * (leaves[-1].size or 0) // _TILE)
    wanted = algebra.quotient(max(_TASKS // tiles, 1), algebra.maximum(point_count(lists), 1))
    longest = upper_bound(count)
    most = _UNPLANNED_CHUNKS if longest is None else algebra.quotient(longest, _SHORTEST_CHUNK)
    chunks = algebra.maximum(algebra.minimum(wanted, most), 1)
    chunk, size = new_axis(nest, "chunk", "parallel", chunks), algebra.add(algebra.quotient(count, chunks), 1)
    start = algebra.multiply(algebra.at(chunk), size)
    terms = algebra.maximum(algebra.minimum(size, algebra.subtract(count, start)), 0)
    depth, other = bound_axis(nest, terms), bound_axis(nest, chunks)
    number = algebra.add(first, start, algebra.at(depth))
    indices = point_indices(axes, number)[-len(term.loops) :] if is_planned else [number]
    moved = dict(zip((axis for axis, _ in term.loops), indices, strict=True))
    factors = [algebra.substitute(factor, moved) for factor in term.factors]
    for source in (read.detail for read in find("read", *factors)):
        if isinstance(source, Definition) and source.kind == "plain":
            source.kind = "materialized"  # many tiles read each element
    body = algebra.reduce("sum", depth, algebra.cast(algebra.pointwise("multiply", *factors), wide), terms)
    partial = Definition(f"{reader.name}_chunks", (*lists, chunk, *leaves), body, reader.location, "outer")
    nest.definitions.insert(nest.definitions.index(reader), partial)
    read = algebra.read(partial, map(algebra.at, (*lists, other, *leaves)))
    return algebra.cast(algebra.reduce("sum", other, read, chunks), in_registers(reader.dtype))


def _nest_of(nest: Nest, loops: Sequence[tuple[Axis, Expression]]) -> tuple[tuple[Axis, ...], Expression, Expression]:
    """The loops as axes, after those that their counts depend on; the number of their first point; and how many."""
    renamed: dict[Axis, Expression] = {}
    for axis, count in loops:
        length = algebra.maximum(algebra.substitute(count, renamed), 0)
        renamed[axis] = algebra.at(new_axis(nest, "term", "parallel", length))
    axes = closure(index.detail for index in renamed.values())
    outer = axes[: -len(loops)]
    number = point_number(outer, {axis: algebra.at(axis) for axis in outer})
    ends = [number, algebra.add(number, 1)]
    for level in range(len(outer), len(axes)):
        length, table = axes[level].length, starts_table(axes[: level + 1])
        ends = [algebra.lookup(table, end) if length.axes else algebra.multiply(end, length) for end in ends]
    return axes, ends[0], algebra.maximum(algebra.subtract(ends[1], ends[0]), 0)
