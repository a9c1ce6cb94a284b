"""Joining recurrences that follow each other token by token, so that they run as one wavefront."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find, is_exact
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import flipped, new_axis
from fractalnb.specialize.analysis.dependence import (
    carrier,
    components,
    indices_of,
    reachable,
    reads,
    recurrences,
    sources,
)
from fractalnb.specialize.analysis.sections import find_sections
from fractalnb.specialize.rewrite.reindex import rename_axes, substituted

# Each recurrence adds its stages to one kernel, whose code and whose parameters must stay of a moderate size.
_MOST_RECURRENCES = 8

_Unit = Sequence[Definition]  # a recurrence, or one equation outside any


def join_recurrences(nest: Nest) -> None:
    """Give one loop to recurrences of products of which each reads the one before it at its own step, as layers do.

    Unlike the layers of a `fold`, they may differ in their cells and their widths.

    Before:
        h[x_step, column] = tanh(... h[x_step - 1, k]), u[k, column])))
        g[h_step, column] = sigmoid(... h[h_step, k], w[k, column])) + ... g[h_step - 1, k]), v[k, column])))

    After:
        g[x_step, column] = sigmoid(... h[x_step, k], w[k, column])) + ... g[x_step - 1, k]), v[k, column])))
    """
    cycles = recurrences(nest.definitions)
    if len({number for each, number in cycles.items() if find("dot", each.body)}) < 2:
        return
    units, sections = components(nest.definitions, sources), find_sections(nest)
    refusals: dict[Definition, str] = {}
    last_reader = {source: place for place, unit in enumerate(units) for each in unit for source in sources(each)}
    for place, first in enumerate(units):
        if first[0] not in cycles or first[0].wavefront or not (axes := _token_axes(first)):
            continue
        chain = _Chain(axes, {each: _Placement(dict(zip(axes, axes))) for each in first}, [first])
        end = max(last_reader.get(each, 0) for each in first)
        for later, unit in enumerate(units[place + 1 :], place + 1):
            if later > end:  # nothing more reads the chain, so nothing more can join it
                break
            joins = not unit[0].wavefront and sections[unit[0]] == sections[first[0]]
            if reason := chain.visit(unit, unit[0] in cycles, joins):
                refusals.setdefault(unit[0], reason)
            if unit[0] in chain.placed:
                end = max(end, *(last_reader.get(each, 0) for each in unit))
        if len(chain.recurrences) > 1:
            chain.join(nest)
    for first_equation, reason in refusals.items():
        nest.refuse(first_equation.location, f"this loop starts only once the one before it has ended: {reason}")


def _token_axes(members: _Unit) -> tuple[Axis, ...]:
    """The rows and then the innermost loop that all of a recurrence of products has, if it is such a one."""
    shared = [axis for axis in members[0].axes if axis.kind != "leaf" and all(axis in each.axes for each in members)]
    carriers = {carrier(read) for each in members for read in reads(each) if read.detail in members}
    if not shared or shared[-1] not in carriers or not find("dot", *(each.body for each in members)):
        return ()
    axes = *(axis for axis in shared if axis.kind == "parallel"), shared[-1]
    plain = all(axis.length is axis.capacity and axis.outer <= set(axes) for axis in axes)
    return axes if plain and all(map(is_movable, members)) else ()


def is_movable(definition: Definition) -> bool:
    """A stored integer may be the length of an axis, which no pass rewrites."""
    stored = (
        definition.kind == "materialized"
        and not is_exact(definition.dtype)
        and not (definition.staged or definition.scatters)
    )
    return definition.kind == "plain" or stored


@dataclass
class _Placement:
    """An equation's own axis for each of the first recurrence's. If `backwards`, it counts the steps from the end."""

    axes: dict[Axis, Axis]
    backwards: bool = False


@dataclass
class _Chain:
    axes: tuple[Axis, ...]
    placed: dict[Definition, _Placement]
    recurrences: list[_Unit]
    behind: set[Definition] = field(default_factory=set)  # they need more of the chain than their own step

    def visit(self, unit: _Unit, is_recurrence: bool, may_join: bool) -> str:
        """Take it in if it fits. Gives the reason if a layer stays out, though it needs only its own step."""
        found = [
            read for each in unit for read in reads(each) if read.detail in self.placed or read.detail in self.behind
        ]
        if not found:
            return ""
        first, *others = [None if read.detail in self.behind else self._placement(read) for read in found]
        fits = may_join and first is not None and all(other == first for other in others)
        if first and fits and is_recurrence:
            fits = not first.backwards and _token_axes(unit) == tuple(first.axes.values())
            if fits and len(self.recurrences) == _MOST_RECURRENCES:
                self.behind.update(unit)
                return f"only {_MOST_RECURRENCES} layers that differ in their cells or widths run as one wavefront"
        elif first and fits:
            own = set(first.axes.values())
            fits = is_movable(unit[0]) and own == {axis for axis in unit[0].axes if axis.kind != "leaf"}
            # What it reads of all the steps, as a sum over them does, has no axis of its own here.
            fits = fits and unit[0].kind != "outer"
        if not (first and fits):
            self.behind.update(unit)
            return ""
        self.placed |= dict.fromkeys(unit, first)
        self.recurrences += [unit] * is_recurrence
        return ""

    def _placement(self, read: Expression) -> _Placement | None:
        """The reader's, if it takes each row and step of the chain at one of its own."""
        source, indices = self.placed[read.detail], indices_of(read)
        found, backwards = {}, source.backwards
        for axis, theirs in source.axes.items():
            index = indices[theirs]
            own = max(index.axes, key=lambda each: each.number, default=None)
            if own is None or own.kind not in ("parallel", "sequential") or own.length is not own.capacity:
                return None
            if axis is self.axes[-1] and index is flipped(own, algebra.at(own)):
                backwards = not backwards
            elif index is not algebra.at(own):
                return None
            if algebra.substitute(theirs.length, indices) is not own.length:
                return None
            found[axis] = own
        return _Placement(found, backwards)

    def join(self, nest: Nest) -> None:
        """Move the recurrences, and what lies between them, onto the first one's rows and one new loop."""
        members = [each for unit in self.recurrences for each in unit]
        between = reachable(members, lambda each: [source for source in sources(each) if source in self.placed])
        loop = new_axis(nest, self.axes[-1].name, "sequential", self.axes[-1].length)
        shared, changes = dict(zip(self.axes, (*self.axes[:-1], loop), strict=True)), {}
        for definition in (each for each in nest.definitions if each in between):
            placement = self.placed[definition]
            if placement.backwards:
                _reverse(nest, definition, placement.axes[self.axes[-1]])
            changes[definition] = {own: shared[axis] for axis, own in placement.axes.items()}
            definition.wavefront = loop
        rename_axes(nest, changes)
        # With only two steps of it kept, a layer would have to wait for the one that reads it.
        for unit in self.recurrences:
            for source in (
                source for each in between if each not in unit for source in sources(each) if source in unit
            ):
                if sum(axis.kind == "sequential" for axis in source.axes) == 1:
                    source.kind, source.is_compared = "materialized", False


def _reverse(nest: Nest, definition: Definition, axis: Axis) -> None:
    """Store it from the end of `axis` to the start."""
    turned, place = flipped(axis, algebra.at(axis)), definition.axes.index(axis)
    definition.body = substituted(nest, definition.body, {axis: turned})

    def rule(part: Expression) -> Expression:
        if part.operation != "read" or part.detail is not definition:
            return part
        index = algebra.substitute(turned, indices_of(part))
        return algebra.read(definition, [*part.operands[:place], index, *part.operands[place + 1 :]])

    for reader in nest.definitions:
        reader.body = algebra.rewrite(reader.body, rule, nest.labels)
