"""Where the task of a streamed chain stands. It reads that from its own line of the kernel's table."""

from __future__ import annotations

import math
import re

from fractalnb.ir import algebra
from fractalnb.ir.chain import Factors, PipelineKey, Store
from fractalnb.ir.expression import INDEX, LARGEST_INDEX, Expression, find
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.tile import RowColumn, Tile
from fractalnb.specialize.schedule.chains.stage import ChainStage
from fractalnb.specialize.schedule.chains.streamed.operands import place_operands
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.chains.site import ChainSite
from fractalnb.specialize.tile.evaluation import Binding, Task, held
from fractalnb.specialize.tile.placement import named


class StreamedSite(ChainSite):
    def __init__(self, task: Task, stage: ChainStage) -> None:
        super().__init__(task, stage)
        self.operands = place_operands(self.chain)
        self.lefts = [key for key in self.operands if isinstance(key, Expression)]
        for place, axis in enumerate(self.axis_map.points):
            self.bindings[axis] = Binding(named(task, self.field(f"point_{place}", algebra.at(axis).high), axis.name))
        self._place_tile()
        self._bind_rows(self.own_rows())

    def field(self, name: str, high: int = LARGEST_INDEX) -> Expression:
        return held(self.task.kernel.fields.setdefault(name, Variable(Tile(INDEX), name)), high)

    def _place_tile(self) -> None:
        """`_top` counts rows and lines together, and `_row_count` is how many of the tile's exist."""
        shape, lines = self.shape, math.prod(axis.size or 0 for axis in self.axis_map.lines)
        one_leaf = not self.axis_map.rows
        tiles = -(-lines // shape.rows) if one_leaf else LARGEST_INDEX // shape.rows
        self._top = algebra.multiply(self.field("row_tile", tiles - 1), shape.rows) if tiles > 1 else algebra.ZERO
        if len(self.axis_map.rows) > 1:
            self._top = self.field("top", LARGEST_INDEX - shape.rows)
        if one_leaf and (tiles == 1 or lines % shape.rows == 0):
            self._row_count = algebra.constant(min(lines, shape.rows))
        else:
            self._row_count = self.field("row_count", shape.rows)
        if shape.column_tiles > 1:
            self.column_tile = self.field("column_tile", shape.column_tiles - 1)

    def _bind_rows(self, row: Expression) -> None:
        axis_map, task = self.axis_map, self.task
        exists = self._exists = algebra.less(row, self._row_count)
        sizes = [axis.size or 0 for axis in axis_map.lines]
        number, *lines = algebra.split_index(algebra.add(self._top, row), [1, *sizes] if axis_map.rows else sizes)
        indices = [number, *lines]
        if len(axis_map.rows) > 1:
            stage, operands = task.stage, (self.plain(number), self.plain(exists))
            tables = (task.parameter(RowColumn(stage, algebra.at(axis)), f"rows_{axis.name}") for axis in axis_map.rows)
            type = broadcast(INDEX, *operands)
            indices[:1] = (held(self.builder.value("load", [table, *operands], type, width=1)) for table in tables)
        conditions = () if exists is algebra.TRUE else (exists,)
        self.bindings |= {axis: Binding(at, conditions) for axis, at in zip(axis_map.packed, indices, strict=True)}

    def window(self, key: PipelineKey) -> tuple[Expression, Expression]:
        """The first row of an operand that the block takes now, and how many there are from that one on."""
        placed, first, count = self.operands[key], self._top, self._row_count
        if isinstance(key, tuple):
            count = algebra.subtract(placed.down.length, first := self.block_start(placed.down))
        return first, algebra.minimum(count, algebra.subtract(placed.limit, first)) if placed.limit else count

    def is_in_registers(self, factors: Factors) -> bool:
        return factors.left not in self.operands

    def store_conditions(self, store: Store) -> list[Expression]:
        conditions, split = [self._exists, store.condition, self.is_first(store)], self.shape.split
        if split and store.column is not split:  # each part of that column has computed it
            conditions.append(algebra.equal(self.group_start(split), 0))
        return conditions

    def tabulate(self, expression: Expression) -> Value | None:
        """What follows from the task's points and the lengths alone is in its line of the table."""
        if not (expression.planned and expression.dtype == INDEX and expression.axes <= set(self.axis_map.points)):
            return None
        lookups = find("lookup", expression)
        if not lookups or find("register", expression):
            return None
        tabled = self.task.kernel.tabled
        stem = re.sub(r"\W+", "_", lookups[0].detail.name, flags=re.ASCII)
        value: Value = self.field(tabled.setdefault(expression, f"at{len(tabled)}_{stem}")).detail
        return value
