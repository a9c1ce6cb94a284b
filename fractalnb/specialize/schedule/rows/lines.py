"""Making rows of the lines of a tensor, where each line goes along a list without the others, as a head does."""

from __future__ import annotations

from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import outer_leaf_axis
from fractalnb.specialize.rewrite.reindex import rename_axes
from fractalnb.specialize.schedule.forming import Forming
from fractalnb.specialize.schedule.rows.work import are_alike, find_work


def list_depth(definition: Definition) -> int:
    return sum(axis.kind != "leaf" for axis in definition.axes)


def line_sources(forming: Forming, seed: Definition, most: int) -> list[Definition]:
    """`seed`, and the equations that only it needs, and of which each of its lines needs only the same line.

    They have the rows of `seed`, then at most one more, and then the line. None has more work than `most` for one
    line of an element of a list.
    """
    depth, members = list_depth(seed), [seed]
    rows, lines = seed.axes[:depth], seed.axes[depth].size

    def is_affordable(source: Definition) -> bool:
        place = list_depth(source)
        if not 0 <= place - depth <= 1 or place == len(source.axes) or not are_alike(source.axes, rows):
            return False
        lists, (line, *columns) = source.axes[depth:place], source.axes[place:]
        if line.size != lines or any(axis.kind != "parallel" for axis in lists):
            return False
        work = find_work(replace(source, axes=(*source.axes[:depth], line, *lists, *columns)), depth + 1)
        return work is not None and work.ragged <= 1 and work.amount <= most

    def is_own(reader: Definition, read: Expression) -> bool:
        indices = *read.operands[:depth], read.operands[list_depth(read.detail)]
        return indices == tuple(map(algebra.at, (*reader.axes[:depth], reader.axes[list_depth(reader)])))

    def may_join(source: Definition) -> bool:
        if source in members or source in forming.stage_of or source.kind not in ("plain", "materialized"):
            return False
        if source in forming.cycles or not forming.may_share_a_stage(seed, source) or not is_affordable(source):
            return False
        return all(
            reader in members and all(is_own(reader, read) for read in forming.reads[reader] if read.detail is source)
            for reader in forming.readers[source]
        )

    while found := next((x.detail for each in members for x in forming.reads[each] if may_join(x.detail)), None):
        members.append(found)
    return members


def put_lines_first(nest: Nest, members: list[Definition]) -> None:
    """Give what `line_sources` found one axis for their lines, which comes before their inner lists.

    No element moves, since a buffer has its list axes outside those of its tensor, whatever their order here.
    """
    depth = list_depth(members[0])
    line = outer_leaf_axis(members[0].axes[depth])
    changes: dict[Definition, dict[Axis, Axis]] = {}
    lists: dict[tuple[Expression, Expression], Axis] = {}  # those of one length share an axis, and so its table
    for each in members:
        place = list_depth(each)
        changes[each] = {each.axes[place]: line}
        for axis in each.axes[depth:place]:
            changes[each][axis] = lists.setdefault((axis.length, axis.capacity), replace(axis, number=line.number + 1))
    rename_axes(nest, changes)
