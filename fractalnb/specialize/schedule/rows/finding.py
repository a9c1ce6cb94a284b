"""Finding the equations that one team of threads can go through, a row at a time."""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find, subexpressions
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.axes import new_axis, outer_leaf_axis
from fractalnb.specialize.analysis.dependence import is_carried
from fractalnb.specialize.analysis.reductions import has_contiguous_results
from fractalnb.specialize.schedule.forming import Forming, in_order
from fractalnb.specialize.schedule.rows.lines import line_sources, list_depth, put_lines_first
from fractalnb.specialize.schedule.rows.stage import RowStage
from fractalnb.specialize.schedule.rows.work import RowWork, are_alike, find_work

_MOST_EQUATIONS = 24
# One team does all the work of its row. Past these amounts, spreading it over the GPU is worth another stage.
_LARGEST_ROW = 1 << 14
_LARGEST_ELEMENT = 2048  # of a list inside the row
_LIGHT_ELEMENT = 32  # the same outside a recurrence, where another stage is cheaper
_WIDEST_SUM = 256  # elements in each term of a reduction along a list, if they have several lines
_FEWEST_TERMS = 16  # for a reduction to be worth a team by itself


def form_row_stages(forming: Forming) -> None:
    """Grow a stage around each reduction, from the equations that use the same row.

    Reductions with the fewest axes have the widest rows, so they go first.

    Before:
        total[x_index] = sum(k < 64: xs[x_index, k])
        result[result_i, column] = divide(xs[result_i, column], total[result_i])

    After:
        RowStage(total, result): rows x_index
    """
    seeds = [each for each in forming.nest.definitions if each.body.reduces]
    for seed in seeds:
        _form_by_lines(forming, seed)
    for seed in sorted(seeds, key=list_depth):
        if seed in forming.stage_of:
            continue
        grown = {depth: _grow(forming, seed, depth) for depth in range(len(seed.axes), -1, -1)}
        depth = max(grown, key=lambda depth: len(grown[depth]))
        counts = (reduction.operands[1].high for reduction in find("reduce", seed.body))
        if len(grown[depth]) > (max(counts) < _FEWEST_TERMS):
            _share_axes(forming.nest, grown[depth], depth)
            _claim(forming, grown[depth], depth)


def _form_by_lines(forming: Forming, seed: Definition) -> None:
    """Where each line of a sum along a list needs a team of its own, that team also computes the line's weights."""
    depth = list_depth(seed)
    if seed in forming.stage_of or seed in forming.cycles or len(seed.axes) < depth + 2 or _work(forming, seed, depth):
        return
    work = _work(forming, seed, depth + 1)
    if work is None or not work.has_ragged_reduction:
        return
    # The team reads that much for each element of the list anyway, so the stage is no less parallel than its sum.
    members = line_sources(forming, seed, work.amount)
    if any(list_depth(each) > depth for each in members):
        _share_axes(forming.nest, members, depth)
        put_lines_first(forming.nest, members)
        _claim(forming, members, depth + 1)


def _work(forming: Forming, definition: Definition, depth: int) -> RowWork | None:
    work = find_work(definition, depth)
    if work is None or work.ragged > 1 or (work.ragged and work.amount > _LARGEST_ELEMENT):
        return None
    if definition in forming.cycles and any(axis.kind == "sequential" for axis in work.inner):
        return None
    if work.bound and work.inner and work.inner[0] is definition.axes[0] and work.inner[0].kind != "leaf":
        return None  # one team would do what a list of reductions spreads over the GPU
    if work.has_ragged_reduction and len(work.inner) > 1 and work.amount > _WIDEST_SUM and not work.pools_across:
        return None  # each thread would take all the terms in turn. With a team for each line, they share them.
    columns = [axis for axis in definition.axes[-1:] if axis.kind == "leaf" and not work.inner]
    if any(has_contiguous_results(each, axis) for axis in columns for each in find("reduce", definition.body)):
        return None  # with a team for each column, no two threads would read neighbours
    return work


def _reads_among(forming: Forming, members: Sequence[Definition]) -> list[tuple[Definition, Expression]]:
    return [(reader, read) for reader in members for read in forming.reads[reader] if read.detail in members]


def _is_within(reader: Definition, read: Expression, depth: int) -> bool:
    """Whether it reads the reader's own row and step."""
    return all(index is algebra.at(axis) for axis, index in zip(reader.axes[:depth], read.operands, strict=False))


