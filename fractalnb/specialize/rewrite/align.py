"""Moving a `map` over a scan's results into that scan's loop, so that it does not break the wavefront."""

from __future__ import annotations

import functools

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import flipped
from fractalnb.specialize.analysis.dependence import distances, indices_of, reads, recurrences, sources
from fractalnb.specialize.rewrite.wavefronts import is_movable

Matching = dict[Axis, tuple[Axis, bool]]  # for an axis: the one that it runs along, and whether backwards


def align_axes(nest: Nest) -> None:
    """Within a recurrence, give an equation the axes of the equation that it reads element for element.

    Below, a `map` follows each layer's scan. Once it runs along `x_step`, the next layer need not wait for the whole
    scan.

    Before:
        h[w_step, x_step] = tanh(... exp[w_step - 1, x_step]))
        exp[w_step, h_index] = exp(h[w_step, h_index])

    After:
        exp[w_step, x_step] = exp(h[w_step, x_step])
    """
    cycles = recurrences(nest.definitions)
    movable = [each for each in nest.definitions if each in cycles and not each.staged and is_movable(each)]
    # One that has moved into a loop can draw in those that come before it and read it a layer later.
    while True:
        before = _loop_count(movable)
        for definition in movable:
            for read in (read for read in reads(definition) if cycles.get(read.detail) == cycles[definition]):
                if _try(nest, definition, matching_axes(definition, read), cycles):
                    break
        if _loop_count(movable) == before:
            return


def _loop_count(definitions: list[Definition]) -> int:
    return sum(axis.kind == "sequential" for definition in definitions for axis in definition.axes)


def matching_axes(reader: Definition, read: Expression) -> Matching:
    """For each parallel axis of the reader that runs along one of the producer's: that axis, and if backwards."""
    found: Matching = {}
    for axis, index in indices_of(read).items():
        for own in reader.axes if axis not in reader.axes and axis.kind != "leaf" else ():
            runs_along = index in (algebra.at(own), flipped(own, algebra.at(own)))
            if runs_along and own.kind == "parallel" and own not in found and _length(own, found) is axis.length:
                found[own] = axis, index is not algebra.at(own)
                break
    return found


def _values(matching: Matching) -> dict[Axis, Expression]:
    return {
        own: flipped(axis, algebra.at(axis)) if backwards else algebra.at(axis)
        for own, (axis, backwards) in matching.items()
    }


def _length(axis: Axis, matching: Matching) -> Expression:
    return algebra.substitute(axis.length, _values(matching))


def _try(nest: Nest, definition: Definition, matching: Matching, cycles: dict[Definition, int]) -> bool:
    kept = [axis for axis in definition.axes if axis not in matching]
    moved = [axis for axis, _ in matching.values()]
    axes = closure([*kept, *moved])
    if not matching or len(axes) != len(definition.axes):
        return False
    body = algebra.substitute(definition.body, _values(matching))
    for read in reads(Definition("", axes, body, None)):
        # A read of a later step would turn the loop's order against itself.
        first = next(((axis, steps) for axis, steps in distances(read).items() if steps != 0), None)
        if first and first[0] in moved and read.detail is not definition and (first[1] or -1) < 0:
            return False
        # One that needs the whole of another loop starts late, and is better off with all its steps as rows.
        if first and first[0] not in axes and cycles.get(read.detail) == cycles[definition]:
            return False
    move_along(nest, definition, matching)
    return True


def move_along(nest: Nest, definition: Definition, matching: Matching) -> None:
    old_axes, definition.body = definition.axes, algebra.substitute(definition.body, _values(matching))
    definition.axes = closure(matching[axis][0] if axis in matching else axis for axis in old_axes)
    rule = functools.partial(_reindexed, definition, old_axes, matching)
    for reader in nest.definitions:
        if definition in sources(reader):
            reader.body = algebra.rewrite(reader.body, rule, nest.labels)


def _reindexed(definition: Definition, old_axes: tuple[Axis, ...], matching: Matching, part: Expression) -> Expression:
    if part.operation != "read" or part.detail is not definition:
        return part
    old = dict(zip(old_axes, part.operands, strict=True))
    new = dict(old)
    for own, (axis, backwards) in matching.items():
        new[axis] = algebra.substitute(flipped(own, algebra.at(own)), old) if backwards else old[own]
    return algebra.read(definition, [new[axis] for axis in definition.axes])
