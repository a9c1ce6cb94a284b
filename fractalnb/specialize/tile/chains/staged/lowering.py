"""A staged chain as tile IR: its fetches, and the steps that write shared memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import (
    ROW,
    SIDE,
    ColumnReduction,
    Fetched,
    Inverse,
    LoopPass,
    Product,
    Staged,
    State,
    Step,
    column_axis,
    steps_in,
)
from fractalnb.ir.expression import INDEX, Expression
from fractalnb.ir.tile import WARP_GROUP, Tile
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.analysis.reductions import COMBINE
from fractalnb.specialize.schedule.chains.stage import ChainStage
from fractalnb.specialize.schedule.chains.staged.memory import pitch_of
from fractalnb.specialize.schedule.chains.staged.order import last_uses, round_of
from fractalnb.specialize.schedule.chains.staged.steps import boxes_of
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.chains.lowering import ChainLowering
from fractalnb.specialize.tile.chains.staged.site import BOX_BYTES, ROW_BYTES, StagedSite
from fractalnb.specialize.tile.dots import Factor, Pair
from fractalnb.specialize.tile.evaluation import Binding, Task, held
from fractalnb.specialize.tile.layouts import reduced
from fractalnb.specialize.tile.panels import await_copies
from fractalnb.specialize.tile.placement import ramp


class StagedLowering(ChainLowering):
    site: StagedSite

    def __init__(self, task: Task, stage: ChainStage) -> None:
        super().__init__(StagedSite(task, stage))
        self._changing = [each for each in stage.chain.fetched if each.inside]
        self._doubled = [each for each in self._changing if stage.shape.places[each].slots > 1]
        self._steps, self._last_uses = stage.chain.steps, last_uses(stage.chain)

    def begin_task(self) -> None:
        if once := [each for each in self.site.chain.fetched if not each.inside]:
            self._fetch(once)
            self._await_fetches()

    def operands(self, product: Product) -> Iterable[Pair]:
        """They are all in place already, so there is no wait to put off."""
        return list(self.pairs(product, self.lefts(product)))

    def factors(self, product: Product, number: int, words: Value | None) -> tuple[Factor, Factor]:
        each, factor = product.factors[number], self.site.factor
        return words or factor(each.left, each.inner, False), factor(each.right, each.inner, True)

    # The loop

    def run_pass(self, own: LoopPass) -> None:
        self._count = self.site.round_count  # which takes a shuffle, so it comes before any branch
        if self._changing:
            self._fetch_round(algebra.ZERO, self._changing)
        with self.site.perhaps():
            super().run_pass(own)

    def one_round(self, own: LoopPass, values: Sequence[Value]) -> list[Value]:
        if self._changing:
            self._await_fetches()
            self._fetch_next(self._doubled)
        else:
            self.site.barrier("what the steps before have written is read below, and what they read is overwritten")
        updates = super().one_round(own, values)
        self._refill(round_of(self.site.chain).stop)
        return updates

    def carry(self, values: dict[State, Expression]) -> list[Value]:
        """The states may follow from staged values. Each is copied as soon as it is computed."""
        self.site.will_read(steps_in(*values.values()))
        return [self.builder.copy(self.site.as_state(state, value), state.name) for state, value in values.items()]

    # Fetching

    def _await_fetches(self) -> None:
        self.builder.location = None
        await_copies(self.site.task.code)
        self.site.barrier("what was fetched has landed", fetched=True)

    def _refill(self, place: int) -> None:
        """A value with one slot is fetched for the next round as soon as this round is done with it."""
        spent = [each for each in self._changing if each not in self._doubled and self._last_uses[each] == place]
        for each in spent:
            self.site.will_write(each)
        self._fetch_next(spent)

    def _fetch_next(self, values: Sequence[Fetched]) -> None:
        if values:
            self._fetch_round(held(self.site.plain(algebra.add(self.site.round, 1))), values)

    def _fetch_round(self, number: Expression, values: Sequence[Fetched]) -> None:
        exists, fetch = self.site.plain(algebra.less(number, self._count)), functools.partial(self._fetch, values)
        self.builder.branch(exists, functools.partial(self.site.in_round, number, fetch), sealed=True)

    def _fetch(self, values: Sequence[Fetched]) -> None:
        for fetched in sorted(values, key=lambda each: not each.asynchronous):
            self.builder.location = fetched.location
            for box, body in enumerate(boxes_of(fetched.body, fetched.width)):
                (self._copy_box if fetched.asynchronous else self._load_box)(fetched, box, body)

    def _copy_box(self, fetched: Fetched, box: int, body: Expression) -> None:
        site, builder, run = self.site, self.builder, VECTOR_BYTES // fetched.dtype.itemsize
        row, piece = algebra.split_index(site.thread, [1, SIDE // run])
        apart = WARP_GROUP * run // SIDE
        later = ramp(site.task, "down", SIDE // apart, 1, apart) if len(fetched.axes) > 1 else algebra.ZERO
        within: list[tuple[algebra.Index, int]]
        if is_half(fetched.body):
            within = [(box * BOX_BYTES, 1), (site.swizzled(row, piece), 1), (later, ROW_BYTES)]
        else:
            pitch = 4 * pitch_of(fetched)
            within = [(4 * box * SIDE, 1), (row, pitch), (later, pitch), (piece, VECTOR_BYTES)]

        def copy() -> None:
            rows, columns = Binding(algebra.add(row, later)), Binding(algebra.multiply(piece, run))
            sources, present = site.evaluator({ROW: rows, column_axis(SIDE): columns}).pointer(body)
            sizes = builder.pointwise("where", INDEX, present, builder.constant(VECTOR_BYTES), builder.constant(0))
            site.task.code.call("copy_async", site.plain(site.address(fetched, *within)), sources, sizes)

        if len(fetched.axes) > 1:
            copy()
        else:
            builder.branch(site.plain(algebra.equal(row, 0)), copy)

    def _load_box(self, fetched: Fetched, box: int, body: Expression) -> None:
        site, inside = self.site, algebra.less(self.site.thread, SIDE)
        evaluate = site.evaluator({column_axis(SIDE): Binding(site.thread, (inside,))})
        index = evaluate(site.word(fetched, algebra.add(site.thread, box * SIDE)))
        self.builder.store(site.floats, index, evaluate(body), evaluate(inside), 1)

    # Steps

    def compute(self, steps: Sequence[Step], together: bool = False) -> None:
        for step in steps:
            self.builder.location = step.location
            self.site.will_read(step.needs)
            match step:
                case ColumnReduction():
                    self._reduce_columns(step)
                case Inverse():
                    self._invert(step)
                case Staged():
                    self._stage(step)
                case Step():
                    super().compute([step])
            if step.inside:
                self._refill(self._steps.index(step))

    def _stage(self, staged: Staged) -> None:
        site, column = self.site, staged.column
        value = self.packed(staged.body, column) if column and is_half(staged.body) else site(staged.body)
        site.will_write(staged)
        if is_half(staged.body):
            site.write_matrix(staged, value)
            return
        evaluate = site.in_layout(column)
        index = evaluate(site.word(staged, *map(algebra.at, staged.axes)))
        self.builder.store(site.floats, index, value, evaluate(site.is_first(staged)), 2 if column else 1)

    def _reduce_columns(self, step: ColumnReduction) -> None:
        site, column = self.site, step.axes[-1]
        total = reduced(self.builder, site.whole(site(step.body), column), 0, COMBINE[step.operator])
        site.will_write(step)
        evaluate = site.in_layout(column)
        index = evaluate(site.word(step, site.warp, algebra.at(column)))
        self.builder.store(site.floats, index, total, evaluate(algebra.equal(site.quad, 0)), 2)

    def _invert(self, step: Inverse) -> None:
        """By forward substitution, in which each thread finds a column."""
        site, source = self.site, step.body.detail
        site.will_write(step)

        def substitute() -> None:
            first = site.word(source, algebra.ZERO, algebra.ZERO)
            operands = [site.floats, site.plain(first), site.plain(site.thread)]
            (column,) = self.builder.effect("invert", operands, [Tile(FLOAT32, (1, SIDE))], pitch=pitch_of(source))
            index = site.plain(site.word(step, ramp(site.task, "across", SIDE, 1, 1), site.thread))
            self.builder.store(site.floats, index, column, site.plain(algebra.TRUE), 1)

        self.builder.branch(site.plain(algebra.less(site.thread, SIDE)), substitute)
