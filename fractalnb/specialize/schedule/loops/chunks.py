"""Cutting an affine scan into chunks: summarize each chunk, carry the state across the chunks, and replay each.

The first two become equations. The replay is the scan itself, with a task for each chunk. The plan chooses the size,
and where a list is one chunk the new equations have no elements, so nothing is read twice.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, Axis, Expression
from fractalnb.ir.nest import Definition, Size
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.tile import WARP
from fractalnb.specialize.analysis.axes import bound_axis, leaf_axes, new_axis
from fractalnb.specialize.analysis.ties import instantiate
from fractalnb.specialize.schedule.forming import Forming
from fractalnb.specialize.schedule.loops.affine import Affine, Form
from fractalnb.specialize.schedule.loops.stage import Chunks, LoopStage

_SHORT = 256  # steps, which take less time than two more launches


@dataclass(frozen=True)
class ChunkSize:
    """How the plan sizes the chunks of `loop`. Each step of each of `rows` has that many `elements`."""

    rows: tuple[Axis, ...]
    loop: Axis
    elements: int
    across_lanes: bool
    processors: int
    reduces: bool  # a thread then holds several elements, and waits for the others at each step

    def __call__(self, lengths: np.ndarray) -> int:
        # Elements for each processor: so many keep the memory busy, and so many more are worth having.
        stride, enough, wanted = (WARP, 16, 32) if self.across_lanes else (1, 384 if self.reduces else 48, 2048)
        longest, work = int(lengths.max(initial=1)), int(lengths.sum(dtype=np.int64)) * self.elements
        if longest <= _SHORT * min(stride, 8) or work >= longest * enough * self.processors:
            return longest
        size = max(work // (wanted * self.processors), math.isqrt(longest))
        grain = 16 * stride
        return -(-size // grain) * grain


def may_be_cut(stage: LoopStage, schedule: Schedule) -> bool:
    # A state that is read by a product stays in order under the switch for linear recurrences too.
    if not schedule.chunked_scans and any(each.body.reduces for each in stage.step.definitions):
        return False
    return stage.loops[0].capacity.high > (schedule.scan_chunk or _SHORT)


def cut_into_chunks(forming: Forming, stage: LoopStage) -> list[Definition]:
    """Give the stage a task for each chunk. Returns the new equations, which are not yet part of the nest."""
    cutter = _Cutter(forming, stage)
    starts = cutter.carry(cutter.summarize())
    return cutter.replay(starts)


class _Cutter:
    def __init__(self, forming: Forming, stage: LoopStage) -> None:
        assert stage.affine is not None
        self._nest, self._stage, self._affine, (self._loop,) = forming.nest, stage, stage.affine, stage.loops
        self._first = next(iter(stage.affine.forms))
        leaves = *stage.lines, *stage.step.inner_axes(self._first)
        wide = [axis for axis in leaves if axis.size != 1]
        self._leaves = leaf_axes(self._nest, [axis.size or 0 for axis in wide])
        self._wide = dict(zip(self._leaves, map(algebra.at, wide), strict=True))
        self._renamed = dict.fromkeys(leaves, algebra.ZERO) | dict(zip(wide, map(algebra.at, self._leaves)))
        self._elements = math.prod(axis.size or 0 for axis in leaves)
        if chosen := forming.schedule.scan_chunk:
            self._size = algebra.constant(chosen)
        else:
            across, reduces = stage.scans_across_lanes, any(each.body.reduces for each in stage.step.definitions)
            rule = ChunkSize(stage.rows, self._loop, self._elements, across, forming.target.processors, reduces)
            self._size = algebra.size(Size("chunk", rule, f"{self._loop.name}_chunk"))
        # The last chunk of a list has none after it, so it needs no summary. All the others are full.
        self._seams = algebra.maximum(algebra.quotient(algebra.subtract(self._loop.capacity, 1), self._size), 0)
        self._made: list[Definition] = []

    def _define(self, name: str, axes: Sequence[Axis], body: Expression | None = None) -> Definition:
        body = body or self._affine.semiring.zero
        self._made.append(Definition(name, (*self._stage.rows, *axes), body, self._first.location))
        return self._made[-1]

    def _initial(self, state: Definition) -> Expression:
        zero = self._affine.semiring.zero
        return algebra.cast(self._stage.step.initial.get(state, zero), zero.dtype)

    def summarize(self) -> tuple[Affine, Axis]:
        """What all the steps of a chunk do together, and the axis of those chunks."""
        affine, ring = self._affine, self._affine.semiring
        chunk = new_axis(self._nest, "chunk", "parallel", self._seams)
        within = new_axis(self._nest, self._loop.name, "sequential", self._size)
        index = algebra.add(algebra.multiply(algebra.at(chunk), self._size), algebra.at(within))

        def moved(part: Expression) -> Expression:
            part = instantiate(part, self._renamed | {self._loop: index})
            if self._loop.length is self._loop.capacity or algebra.is_constant(part):
                return part
            return algebra.choose(algebra.less(index, self._loop.length), part, ring.zero)

        gains: dict[tuple[Definition, Definition], Definition] = {}
        offsets, axes = {}, (chunk, within, *self._leaves)
        for state, form in affine.forms.items():
            sources = affine.sources(state)
            if form.gains != {state: ring.one}:
                gains |= {(state, source): self._define(f"{state.name}_gain", axes) for source in sources}
            if any(affine.forms[source].offset for source in sources):
                offsets[state] = self._define(f"{state.name}_offset", axes)

        def after(steps: Expression) -> Affine:
            def value(summary: Definition, start: Expression) -> Expression:
                read = algebra.substitute(algebra.read_in_place(summary), {within: algebra.subtract(steps, 1)})
                return algebra.choose(algebra.equal(steps, 0), start, read)

            forms = {}
            for state in affine.forms:
                own = {
                    source: value(summary, ring.one if source is state else ring.zero)
                    for (target, source), summary in gains.items()
                    if target is state
                }
                forms[state] = Form(
                    own or {state: ring.one}, value(offsets[state], ring.zero) if state in offsets else None
                )
            return Affine(ring, forms)

        composed = affine.mapped(moved).after(after(algebra.at(within))).forms
        for (state, source), summary in gains.items():
            summary.body = composed[state].gains.get(source, ring.zero)
        for state, summary in offsets.items():
            summary.body = composed[state].offset or ring.zero
        return after(self._size), chunk

    def carry(self, summaries: tuple[Affine, Axis]) -> dict[Definition, Definition]:
        """Each state at the end of each chunk."""
        (whole, chunk), seam = summaries, new_axis(self._nest, "chunk", "sequential", self._seams)
        ends = {state: self._define(f"{state.name}_carried", (seam, *self._leaves)) for state in whole.forms}

        def checked(gain: Expression) -> Expression:
            if (too_large := self._affine.is_too_large(gain)) is algebra.FALSE:
                return gain
            return algebra.pointwise("where", too_large, algebra.constant(math.nan, gain.dtype), gain)

        forms = {
            state: replace(form, gains={source: checked(gain) for source, gain in form.gains.items()})
            for state, form in whole.mapped(
                lambda part: algebra.substitute(part, {chunk: algebra.at(seam)})
            ).forms.items()
        }
        before = {
            state: algebra.choose(
                algebra.equal(algebra.at(seam), 0),
                algebra.substitute(self._initial(state), self._renamed),
                algebra.substitute(algebra.read_in_place(end), {seam: algebra.subtract(algebra.at(seam), 1)}),
            )
            for state, end in ends.items()
        }
        for state, body in replace(whole, forms=forms).applied_to(before).items():
            ends[state].body = body
        return ends

    def _doubts(self, ends: Sequence[Definition]) -> Definition:
        """For each chunk, whether its last state cannot be relied on. That then holds of all later chunks too."""
        unsafe = (self._affine.is_unsafe(algebra.read_in_place(end)) for end in ends)
        body = functools.reduce(functools.partial(algebra.pointwise, "or"), unsafe)
        if self._leaves:
            element = bound_axis(self._nest, count := algebra.constant(self._elements))
            indices = algebra.split_index(algebra.at(element), [axis.size or 0 for axis in self._leaves])
            body = algebra.reduce("max", element, algebra.substitute(body, dict(zip(self._leaves, indices))), count)
        return self._define(f"{self._first.name}_unsafe", [ends[0].axes[len(self._stage.rows)]], body)

    def replay(self, ends: dict[Definition, Definition]) -> list[Definition]:
        stage, length, size = self._stage, self._loop.length, self._size
        chunk = new_axis(self._nest, "chunk", "parallel", algebra.add(self._seams, 1))
        number, seam = algebra.at(chunk), ends[self._first].axes[len(stage.rows)]
        is_first, needed = algebra.equal(number, 0), list(ends.values())

        def at_end_of(chunk: Expression, source: Definition) -> Expression:
            return algebra.substitute(algebra.read_in_place(source), self._wide | {seam: chunk})

        first = algebra.multiply(number, size)
        stop = algebra.add(first, algebra.minimum(algebra.subtract(length, first), size))
        if not self._affine.is_exact:
            # From the last state that is safe, one task goes on to the end by the definition.
            needed.append(unsafe := self._doubts(needed))
            no = algebra.constant(0, BOOL)
            goes_on = algebra.choose(algebra.less(number, self._seams), at_end_of(number, unsafe), no)
            is_covered = algebra.choose(is_first, no, at_end_of(algebra.subtract(number, 1), unsafe))
            stop = algebra.pointwise("where", is_covered, first, algebra.pointwise("where", goes_on, length, stop))
        states = {
            state: algebra.choose(is_first, self._initial(state), at_end_of(algebra.subtract(number, 1), end))
            for state, end in ends.items()
        }
        stage.rows, stage.chunks = (*stage.rows, chunk), Chunks(size, first, stop, states)
        stage.definitions[0].follows += tuple(needed)
        return self._made
