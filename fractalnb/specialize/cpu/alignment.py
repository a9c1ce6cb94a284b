"""Giving the maps before and after a compiled loop the axes of that loop, so that they can run inside it."""

from __future__ import annotations

import math
from collections import defaultdict

from fractalnb.data.dtypes import FLOAT64
from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find, is_exact, subexpressions
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import flipped
from fractalnb.specialize.analysis.dependence import components, indices_of, reads, sources
from fractalnb.specialize.analysis.reductions import COMBINE
from fractalnb.specialize.cpu.loop_order import may_join, needs_blas
from fractalnb.specialize.rewrite.align import Matching, matching_axes, move_along
from fractalnb.specialize.rewrite.reindex import rename_axes


def align_with_loops(nest: Nest) -> dict[Definition, Axis]:
    """Gives the results that now run backwards, each with the axis along which it does."""
    units = components(nest.definitions, sources)
    cycles = [unit for unit in units if len(unit) > 1 or unit[0] in sources(unit[0])]
    looped = {each for cycle in cycles if not needs_blas(cycle) for each in cycle}
    free = [unit[0] for unit in units if unit not in cycles and _is_movable(unit[0])] if looped else []
    for definition in nest.definitions if looped else ():
        _share_loops(nest, definition, looped)
    mirrored = {}
    for definition in free:
        found = (matching_axes(definition, read) for read in reads(definition) if read.detail in looped)
        if _keeps_layout(definition, matching := max(found, key=len, default={})):
            move_along(nest, definition, matching)
            looped.add(definition)
            for axis, backwards in matching.values():
                if backwards and definition.kind == "result":
                    mirrored[definition] = axis
        for reduction in find("reduce", definition.body):
            _reduce_in_loop(nest, definition, reduction, looped)
    uses: dict[object, dict[Definition, None]] = defaultdict(dict)
    for reader in nest.definitions:
        for source in sources(reader):
            uses[source][reader] = None
    for definition in (each for each in reversed(free) if each not in looped and each.kind != "result"):
        if uses[definition] and looped.issuperset(uses[definition]):
            read = next(x for reader in uses[definition] for x in reads(reader) if x.detail is definition)
            if _keeps_layout(definition, matching := _read_along(read)):
                move_along(nest, definition, matching)
            looped.add(definition)
    return mirrored


def _share_loops(nest: Nest, reader: Definition, looped: set[Definition]) -> None:
    """A loop that reads another step for step, as a layer does the one below it, takes that one's axis."""
    found = (indices_of(read) for read in reads(reader) if read.detail in looped)
    for theirs, index in [pair for indices in found for pair in indices.items() if pair[1].operation == "axis"]:
        own = index.detail
        is_alike = own.length is own.capacity is theirs.length is theirs.capacity
        if own is theirs or own not in reader.axes or not (is_alike and own.kind == theirs.kind == "sequential"):
            continue
        members = [each for each in nest.definitions if own in each.axes]
        if all(_keeps_layout(each, {own: (theirs, False)}) and not each.scatters for each in members):
            rename_axes(nest, {each: {own: theirs} for each in members})


def _reduce_in_loop(nest: Nest, reader: Definition, reduction: Expression, looped: set[Definition]) -> None:
    """A sum or an extreme of a loop's steps becomes a running one, which is one more state of that loop."""
    (kind, bound), (term, count) = reduction.detail, reduction.operands
    found = (indices_of(read) for read in find("read", term) if read.detail in looped)
    loops = (axis for indices in found for axis, index in indices.items() if index is algebra.at(bound))
    loop = next((axis for axis in loops if axis.kind == "sequential" and axis.capacity is axis.length is count), None)
    if not loop or loop in reduction.axes or kind not in COMBINE or not reduction.axes <= set(reader.axes):
        return
    if is_exact(reduction.dtype) or _is_guarded(reader, reduction):
        return
    step = algebra.at(loop)
    own = algebra.cast(algebra.substitute(term, {bound: step}), FLOAT64)
    running = Definition(reader.name, closure([*reduction.axes, loop]), own, reader.location)

    def before(index: Expression) -> Expression:
        value = algebra.substitute(algebra.read_in_place(running), {loop: algebra.subtract(index, 1)})
        nothing = algebra.constant({"sum": 0, "max": -math.inf, "min": math.inf}[kind], FLOAT64)
        return algebra.choose(algebra.equal(index, 0), nothing, value)

    running.body = algebra.pointwise(COMBINE[kind], before(step), own)
    nest.definitions.insert(nest.definitions.index(reader), running)
    total = algebra.cast(before(count), reduction.dtype)
    reader.body = algebra.rewrite(reader.body, lambda part: total if part is reduction else part, nest.labels)


def _is_guarded(reader: Definition, part: Expression) -> bool:
    """Whether a condition or another reduction may be what keeps its reads in range."""
    around = (each for each in subexpressions([reader.body]) if each.operation in ("choose", "reduce"))
    return any(part in subexpressions(each.operands) for each in around)


def _is_movable(definition: Definition) -> bool:
    """An integer may be read in the length of an axis, which a move would not follow."""
    exact = all(axis.length is axis.capacity for axis in definition.axes)
    return may_join(definition) and exact and not is_exact(definition.dtype)


def _read_along(read: Expression) -> Matching:
    """For each parallel axis of what is read: the reader's axis that runs along it, and whether backwards."""
    found: Matching = {}
    indices = indices_of(read)
    for own, index in indices.items():
        for axis in closure(index.axes) if own.kind == "parallel" else ():
            runs_along = index in (algebra.at(axis), flipped(axis, algebra.at(axis))) and axis is not own
            if runs_along and algebra.substitute(own.length, indices) is axis.length:
                found[own] = axis, index is not algebra.at(axis)
    return found


def _keeps_layout(definition: Definition, matching: Matching) -> bool:
    """Whether its axes stay as many and in their order, and only the innermost list turns round."""
    axes = tuple(matching[axis][0] if axis in matching else axis for axis in definition.axes)
    lists = [axis for axis in definition.axes if axis.kind != "leaf"]
    turned = all(own is lists[-1] for own, (_, backwards) in matching.items() if backwards)
    exact = all(
        axis.kind in ("parallel", "sequential") and axis.length is axis.capacity for axis, _ in matching.values()
    )
    return bool(matching) and turned and exact and closure(axes) == axes
