"""The routines and BLAS products that the equations of a program become on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.batch import (
    Array,
    BatchedProgram,
    InPlace,
    Loop,
    OuterProducts,
    Phase,
    Place,
    Product,
    Routine,
    Steps,
    Store,
    Threading,
    Work,
)
from fractalnb.ir.expression import ADDRESS, INDEX, LARGEST_INDEX, Axis, Expression, closure, find
from fractalnb.ir.nest import Definition, Input, Nest
from fractalnb.ir.program import Function
from fractalnb.ir.schedule import Schedule
from fractalnb.specialize.analysis.addresses import stride_along
from fractalnb.specialize.analysis.axes import bound_axis, new_axis
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.analysis.dependence import reads, sources
from fractalnb.specialize.analysis.products import is_product
from fractalnb.specialize.analysis.sections import find_sections
from fractalnb.specialize.cpu.alignment import align_with_loops
from fractalnb.specialize.cpu.loop_order import Node, Recurrence, enclosing, in_place_along, leaf_work, order_loops
from fractalnb.specialize.cpu.storage import Storage, widened
from fractalnb.specialize.lower.program import lower
from fractalnb.specialize.pipeline import cpu_rewrites, run_rewrites
from fractalnb.specialize.rewrite.outer_sums import as_outer_sum


def batch_program(function: Function, schedule: Schedule, explain: int | None = None) -> tuple[Nest, BatchedProgram]:
    nest = lower(function, explain)
    run_rewrites(nest, cpu_rewrites(schedule))
    mirrored = align_with_loops(nest) if schedule.fuse else {}
    sections = find_sections(nest)
    nodes = order_loops([each for each in nest.definitions if each.kind != "external"], sections)
    late = [node for node in nodes if sections[next(enclosing([node]))[0]].late]
    nodes = [*(node for node in nodes if node not in late), *late]
    row = bound_axis(nest, algebra.constant(LARGEST_INDEX))
    program = _Batcher(nest, Storage(nest, nodes, row, schedule.rings, mirrored), row).program(nodes)
    return nest, replace(program, late_phases=len(late))


class _Batcher:
    def __init__(self, nest: Nest, storage: Storage, row: Axis) -> None:
        self._nest, self._storage, self._row = nest, storage, row
        self._alarms = Array("alarms", INDEX)
        self._scratch: list[Array] = []
        self._places: dict[Expression, Place] = {}

    def program(self, nodes: Sequence[Node]) -> BatchedProgram:
        arrays, phases = self._storage.arrays, []
        last: dict[Array, Phase] = {}
        for node in nodes:
            self._scratch = []
            work, members = self._work(node, ()), [definition for definition, _ in enclosing([node])]
            phase = Phase(work, [arrays[each] for each in members if each in arrays] + self._scratch, self._scratch)
            used = (each for member in members for each in (member, *sources(member)))
            last |= {arrays[each]: phase for each in used if each.kind not in ("result", "alarm")}
            phases.append(phase)
        for array, phase in last.items():
            phase.dropped.append(array)
        roots = [part for each in self._nest.definitions for part in (each.body, *(axis.length for axis in each.axes))]
        places = {read: self._storage.place(read) for read in find("read", *roots)}
        return BatchedProgram(phases, arrays, self._alarms, places | self._places)

    def _work(self, node: Node, steps: tuple[Axis, ...]) -> Work:
        if isinstance(node, Recurrence) and node.on_host:
            return Steps(node.axis, self._step(node.body, (*steps, node.axis)))
        if isinstance(node, Definition) and is_product(node):
            return self._product(node)
        if isinstance(node, Definition) and (found := as_outer_sum(node)) and found.count.planned:
            return self._outer_products(node, found)
        members = [each for each, _ in enclosing([node])]
        rows = () if steps or any(each.scatters for each in members) else _independent_rows(node)
        listed, name = rows or closure(steps), ", ".join(each.name for each in members)
        routine = Routine(name, listed, self._statements(node, listed), self._row)
        if rows:
            reused = (each for each in members if not set(rows) <= set(self._storage.stand_ins[each].axes))
            sizes = [(tuple(axis for axis in each.axes if axis.kind != "leaf"), leaf_work(each)) for each in members]
            routine.threading = Threading([self._storage.arrays[each] for each in reused], sizes)
        return routine

    def _step(self, nodes: Sequence[Node], steps: tuple[Axis, ...]) -> list[Work]:
        """Neighbouring routines are one, if no point of theirs needs another: each then finishes while it is cached."""
        works: list[Work] = []
        joined: set[Definition] = set()
        for node in nodes:
            work, members = self._work(node, steps), [definition for definition, _ in enclosing([node])]
            if not isinstance(work, Routine):
                works.append(work)
                joined = set()
                continue
            needed = (read for member in members for read in reads(member) if read.detail in joined)
            if (
                joined
                and isinstance(last := works[-1], Routine)
                and all(in_place_along(x, work.listed) for x in needed)
            ):
                works[-1] = Routine(f"{last.name}, {work.name}", work.listed, last.body + work.body, self._row)
                joined.update(members)
            else:
                works.append(work)
                joined = set(members)
        return works

    def _statements(self, node: Node, bound: tuple[Axis, ...]) -> list[Loop | Store]:
        if isinstance(node, Recurrence):
            body = [each for part in node.body for each in self._statements(part, (*bound, node.axis))]
            return body if node.axis in bound else [Loop(node.axis, body, ordered=True)]
        if node.kind == "alarm":
            position = algebra.constant(self._nest.alarms.index(node), ADDRESS)
            store = Store(Place(self._alarms, position), node.body, keeps_largest=True)
        else:
            value, target, condition = algebra.store_of(node)
            store = Store(self._storage.place(target), _as_sum(value) if is_product(node) else value, condition)
        return _nested([axis for axis in node.axes if axis not in bound], store)

    def _product(self, definition: Definition) -> Product:
        ((left, right, depth),) = algebra.pairs(definition.body)
        *axes, column = definition.axes
        owners = closure(right.axes - {depth, column})
        lines = [axis for axis in axes if axis.kind == "leaf" and axis not in owners]
        listed = tuple(axis for axis in axes if axis not in lines)
        rows, matrices, total = (Array(name, widened(definition.dtype)) for name in ("left", "right", "total"))
        self._scratch += [rows, matrices, total]

        gather = functools.partial(self._gather, definition)
        return Product(
            definition,
            owners,
            math.prod(axis.size or 0 for axis in lines),
            depth.size or 0,
            column.size or 0,
            rows,
            matrices,
            total,
            gather(rows, listed, [*lines, depth], left),
            gather(matrices, owners, [depth, column], right),
            self._scatter(definition, total, listed, [*lines, column]),
            self._in_place(right, owners, depth, column),
            self._run(left, listed, [*lines, depth], rows),
            self._run(algebra.read_in_place(definition), listed, [*lines, column], total),
            {axis: place for axis in listed if (place := self._length_of(axis))},
        )

    def _length_of(self, axis: Axis) -> Place | None:
        place = self._storage.place(axis.length) if axis.length.operation == "read" else None
        return place if place and place.position.planned else None

    def _outer_products(self, definition: Definition, found: Contraction) -> OuterProducts:
        *owners, line, column = definition.axes
        term = new_axis(self._nest, "term", "parallel", found.count)
        arrays = [Array(name, definition.dtype) for name in ("left", "right", "total")]
        self._scratch += arrays
        gathers = []
        for array, axis, factor in zip(arrays, (line, column), (found.left, found.right), strict=False):
            value = algebra.substitute(factor, {found.depth: algebra.at(term)})
            self._places |= {read: self._storage.place(read) for read in find("read", value)}
            gathers.append(self._gather(definition, array, (*owners, term), [axis], value))
        scatter = self._scatter(definition, arrays[2], tuple(owners), [line, column])
        return OuterProducts(line.size or 0, column.size or 0, *arrays, *gathers, scatter)  # type: ignore[arg-type, call-arg]

    def _packed(self, array: Array, inner: Sequence[Axis]) -> Place:
        indices = [algebra.at(axis) for axis in (self._row, *inner)]
        return Place(array, algebra.flat_index(indices, [1, *(axis.size or 0 for axis in inner)], ADDRESS))

    def _gather(
        self, definition: Definition, array: Array, points: tuple[Axis, ...], inner: Sequence[Axis], value: Expression
    ) -> Routine:
        body = _nested(inner, Store(self._packed(array, inner), value))
        return Routine(f"{array.name} of {definition.name}", points, body, self._row)

    def _scatter(
        self, definition: Definition, total: Array, points: tuple[Axis, ...], inner: Sequence[Axis]
    ) -> Routine:
        multiplied = algebra.read_in_place(replace(definition))
        self._places[multiplied] = self._packed(total, inner)
        body = _nested(inner, Store(self._storage.place(algebra.read_in_place(definition)), multiplied))
        return Routine(definition.name, points, body, self._row)

    def _run(self, read: Expression, listed: tuple[Axis, ...], inner: Sequence[Axis], packed: Array) -> Place | None:
        """Where `read` starts at each point, if the plan knows that and it runs through `inner` without a gap."""
        if read.operation != "read" or any(axis.length is not axis.capacity for axis in listed):
            return None
        place = self._storage.place(read)
        found = stride_along(place.position, *inner)
        if found is None or not place.position.planned or place.array.dtype != packed.dtype:
            return None
        strides, terms, offset = found
        if strides != [math.prod(axis.size or 0 for axis in inner[level + 1 :]) for level in range(len(inner))]:
            return None
        return Place(place.array, algebra.affine([*terms.items(), (offset, 1)], ADDRESS))

    def _in_place(self, right: Expression, owners: tuple[Axis, ...], depth: Axis, column: Axis) -> InPlace | None:
        if right.operation != "read" or not isinstance(right.detail, Input) or right.dtype != widened(right.dtype):
            return None
        place = self._storage.place(right)
        found = stride_along(place.position, depth, column)
        if found is None or not place.position.planned or any(axis.length is not axis.capacity for axis in owners):
            return None
        (down, across), terms, offset = found
        if not ((across == 1 and down >= (column.size or 0)) or (down == 1 and across >= (depth.size or 0))):
            return None
        return InPlace(Place(place.array, algebra.affine([*terms.items(), (offset, 1)], ADDRESS)), (down, across))


def _independent_rows(node: Node) -> tuple[Axis, ...]:
    """The outermost loops of a compiled recurrence, if no point of them needs another."""
    if not isinstance(node, Recurrence) or node.axis.kind != "parallel" or node.axis.length is not node.axis.capacity:
        return ()
    return node.axis, *(_independent_rows(node.body[0]) if len(node.body) == 1 else ())


def _as_sum(product: Expression) -> Expression:
    ((left, right, depth),) = algebra.pairs(product)
    factors = (algebra.cast(each, widened(each.dtype)) for each in (left, right))
    return algebra.reduce("sum", depth, algebra.pointwise("multiply", *factors), depth.length)


def _nested(axes: Sequence[Axis], store: Store) -> list[Loop | Store]:
    return [Loop(axes[0], _nested(axes[1:], store))] if axes else [store]
