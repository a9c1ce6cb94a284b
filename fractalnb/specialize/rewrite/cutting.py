"""Cutting a recurrence into the equations of one step, which the host launches once for each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import INDEX, Axis, Expression, Stop, closure, find
from fractalnb.ir.nest import Definition, HostLoop, Nest
from fractalnb.specialize.analysis.axes import widest
from fractalnb.specialize.analysis.dependence import (
    components,
    distance,
    indices_of,
    is_last_step,
    reads,
    recurrences,
    sources,
    sources_by_task,
)
from fractalnb.specialize.analysis.sections import find_sections, left_by_pair_loops
from fractalnb.specialize.rewrite.reindex import substituted


def cycles_of(nest: Nest) -> list[list[Definition]]:
    """The equations of each recurrence, with all the others of the staged chains that it passes through."""
    cycles = recurrences(nest.definitions)
    found = components(nest.definitions, sources_by_task(nest.definitions))
    return [members for members in found if any(each in cycles for each in members)]


def carrying_loop(members: Sequence[Definition]) -> Axis | None:
    """The outermost loop along which the equations of a recurrence read another step."""
    inside = [indices_of(read) for each in members for read in reads(each) if read.detail in members]
    shared = (axis for axis in members[0].axes if all(axis in each.axes for each in members))
    return next((axis for axis in shared if any(each[axis] is not algebra.at(axis) for each in inside)), None)


def cut(nest: Nest, members: Sequence[Definition], axis: Axis) -> list[Definition]:
    """Replace `members` by the equations of one step of their loop `axis`, and return those."""
    return _Cut(nest, _with_pair_loops(nest, members, axis), axis).run()


def _with_pair_loops(nest: Nest, members: Sequence[Definition], axis: Axis) -> Sequence[Definition]:
    """One task goes through a derived loop over tiles. So a step that has a part of that loop takes all of it."""
    inner = {own for each in members for own in each.axes if own in nest.pair_loops} - {axis}
    if not inner:
        return members
    step = {*members, *(each for each in nest.definitions if not inner.isdisjoint(each.axes))}
    step |= {each for each in left_by_pair_loops(nest, step) if axis in each.axes}
    joined = components(nest.definitions, lambda each: [*sources(each), *(step if each in step else ())])
    between = set(next(own for own in joined if members[0] in own))
    return [each for each in nest.definitions if each in between]


class _Cut:
    """What one step leaves for the next, or for later, goes into its own slice of a stack.

    The host runs as many steps as any row has room for. Where a row may have fewer, an axis with one point stands in
    for the loop, and its length is 0 in a row that has ended. An axis whose length depends on the step gets the
    capacity of its longest step.
    """

    def __init__(self, nest: Nest, members: Sequence[Definition], axis: Axis) -> None:
        self._nest, self._axis = nest, axis
        self._loop = HostLoop(axis.name, widest(axis), find_sections(nest)[members[0]].loop)
        self._step = algebra.size(self._loop.step)
        self._slices = Axis(axis.name, 0, "parallel", self._loop.count, self._loop.count)
        self._body = {each: replace(each, bound=None, loop=None) for each in members}
        self._stacks: dict[tuple[Definition, bool], Definition] = {}
        self._whole: set[Definition] = set()  # those of which more than the latest slice is read
        self._renamed: dict[Axis, Axis] = {}
        self._values = {axis: self._step}
        if axis.length is not self._loop.count:
            alive = algebra.cast(algebra.less(self._step, axis.length), INDEX)
            self._renamed[axis] = Axis("alive", axis.number, "parallel", alive, algebra.lift(1))
            self._values[axis] = algebra.add(self._step, algebra.at(self._renamed[axis]))

    def run(self) -> list[Definition]:
        body = self._body
        old_axes = closure(axis for each in body for axis in each.axes)
        changed = [axis for axis in old_axes if axis is not self._axis and self._rename(axis)]
        for old, new in body.items():
            new.axes = self._axes(old.axes)
            new.kind = "materialized" if old.kind == "stacked" else old.kind
            if new.staged:
                new.staged.axes = self._axes(new.staged.axes)
                new.staged.inner = new.staged.inner and self._renamed.get(new.staged.inner, new.staged.inner)
        for axis in changed:
            self._renamed[axis].length = self._length(axis)
        for old, new in body.items():
            new.body = self._inside(old.body)
        for axis in changed:
            if axis.stop and axis.stop.definition in body:
                self._renamed[axis].stop = Stop(body[axis.stop.definition], self._inside(axis.stop.count))
        signals = [self._signal(body[self._axis.stop.definition])] if self._axis.stop else []
        self._redirect_the_rest(signals)
        return list(body.values())

    def _axes(self, old: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(self._renamed.get(axis, axis) for axis in old if axis is not self._axis or axis in self._renamed)

    def _rename(self, axis: Axis) -> bool:
        """Give it a stand-in for one step if it needs one. Its length follows later, once all have theirs."""
        is_stopped_here = axis.stop is not None and axis.stop.definition in self._body
        if axis.outer.isdisjoint(self._values) and not is_stopped_here and not self._reads_the_step(axis.length):
            return False
        capacity = axis.capacity
        if self._axis in capacity.axes:
            last = {self._axis: algebra.subtract(self._axis.capacity, 1)}
            capacity = algebra.substitute(capacity, last) if _rises(capacity, self._axis) else widest(axis)
        capacity = algebra.substitute(capacity, self._values)
        self._renamed[axis] = replace(axis, capacity=capacity, stop=None)
        self._values[axis] = algebra.at(self._renamed[axis])
        return True

    def _length(self, axis: Axis) -> Expression:
        ended_before = axis.stop is not None and axis.stop.definition not in self._body
        return self._inside(axis.stop.count if axis.stop and ended_before else axis.length)

    def _reads_the_step(self, expression: Expression) -> bool:
        return any(read.detail in self._body for read in find("read", expression))

    def _inside(self, expression: Expression) -> Expression:
        redirected = algebra.rewrite(expression, lambda part: self._redirect(part, True), self._nest.labels)
        return substituted(self._nest, redirected, self._values)

    def _outside(self, expression: Expression) -> Expression:
        return algebra.rewrite(expression, lambda part: self._redirect(part, False), self._nest.labels)

    def _redirect(self, part: Expression, inside: bool) -> Expression:
        if part.operation != "read" or part.detail not in self._body:
            return part
        axis, source, indices = self._axis, self._body[part.detail], indices_of(part)
        is_latest = distance(axis, indices[axis]) == 1 if inside else is_last_step(axis, indices)
        index = indices[axis]
        if axis in self._renamed:
            indices[axis] = algebra.at(self._renamed[axis]) if inside else algebra.ZERO
        else:
            del indices[axis]
        if inside and index is algebra.at(axis):
            return algebra.read(source, indices.values())
        if not is_latest and part.detail.body.operation != "put":  # of which only `order` reads anything
            self._whole.add(source)
        if (source, inside) not in self._stacks:
            source.kind, source.loop, blank = "stacked", self._loop, algebra.constant(0, source.dtype)
            axes = self._slices, *source.axes
            stack = Definition(source.name, axes, blank, source.location, "external", source.limits, holds=source)
            self._stacks[source, inside] = stack
        return algebra.read(self._stacks[source, inside], [index, *indices.values()])

    def _signal(self, stop: Definition) -> Definition:
        """The host reads, now and then, how many steps some row has run without being done."""
        going = algebra.choose(algebra.store_of(stop)[2], algebra.ZERO, algebra.add(self._step, 1))
        self._loop.signal = Definition("going", stop.axes, going, stop.location, "alarm")
        self._nest.signals.append(self._loop.signal)
        return self._loop.signal

    def _redirect_the_rest(self, signals: list[Definition]) -> None:
        nest, body = self._nest, self._body
        # An outer host loop keeps a slice of these for each of its own steps, so they stay, as copies of the stacks.
        copies = [each for each in body if each.kind == "stacked"]
        rest = [*(each for each in nest.definitions if each not in body and not each.holds), *copies]
        bodies = {each: self._outside(_copy_of(each) if each in body else each.body) for each in rest}
        for axis in closure([self._axis, *(axis for each in nest.definitions for axis in each.axes)]):
            if axis.stop and axis.stop.definition in body:
                axis.length, axis.stop = axis.stop.count, None
            if self._reads_the_step(axis.length):
                axis.length = self._outside(axis.length)
            if axis.stop:
                axis.stop = Stop(axis.stop.definition, self._outside(axis.stop.count))
        for each, redirected in bodies.items():
            each.body = redirected
        stacked = tuple(each for each in body.values() if each.kind == "stacked")
        for (source, inside), stack in self._stacks.items():
            stack.follows = () if inside else stacked
            stack.rolling_axis = None if source in self._whole else self._slices
        last = max(map(nest.definitions.index, body)) + 1
        step = (body.get(each, each) for each in nest.definitions[:last])
        nest.definitions[:last] = [*step, *signals, *self._stacks.values(), *copies]


def _copy_of(definition: Definition) -> Expression:
    own = algebra.read_in_place(definition)
    return algebra.cast(algebra.order(own), definition.dtype) if definition.body.operation == "put" else own


def _rises(length: Expression, axis: Axis) -> bool:
    """Whether it is sure never to fall along `axis`."""
    if axis not in length.axes or length.operation == "axis":
        return True
    if length.operation == "affine":
        terms = algebra.linear_form(length)[0].items()
        return all(axis not in term.axes or (factor > 0 and _rises(term, axis)) for term, factor in terms)
    is_extreme = length.operation == "pointwise" and length.detail in ("minimum", "maximum")
    return is_extreme and all(_rises(operand, axis) for operand in length.operands)
