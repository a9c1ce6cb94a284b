"""How little of each equation must be kept, when loops run in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fractalnb.data.dtypes import FLOAT32, HALVES
from fractalnb.ir import algebra
from fractalnb.ir.batch import Array, Place
from fractalnb.ir.expression import ADDRESS, Axis, Expression, closure
from fractalnb.ir.nest import Buffer, Definition, Nest
from fractalnb.specialize.analysis.addresses import ROLLING_STEPS, address, element_count
from fractalnb.specialize.analysis.axes import flipped
from fractalnb.specialize.analysis.dependence import distance, indices_of, is_last_step, reads, sources
from fractalnb.specialize.analysis.products import is_product, weight_axes
from fractalnb.specialize.cpu.loop_order import Node, Recurrence, enclosing, in_place_along
from fractalnb.specialize.rewrite.outer_sums import as_outer_sum

_Loops = tuple[Recurrence, ...]
_Uses = Sequence[tuple[Expression, _Loops]]


def widened(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in HALVES else dtype


class Storage:
    """An array for each buffer. An equation is laid out as a stand-in that lacks the axes it need not keep.

    A product that its own step uses up stays as BLAS wrote it: by `row`, which numbers the points of that step.
    """

    def __init__(
        self, nest: Nest, nodes: Sequence[Node], row: Axis, reuse: bool, mirrored: Mapping[Definition, Axis]
    ) -> None:
        given: list[Buffer] = [*nest.inputs, *nest.cotangents]
        self.arrays: dict[Buffer, Array] = {buffer: Array(buffer.name, buffer.dtype) for buffer in given}
        self.stand_ins: dict[Definition, Definition] = {}
        self._row, self._by_row = row, dict[Definition, int]()  # how many of its axes the row stands for
        self._mirrored, around = mirrored, dict(enclosing(nodes))
        outside_routines = (each for each, loops in around.items() if all(loop.on_host for loop in loops))
        batched = {each for each in outside_routines if is_product(each) or as_outer_sum(each)}
        uses: dict[Buffer, list[tuple[Expression, _Loops]]] = defaultdict(list)
        for reader, loops in around.items():
            for read in reads(reader):
                uses[read.detail].append((read, loops))
        for definition, loops in around.items():
            if definition.kind == "alarm":
                continue
            shrinks = reuse and (definition.kind == "plain" or is_product(definition) or definition.scatters)
            stand_in = self.stand_ins[definition] = _stand_in(definition, loops if shrinks else (), uses[definition])
            dtype = widened(definition.dtype) if is_product(definition) else definition.dtype
            factors = [] if definition.body.operation == "put" else element_count(stand_in)
            self.arrays[definition] = Array(definition.name, dtype, factors)
            for_blas = is_product(definition) and definition in batched
            if reuse and for_blas and not any(definition in sources(each) for each in batched):
                listed = closure(loop.axis for loop in loops)
                if _is_used_up(definition, listed, loops, uses[definition]):
                    self._by_row[definition] = len(listed)

    def place(self, read: Expression) -> Place:
        array = self.arrays[read.detail]
        if listed := self._by_row.get(read.detail):
            sizes = [axis.size or 0 for axis in read.detail.axes[listed:]]
            return Place(
                array, algebra.flat_index([algebra.at(self._row), *read.operands[listed:]], [1, *sizes], ADDRESS)
            )
        if stand_in := self.stand_ins.get(read.detail):
            indices = indices_of(read)
            if turned := self._mirrored.get(read.detail):
                indices[turned] = algebra.substitute(flipped(turned, algebra.at(turned)), indices)
            read = algebra.read(stand_in, [indices[axis] for axis in stand_in.axes])
        return Place(array, address(read))


def _stand_in(definition: Definition, loops: _Loops, uses: _Uses) -> Definition:
    spent = [
        loop.axis
        for level, loop in enumerate(loops)
        if all(_is_in_step(read, around, loops[: level + 1]) for read, around in uses)
    ]
    axes = closure(axis for axis in definition.axes if axis not in spent)
    rolling = [
        loop.axis
        for level, loop in enumerate(loops)
        if loop.axis not in spent and _can_roll(axes, loops[:level], loop, uses)
    ]
    if not rolling:
        return replace(definition, axes=axes, rolling_axis=None)
    # Two steps take the same room in every row, so the loop's length is no reason to keep its rows apart.
    kept = closure(axis for axis in definition.axes if axis not in spent and axis is not rolling[-1])
    axes = tuple(axis for axis in axes if axis in kept or axis is rolling[-1])
    return replace(definition, axes=axes, rolling_axis=rolling[-1])


def _is_used_up(product: Definition, listed: tuple[Axis, ...], loops: _Loops, uses: _Uses) -> bool:
    """Whether each step has one matrix, and its readers go through the product's own points in the same step."""
    own = tuple(axis for axis in product.axes if axis.kind != "leaf")
    if own != listed or not weight_axes(product.body) - {product.axes[-1]} <= {loop.axis for loop in loops}:
        return False
    exact = all(axis.length is axis.capacity for axis in listed)
    return exact and all(
        tuple(loop for loop in around if loop.on_host) == loops and in_place_along(read, listed)
        for read, around in uses
    )


def _is_in_step(read: Expression, around: _Loops, loops: _Loops) -> bool:
    """Whether it is made in the very step of `loops` that wrote what it reads."""
    return around[: len(loops)] == loops and in_place_along(read, [loop.axis for loop in loops])


def _can_roll(axes: tuple[Axis, ...], outer: _Loops, loop: Recurrence, uses: _Uses) -> bool:
    axis = loop.axis
    if axis.kind != "sequential" or any(axis in other.outer for other in axes):
        return False
    for read, around in uses:
        indices = indices_of(read)
        recent = loop in around and _is_in_step(read, around, outer)
        recent = recent and distance(axis, indices[axis]) in range(ROLLING_STEPS)
        if not recent and not is_last_step(axis, indices):
            return False
    return True
