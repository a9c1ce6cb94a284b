"""A row stage as tile IR: a team of threads takes a row, and goes through the equations in order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, Expression, find
from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import Tile, Tiling
from fractalnb.specialize.analysis.addresses import address
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.schedule.rows.layout import RowLayout
from fractalnb.specialize.schedule.rows.stage import RowStage
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.evaluation import Evaluator, Task
from fractalnb.specialize.tile.rows.evaluation import Row, RowEvaluator
from fractalnb.specialize.tile.rows.threads import RowIndices, RowTeam


def lower_rows(task: Task, tiling: Tiling, stage: RowStage) -> Block[Tile]:
    kernel = task.kernel
    lowering = RowLowering(RowTeam(task, tiling), stage.layout(kernel.group, tiling.lanes))
    lowering.step(lowering.outermost())
    if tiling.shared_bytes and kernel.group.has_waits and not kernel.persistent:
        lowering.team.barrier("the block's next task may overwrite what is read above")
    return task.builder.finish()


class RowLowering:
    def __init__(self, team: RowTeam, layout: RowLayout) -> None:
        self.team, self.layout, self.stage, self.builder = team, layout, layout.stage, team.builder
        shared = {
            each: team.shared(f"{each.name}_shared", each.dtype, kept * layout.copies)
            for each, kept in layout.shared.items()
        }
        self.row = Row(team, layout, shared, self.stage.definitions[0])
        self._late: list[Callable[[], object]] = []

    def outermost(self) -> Evaluator:
        plain = self.team.row
        return RowEvaluator(plain.task, plain.bindings, plain.tabulate, row=self.row)

    def step(self, evaluate: Evaluator) -> None:
        layout, unordered = self.layout, set[Definition]()
        for definition in self.stage.definitions:
            self.row.equation, self.builder.location = definition, definition.location
            evaluate.task.nest.labels.setdefault(definition.body, (definition.name, definition.location))
            needed = {
                read.detail.name
                for read in find("read", definition.body)
                if read.detail in unordered and self.stage.serves(read)
                if self.stage.steps_back(read) == 0 and layout.in_registers(definition, read) is None
            }
            if needed:
                self.team.barrier(f"{', '.join(sorted(needed))}: written above, read below")
                unordered.clear()
            self.for_each_element(evaluate, definition, functools.partial(self._compute, definition))
            unordered.add(definition)
        while self._late:
            self._late.pop(0)()

    def _compute(self, definition: Definition, evaluate: Evaluator) -> None:
        value = self.row.values[definition, 0] = evaluate(definition.body)
        self._keep(evaluate, definition, value)

    def for_each_element(
        self, evaluate: Evaluator, definition: Definition, action: Callable[[Evaluator], None], depth: int = 0
    ) -> None:
        """Bind the axes that it has inside the row, from that `depth` on."""
        axes = self.layout.works[definition].inner[depth:]
        if not axes:
            action(evaluate)
            return
        axis, spread = axes[0], self.layout.spreads[definition][axes[0]]

        def rest(each: RowIndices) -> list[Value]:
            self.for_each_element(evaluate.binding({axis: each.binding}), definition, action, depth + 1)
            return []

        if spread.whole:
            rest(self.team.indices(spread, algebra.ZERO, axis.length))
        else:
            self.row.passes(evaluate, axis, rest, shuffles=definition.body.reduces)

    def share(self, evaluate: Evaluator, read: Expression, value: Value) -> Expression:
        """Write the element that `read` names to shared memory. Gives the condition for it to have a place there."""
        position, near = self.row.shared_position(read)
        mask = self.row.shared_mask(evaluate, read, None, self._is_first(read.detail), near)
        self._store(evaluate, self.row.shared[read.detail], position, value, mask)()
        return near

    def stored(self, definition: Definition) -> tuple[Expression, Expression]:
        """The element of its buffer that it goes to, and the condition for anything to need it there."""
        return algebra.read_in_place(definition), algebra.TRUE

    def _keep(self, evaluate: Evaluator, definition: Definition, value: Value) -> None:
        """Write a value wherever other threads or stages will look for it."""
        layout, read = self.layout, algebra.read_in_place(definition)
        near = self.share(evaluate, read, value) if definition in self.row.shared else algebra.TRUE
        read, far = self.stored(definition) if definition in layout.buffered else (read, algebra.negate(near))
        if far is algebra.FALSE:
            return
        if (body := definition.body).operation == "cast" and is_half(body) and body.operands[0].dtype == FLOAT32:
            value = evaluate(body.operands[0])  # which the store rounds
        mask = evaluate.mask(definition.axes, None, self.team.exists, self._is_first(definition), far)
        store = self._store(evaluate, self.row.buffer(definition), address(read), value, mask)
        whole = all(layout.spreads[definition][axis].whole for axis in layout.works[definition].inner)
        if whole and definition not in layout.exchanged:
            self._late.append(store)  # a store in between would hold up the next equation's loads
        else:
            store()

    def _is_first(self, definition: Definition) -> Expression:
        """Of the threads that hold the same elements, one stores them."""
        spreads, lane = self.layout.spreads[definition], self.team.lane
        shared = [spreads[axis] for axis in self.layout.works[definition].inner if spreads[axis].threads > 1]
        if not shared:
            return algebra.equal(lane, 0)
        if math.prod(spread.threads for spread in shared) == self.team.size:
            return algebra.TRUE
        apart, reach = min(each.apart for each in shared), max(each.apart * each.threads for each in shared)
        return algebra.all_of([algebra.less(lane, reach), algebra.equal(algebra.remainder(lane, apart), 0)])

    def _store(
        self, evaluate: Evaluator, target: Value, position: Expression, value: Value, mask: Value
    ) -> Callable[[], object]:
        index = self.team.widen(evaluate(position), broadcast(BOOL, value, mask).shape or (1, 1))
        width = evaluate.width(position, target.type.dtype)
        return functools.partial(self.builder.effect, "store", [target, index, value, mask], width=width)