def _sizes_itself(members: Sequence[Definition]) -> bool:
    lengths = (axis.length for member in members for axis in member.axes)
    return any(read.detail in members for read in find("read", *lengths))


def _grow(forming: Forming, seed: Definition, depth: int) -> list[Definition]:
    first, cycle = _work(forming, seed, depth), forming.cycles.get(seed)
    if first is None or first.ragged > first.has_ragged_reduction:
        return []
    if not first.is_flat and first.amount > _LARGEST_ROW:
        return []
    in_list = any(axis.kind != "leaf" for axis in seed.axes[:depth])

    def is_affordable(work: RowWork) -> bool:
        if not work.ragged:
            return work.amount <= max(_LARGEST_ROW, 2 * first.amount)
        if work.has_ragged_reduction:
            return True
        return bool(first.ragged) and in_list and (cycle is not None or work.amount <= _LIGHT_ELEMENT)

    def fits(members: list[Definition]) -> bool:
        return not _sizes_itself(members) and all(
            _is_within(reader, read, depth) or (cycle is not None and is_carried(read))
            for reader, read in _reads_among(forming, members)
        )

    def may_join(guest: Definition) -> bool:
        if (
            guest in forming.stage_of
            or forming.cycles.get(guest) != cycle
            or not forming.may_share_a_stage(seed, guest)
        ):
            return False
        work = _work(forming, guest, depth)
        if work is None or not is_affordable(work):
            return False
        return guest.axes[:depth] == seed.axes[:depth] or (cycle is None and are_alike(guest.axes, seed.axes[:depth]))

    members = [seed] if fits([seed]) else []
    while len(members) < _MOST_EQUATIONS:
        near = [other for each in members for other in (*_sources(forming, each), *forming.readers[each])]
        # Another reduction of the same product saves reading that again.
        products = (each for each in _sources(forming, seed) if cycle is None and find("dot", each.body))
        near += [other for each in products for other in forming.readers[each] if other.body.reduces]
        larger = ([*members, guest] for guest in dict.fromkeys(near) if guest not in members and may_join(guest))
        found = next((each for each in larger if fits(each) and not forming.passes_through_others(each)), None)
        if found is None:
            break
        members = found
    return members


def _sources(forming: Forming, reader: Definition) -> list[Definition]:
    return [read.detail for read in forming.reads[reader]]


def _share_axes(nest: Nest, members: Sequence[Definition], depth: int) -> None:
    """Give all the members one set of axes for their rows. Reads name places, not axes, so they stay as they are."""
    rows = members[0].axes[:depth]
    if all(member.axes[:depth] == rows for member in members):
        return
    rows = tuple(outer_leaf_axis(axis) if axis.kind == "leaf" else axis for axis in rows)
    for member in (each for each in members if each.axes[:depth] != rows):
        renamed = dict(zip(member.axes, rows, strict=False))
        values = {axis: algebra.at(other) for axis, other in renamed.items()}
        for axis in (axis for axis in member.axes[depth:] if axis.kind != "leaf"):
            length, capacity = (algebra.substitute(each, values) for each in (axis.length, axis.capacity))
            renamed[axis] = new_axis(nest, axis.name, "parallel", length, capacity)
        values = {axis: algebra.at(other) for axis, other in renamed.items()}
        for part in [part for part in subexpressions([member.body]) if part in nest.labels]:
            nest.labels.setdefault(algebra.substitute(part, values), nest.labels[part])
        member.axes = tuple(renamed.get(axis, axis) for axis in member.axes)
        member.body = algebra.substitute(member.body, values)


def _claim(forming: Forming, members: Sequence[Definition], depth: int) -> None:
    axes = members[0].axes[:depth]
    steps = tuple(axis for axis in axes if axis.kind == "sequential" and members[0] in forming.cycles)
    inside = [(reader, read) for reader in members for read in find("read", reader.body) if read.detail in members]
    current = [(reader, read) for reader, read in inside if _is_within(reader, read, depth)]
    stage = RowStage(
        in_order(members, current),
        points=steps,
        rows=tuple(axis for axis in axes if axis.kind != "leaf" and axis not in steps),
        lines=tuple(axis for axis in axes if axis.kind == "leaf"),
        served=frozenset(read for _, read in current),
    )
    forming.claim(stage)
