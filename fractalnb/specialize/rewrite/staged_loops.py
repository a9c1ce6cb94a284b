"""Setting aside the equations that are to become staged chains, before other rewrites take them apart."""

from __future__ import annotations

import functools
from collections.abc import Collection

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.program import Function, Type
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.skeleton import Statement, walk
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.dependence import indices_of, recurrences, sources
from fractalnb.specialize.analysis.instructions import tensor_instruction
from fractalnb.specialize.rewrite.fuse import drop_dead

_MOST_TERMS = 8  # of a sum over a list, such as that of the parts of a matrix, which is written out


def derived_loops(function: Function, schedule: Schedule, target: Target) -> set[Statement[Type]]:
    """The derived loops whose products the tensor cores may take. Any other is compiled as the user's loops are."""
    kinds = ["pieces"] * (schedule.fuse and schedule.pack)
    kinds += ["staged", "tiles"] * bool(schedule.fuse and schedule.chains and tensor_instruction(schedule, target))
    return {each for each in walk(function.body) if each.attributes.get("derived") in kinds}


def gather_staged_loops(nest: Nest) -> None:
    """Write into the equations of a staged chain what only adds up another one's parts, or follows from indices.

    Before:
        reduce_list.2[..., line, column] = sum(k < 2: ...[..., k, line, column])
    After:
        materialized reduce_list.2[..., line, column] = float32(...[0, ...]) + float32(...[1, ...])
    """
    members = [each for each in nest.definitions if each.staged]
    cycles: Collection[Definition] = recurrences(nest.definitions) if members else ()

    for member in members:
        if (loop := member.staged) and member.body.reduces:
            lists = (axis for axis in member.axes if axis.kind != "leaf" and axis not in loop.axes)
            loop.inner = next(lists, loop.inner)

    def is_in_a_loop(definition: Definition) -> bool:
        return bool(definition.staged and definition.staged.inner in definition.axes)

    @functools.cache
    def joins(definition: Definition) -> bool:
        counts = (each.operands[1] for each in find("reduce", definition.body))
        if definition.kind != "plain" or not all(map(_is_short, counts)):
            return False
        if definition.staged:
            own = *definition.staged.axes, definition.staged.inner
            return any(axis.kind != "leaf" and axis not in own for axis in definition.axes)
        reads = find("read", definition.body)
        inside = (isinstance(x.detail, Definition) and x.detail is not definition for x in reads)
        return all(inside) and definition not in cycles and all(x.staged or joins(x) for x in sources(definition))

    def is_light(read: Expression) -> bool:
        """A number for each token costs less to compute again than a kernel of its own does."""
        source, leaves = read.detail, sum(axis.kind == "leaf" for axis in read.axes)
        return leaves == 1 and source.kind == "plain" and not (source.staged or source.body.reduces or source in cycles)

    def rule(part: Expression) -> Expression:
        if part.operation == "read" and isinstance(part.detail, Definition) and (joins(part.detail) or is_light(part)):
            return algebra.rewrite(algebra.substitute(part.detail.body, indices_of(part)), rule, nest.labels)
        if part.operation == "reduce" and part.detail[0] == "sum" and _is_short(count := part.operands[1]):
            axis, body = part.detail[1], part.operands[0]
            if any(isinstance(read.detail, Definition) and is_in_a_loop(read.detail) for read in find("read", body)):
                return part
            terms = (algebra.substitute(body, {axis: algebra.constant(index)}) for index in range(count.detail))
            return functools.reduce(functools.partial(algebra.pointwise, "add"), terms)
        return part

    bodies = [algebra.rewrite(each.body, rule, nest.labels) for each in members]
    for member, body in zip(members, bodies, strict=True):
        member.body, member.kind = body, "materialized" if member.kind == "plain" else member.kind
    if members:
        drop_dead(nest)


def _is_short(count: Expression) -> bool:
    return algebra.is_constant(count) and 0 < count.detail <= _MOST_TERMS
