"""Which rows and points a task holds, and how it stores what it has computed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import ADDRESS, INDEX, Axis, Expression, find
from fractalnb.ir.nest import Definition
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import COMPUTE_THREADS, RowColumn, Tile, Tiling
from fractalnb.specialize.analysis.addresses import address
from fractalnb.specialize.analysis.axes import point_indices, widest
from fractalnb.specialize.analysis.dependence import is_in_place, reads
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held

# Moves a result between threads before it is stored, and gives the indices that each then holds.
Arrangement = Callable[[Definition, Value], tuple[Evaluator, Value]]


def row_extent(stage: Stage, axis: Axis) -> Expression:
    """How far the plan lists a row axis. Rows are listed once for all points, so this cannot depend on those."""
    return axis.capacity if axis.capacity.axes <= set(stage.rows) else widest(axis)


def uneven_axis(group: Group) -> Axis | None:
    """The outermost row axis of a grid, if its length follows from the points, as where each list has its own matrix.

    A cell then takes only the first of the listed rows, so nothing is padded to the longest list.
    """
    stage = group.stages[0]
    if group.has_waits or not stage.rows or group.sort_axis(stage.rows) is not None:
        return None
    follows = stage.rows[0].capacity.axes
    return stage.rows[0] if follows and follows <= set(stage.points) else None


def has_row_table(group: Group, stage: Stage) -> bool:
    """Regular rows in their own order need none: a division finds them.

    Nor do ragged ones where no task waits. There a few more loads cost less than the host's time to fill a table.
    """
    if stage.tabled or group.sort_axis(stage.rows) is not None:
        return True
    ragged = any(row_extent(stage, axis).axes for axis in stage.rows)
    return ragged and (group.has_waits or any(row_extent(stage, axis) is not axis.capacity for axis in stage.rows))


def field(task: Task, name: str) -> Expression:
    return held(task.kernel.fields[name])


def thread(task: Task) -> Expression:
    return held(task.kernel.thread, COMPUTE_THREADS - 1)


def first_row(task: Task, tiling: Tiling, down: Expression, dtype: np.dtype = INDEX) -> Expression:
    """Of this block's tile, in the task that is `down` from the top of its cell."""
    rank = held(task.kernel.rank, tiling.blocks - 1) if tiling.blocks > 1 else algebra.ZERO
    return algebra.affine([(down, tiling.task_rows), (rank, tiling.rows)], dtype)


