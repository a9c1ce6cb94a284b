"""Which elements of a chain's tiles a thread holds, and expressions evaluated there. Each warp has 16 rows."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.chain import Factors, State, Step, Store
from fractalnb.ir.expression import BOOL, Axis, Expression
from fractalnb.ir.tile import WARP_GROUP, Tile
from fractalnb.specialize.analysis.addresses import QUAD
from fractalnb.specialize.schedule.chains.stage import ChainStage
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held
from fractalnb.specialize.tile.layouts import RUN, own_columns, own_rows
from fractalnb.specialize.tile.placement import named


@dataclass
class StepEvaluator(Evaluator):
    def _in_registers(self, read: Expression) -> bool:
        return isinstance(read.detail, Step)


class ChainSite(ABC):
    """Each kind of chain learns in its own way where its task stands, and fills the `bindings`."""

    def __init__(self, task: Task, stage: ChainStage) -> None:
        self.task, self.builder = task, task.builder
        self.chain, self.shape, self.axis_map = stage.chain, stage.shape, stage.chain.axis_map
        self.thread = held(task.kernel.thread, WARP_GROUP * self.shape.groups - 1)
        _, self._warp_down, self.quad, self.lane = algebra.split_index(self.thread, [1, 4 * self.shape.down, 8, QUAD])
        self.bindings: dict[Axis, Binding] = {}  # of the task's points, and of the thread's rows
        self.column_tile = algebra.ZERO  # which part of a split column the task has
        self.round = algebra.ZERO  # of the loop

    @abstractmethod
    def tabulate(self, expression: Expression) -> Value | None:
        """Its value, if the plan has that in a table."""

    @abstractmethod
    def is_in_registers(self, factors: Factors) -> bool:
        """Whether their left operand passes through registers."""

    @abstractmethod
    def store_conditions(self, store: Store) -> list[Expression]:
        """Those for a thread to write an element."""

    def own_rows(self) -> Expression:
        first = algebra.affine([(self._warp_down, 16), (self.quad, 1)])
        return own_rows(self.task, named(self.task, first, "own_row"))

    # Columns

    def block_start(self, column: Axis) -> Expression:
        """The first of a column that the block holds."""
        if column is self.axis_map.loop:
            return algebra.multiply(self.round, self.shape.width(column))
        return algebra.multiply(self.column_tile, self.shape.span(column) * (column is self.shape.split))

    def group_start(self, column: Axis) -> Expression:
        across = algebra.quotient(self.thread, WARP_GROUP * self.shape.down)
        shift = algebra.multiply(across, self.shape.width(column) * (column is self.shape.split))
        return algebra.add(self.block_start(column), shift)

    def bind_column(self, column: Axis, run: int = RUN) -> Binding:
        index = own_columns(self.task, self.group_start(column), self.lane, self.shape.width(column), run)
        inside = algebra.less(index, column.length)
        return Binding(index, () if inside is algebra.TRUE else (inside,), run)

    def shape_of(self, column: Axis | None, rows: int = 2) -> tuple[int, int]:
        return rows, self.shape.width(column) // QUAD if column else 1

    # Evaluation

    def evaluator(self, more: dict[Axis, Binding]) -> Evaluator:
        """A new one each time, so that it remembers nothing that may have changed. The builder shares common terms."""
        loop = {self.axis_map.loop: Binding(self.round)} if self.axis_map.loop and not self.axis_map.cut else {}
        return StepEvaluator(self.task, {**self.bindings, **loop, **more}, self.tabulate)

    def in_layout(self, column: Axis | None, run: int = RUN) -> Evaluator:
        return self.evaluator({column: self.bind_column(column, run)} if column else {})

    def __call__(self, expression: Expression) -> Value:
        return self.in_layout(self.axis_map.column_of(expression))(expression)

    def plain(self, expression: Expression) -> Value:
        """For one that has no axes."""
        return Evaluator(self.task, {})(expression)

    def whole(self, value: Value, column: Axis | None, rows: int = 2) -> Value:
        """`value` with an element for each that the thread holds."""
        return self.builder.spread(value, Tile(value.type.dtype, self.shape_of(column, rows)))

    def is_first(self, step: Step) -> Expression:
        """Of a warp group's threads that hold the same elements of `step`, one writes them."""
        if self.axis_map.has_rows(step.axes):
            return algebra.TRUE if step.column else algebra.equal(self.lane, 0)
        return algebra.less(self.thread, QUAD if step.column else 1)

    def amend(self, needed: Value, values: Sequence[Value], change: Callable[[], Sequence[Value]]) -> tuple[Value, ...]:
        """`change()` in the warps where `needed` holds for any element, and `values` in the rest."""
        if needed.type.shape:
            needed = self.builder.call("any_in_warp", [needed], Tile(BOOL))
        with self.builder.region(sealed=True) as block:
            block.results = tuple(change())
        return self.builder.effect("amend", [needed, *values], [value.type for value in values], [block])

    def within(self, value: Value, column: Axis, fill: float, rows: int = 2) -> Value:
        """`value`, with `fill` beyond the end of its column."""
        value, conditions = self.whole(value, column, rows), self.bind_column(column).conditions
        if not conditions:
            return value

        def filled() -> list[Value]:
            dtype = value.type.dtype
            return [
                self.builder.pointwise("where", dtype, self(conditions[0]), value, self.builder.constant(fill, dtype))
            ]

        if column is not self.axis_map.loop:
            return filled()[0]
        end = algebra.add(self.block_start(column), self.shape.width(column))
        return self.amend(self(algebra.less(column.length, end)), [value], filled)[0]

    # The loop

    def as_state(self, state: State, value: Expression) -> Value:
        return self.whole(self(value), state.column) if state.axes else self(value)

    def copies(self, values: Sequence[Value]) -> list[Value]:
        """For the loop to carry, since it overwrites them."""
        return [self.builder.copy(value, value.name) for value in values]

    def loop(self, start: int, carries: Sequence[Value], body: Callable[..., Sequence[Value]]) -> tuple[Value, ...]:
        """The rounds from `start` on."""
        assert self.axis_map.loop is not None
        count = self.round_count

        def one_round(index: Value, *values: Value) -> Sequence[Value]:
            self.round = held(self._round_number(index), max(count.high - 1, 0))
            return body(*values)

        name = "piece" if self.axis_map.cut else self.axis_map.loop.name
        finals = self.builder.loop(name, self.builder.constant(start), self(count), 1, carries, one_round)
        self.round = algebra.ZERO
        return finals

    def _round_number(self, index: Value) -> Value:
        """The loop's index, as expressions are to see it."""
        return index

    @functools.cached_property
    def round_count(self) -> Expression:
        loop = self.axis_map.loop
        assert loop is not None
        if not self.axis_map.cut:
            return loop.length
        return algebra.add(algebra.quotient(algebra.subtract(loop.length, 1), self.shape.width(loop)), 1)