def ramp(task: Task, direction: str, count: int, run: int, stride: int) -> Expression:
    shape = (count, 1) if direction == "down" else (1, count)
    value = task.builder.value("iota", (), Tile(INDEX, shape), True, direction=direction, run=run, stride=stride)
    return held(value, (count - 1) // run * stride + (count - 1) % run)


def named(task: Task, index: Expression, name: str) -> Expression:
    """`index`, computed once under that name."""
    if algebra.is_constant(index):
        return index
    value = Evaluator(task, {})(index)
    if value in task.kernel.fields.values():
        value = task.builder.value("name", [value], value.type)
    value.name = value.name or name
    return held(value, index.high)


def agreed(task: Task, index: Expression) -> Expression:
    """An `index` that is the same in a whole warp, in a form that shows the assembler so.

    Behind a branch on anything else it uses no uniform registers, and moves each descriptor of each `wgmma` into one.
    """
    value, builder = Evaluator(task, {})(index), task.builder
    return held(builder.effect("shuffle_from", [value, builder.constant(0)], [value.type])[0], index.high)


def _within_length(axis: Axis, index: Expression) -> tuple[Expression, ...]:
    return (algebra.less(index, axis.length),)


def row_may_exist(task: Task, row: Expression) -> Expression:
    """Whether a product's tile has a live row from this one on."""
    if task.kernel.batched_cells > 1:
        return algebra.less(algebra.quotient(row, task.kernel.batched_cell_rows), field(task, "members"))
    return algebra.less(algebra.quotient(row, max(task.stage.line_count, 1)), field(task, "row_count"))


def _cell_of(task: Task, row: Expression) -> tuple[Callable[[str], Expression], Expression]:
    """The fields of the cell that a row of the task lies in, and the row's place in that cell."""
    kernel = task.kernel
    if kernel.batched_cells == 1:
        return functools.partial(field, task), row
    member, row = algebra.split_index(row, [1, kernel.batched_cell_rows])
    names, plain = list(kernel.fields), Evaluator(task, {})

    def own_field(name: str) -> Expression:
        if name in kernel.weight_fields:
            return field(task, name)
        place = algebra.flat_index(
            [algebra.add(held(kernel.cell), member), names.index(name)], [1, len(names)], ADDRESS
        )
        operands = [task.parameter("cells", "cells"), plain(place), plain(algebra.less(member, field(task, "members")))]
        return held(task.builder.value("load", operands, broadcast(INDEX, *operands), True, width=1))

    return own_field, row


def bind_rows(task: Task, row: Expression, lines: list[Expression], *also: Expression) -> tuple[Evaluator, Expression]:
    """An evaluator for row number `row` of the task's cell, and the condition for that row to exist."""
    stage, group, builder = task.stage, task.kernel.group, task.builder
    own_field, row = _cell_of(task, row)
    exists = named(task, algebra.all_of([algebra.less(row, own_field("row_count")), *also]), "row_exists")
    number = named(task, algebra.add(own_field("first_row"), row), "row")
    tabled = has_row_table(group, stage)

    def tabulate(expression: Expression) -> Value | None:
        """What follows from the row and the lengths alone costs one load, made before it is needed."""
        if not (tabled and expression.planned and expression.dtype == INDEX and expression.axes):
            return None
        if not expression.axes <= set(stage.rows) or not (expression.operation == "axis" or find("lookup", expression)):
            return None
        name = next((part.detail.name for part in find("lookup", expression)), None) or expression.detail.name
        operands = [task.parameter(RowColumn(stage, expression), f"rows_{name}"), plain(number), plain(exists)]
        value = builder.value("load", operands, broadcast(INDEX, *operands), True, width=1)
        value.name = name
        return value

    plain = Evaluator(task, {})
    if tabled:
        indices = [held(tabulate(algebra.at(axis)) or plain(number)) for axis in stage.rows]
    else:
        extents = [row_extent(stage, axis) for axis in stage.rows]
        is_ragged = any(each.axes for each in extents)  # its tables are read with no mask
        safe = algebra.pointwise("where", exists, number, algebra.ZERO) if is_ragged else number
        indices = point_indices(stage.rows, safe, extents)
    bindings = {axis: Binding(index, (exists,)) for axis, index in zip(stage.lines, lines, strict=True)}
    for axis, index in zip(stage.rows, indices, strict=True):
        exact = row_extent(stage, axis) is axis.length
        within = () if exact else _within_length(axis, index)
        if stage.definitions[0].scatters:  # it may be writing that very length, which no idle thread may then load
            within = tuple(algebra.choose(exists, each, algebra.FALSE) for each in within)
        bindings[axis] = Binding(index, (exists, *within))
    for place, axis in enumerate(stage.points):
        index = named(task, own_field(f"point_{place}"), axis.name)
        # The plan lists only the live rows along the axis that it sorted them by.
        listed = axis.capacity.axes <= set(stage.points) or axis is group.sort_axis(stage.rows)
        conditions = () if listed and axis.capacity is axis.length else _within_length(axis, index)
        varies = task.kernel.batched_cells > 1 and f"point_{place}" not in task.kernel.weight_fields
        bindings[axis] = Binding(index, (exists,) * varies + conditions)
    return Evaluator(task, bindings, tabulate), exists


def bind_run(axis: Axis, index: Expression, run: int, *also: Expression) -> Binding:
    """The binding of a tensor axis that a tile may overhang."""
    return Binding(index, (*also, algebra.less(index, axis.length)), run)


def store_all(evaluate: Evaluator, exists: Expression, arrange: Arrangement | None = None) -> None:
    """Compute the stage's equations, then store them: a store in between would hold up the next one's loads."""
    task, builder = evaluate.task, evaluate.task.builder
    values = task.computed = {}

    def compute(definition: Definition) -> None:
        if definition not in values:
            for read in reads(definition):
                if read.detail in task.stage.definitions and is_in_place(read):
                    compute(read.detail)
            builder.location = definition.location
            body = algebra.store_of(definition)[0]
            task.nest.labels.setdefault(body, (definition.name, definition.location))
            values[definition] = evaluate(body)

    for definition in task.stage.definitions:
        compute(definition)
    for definition, value in values.items():
        builder.location = definition.location
        placed, value = arrange(definition, value) if arrange else (evaluate, value)
        _, target, condition = algebra.store_of(definition)
        mask = placed.mask(definition.axes, None, algebra.all_of([exists, condition]))
        if definition.kind == "alarm":
            alarms = task.parameter("alarms", "alarms")
            builder.effect("alarm", [alarms, value, mask], index=task.nest.alarms.index(definition))
            continue
        position = address(target)
        builder.store(
            task.buffer(target.detail), placed(position), value, mask, placed.width(position, definition.dtype)
        )
