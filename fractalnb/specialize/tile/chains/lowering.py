"""A chain as tile IR: its steps, its loop and its stores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import Exponential, LoopPass, Masking, Product, Reduction, State, Step, Store
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import SLICE, Tile
from fractalnb.specialize.analysis.addresses import address
from fractalnb.specialize.analysis.operands import is_half, is_zero
from fractalnb.specialize.analysis.ranges import holds_throughout
from fractalnb.specialize.analysis.reductions import COMBINE, identity
from fractalnb.specialize.schedule.chains.streamed.shapes import padded
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.chains.exponentials import exponential
from fractalnb.specialize.tile.chains.site import ChainSite
from fractalnb.specialize.tile.dots import Factor, Pair, finish_product, start_product
from fractalnb.specialize.tile.layouts import RUN, as_left_operand, for_store, reduced


class ChainLowering(ABC):
    """A subclass brings the operands to the tensor cores. Products may run beside other work."""

    def __init__(self, site: ChainSite) -> None:
        self.site, self.builder = site, site.builder
        self._running: list[tuple[Product, Value]] = []  # in the order in which they were started

    @abstractmethod
    def begin_task(self) -> None: ...

    def end_task(self) -> None:  # noqa: B027
        """Called once no operand is needed any more."""

    @abstractmethod
    def factors(self, product: Product, number: int, words: Value | None) -> tuple[Factor, Factor]:
        """Both operands of one of its pairs, once they are in place. `words` has a left one that is in registers."""

    def lower(self) -> Block[Tile]:
        work = self.site.chain.work
        end = max((place + 1 for place, item in enumerate(work) if not isinstance(item, Store)), default=0)
        self.begin_task()
        self._run(work[:end])
        self.end_task()
        self._run(work[end:])
        return self.builder.finish()

    def _run(self, work: Sequence[Step | LoopPass]) -> None:
        for item in work:
            if isinstance(item, LoopPass):
                self.run_pass(item)
            else:
                self.compute([item])

    # The loop

    def run_pass(self, own: LoopPass) -> None:
        initial = self.carry({state: state.body for state in own.states})
        self.define(own.states, self.site.loop(0, initial, lambda *values: self.one_round(own, values)))

    def one_round(self, own: LoopPass, values: Sequence[Value]) -> list[Value]:
        self.define(own.states, values)
        self.compute(own.steps, self.site.shape.together)
        return self.carry({state: state.update or state.body for state in own.states})

    def carry(self, values: dict[State, Expression]) -> list[Value]:
        return self.site.copies([self.site.as_state(state, value) for state, value in values.items()])

    # Steps

    def define(self, steps: Sequence[Step], values: Sequence[Value]) -> None:
        for step, value in zip(steps, values, strict=True):
            value.name = value.name or step.name
            self.site.task.computed[step] = value

    def compute(self, steps: Sequence[Step], together: bool = False) -> None:
        """With `together`, a product runs on until its result is needed, or something is stored."""
        pending = list(steps)
        while pending:
            step = pending.pop(0)
            self._await(steps if isinstance(step, Store) else step.needs)
            self.builder.location = step.location
            match step:
                case Product():
                    self._running.append((step, self.start(step, self.operands(step), self.start_of_sum(step))))
                    self._await([step] * (not together))
                case Reduction():
                    self.define([step], [self._reduce(step, self.site(step.body))])
                case Masking():
                    joined = _joined_reductions(step, pending)
                    pending = [each for each in pending if each not in joined]
                    self.define([step, *joined], self._mask(step, joined))
                case Exponential():
                    self.define([step], [exponential(self.site, step)])
                case Store():
                    self._store(step)
                case Step():
                    self.define([step], [self.site(step.body)])
        self._await(steps)

    def _reduce(self, step: Reduction, body: Value) -> Value:
        rows = 2 if self.site.axis_map.has_rows(step.axes) else 1
        tile = self.site.within(body, step.along, float(identity(step.operator, step.dtype)), rows)
        return reduced(self.builder, tile, 1, COMBINE[step.operator])

    def _mask(self, step: Masking, reductions: Sequence[Reduction]) -> Sequence[Value]:
        """The masked tile, and these reductions of it. Only a tile that is partly hidden takes the branch."""
        site, column, condition, fill = self.site, step.column, step.condition, step.fill
        kept, first = site.whole(site(step.body), column), site.group_start(column)

        def with_reductions(tile: Value) -> list[Value]:
            return [tile, *(self._reduce(each, tile) for each in reductions)]

        def masked() -> list[Value]:
            return with_reductions(self.builder.pointwise("where", step.dtype, site(condition), kept, site(fill)))

        clear = holds_throughout(condition, column, (first, algebra.add(first, site.shape.width(column) - 1)))
        return (
            masked()
            if clear is algebra.FALSE
            else site.amend(site(algebra.negate(clear)), with_reductions(kept), masked)
        )

    def _store(self, store: Store) -> None:
        site, target, column, run = self.site, store.target, store.column, RUN
        value = site(_unrounded(store.body))
        if column and site.axis_map.has_rows(store.axes):
            value, run = for_store(self.builder, value, site.shape_of(column), target, column)
        evaluate, position = site.in_layout(column, run), address(target)
        # Where the condition fails, a place in the tile may be no index of the table that it is looked up in.
        looks_up = any(not each.axes.isdisjoint([*site.axis_map.lines, column]) for each in find("lookup", position))
        index = evaluate(position, evaluate.guard(store.condition, None) if looks_up else None)
        width = 1 if column and _cuts_vectors(store.condition, column, run) else evaluate.width(position, target.dtype)
        mask = evaluate.mask(target.axes, None, *site.store_conditions(store))
        self.builder.store(site.task.buffer(target.detail), index, value, mask, width)

    # Products

    def packed(self, value: Expression, column: Axis) -> Value:
        """As the words of a left operand."""
        tile = self.site.within(self.site(_unrounded(value)), column, 0.0)
        return as_left_operand(self.builder, tile, value.dtype.name)

    def lefts(self, product: Product) -> Iterator[Value]:
        """Those of its left operands that pass through registers, ready to be multiplied."""
        return (self.packed(each.left, each.depth) for each in product.factors if self.site.is_in_registers(each))

    def pairs(self, product: Product, lefts: Iterable[Value]) -> Iterator[Pair]:
        words = iter(lefts)
        for number, each in enumerate(product.factors):
            left, right = self.factors(product, number, next(words) if self.site.is_in_registers(each) else None)
            yield self.pair(left, right, padded(self.site.shape.width(each.depth)), each.right.dtype.name)

    def pair(self, left: Factor, right: Factor, depth: int, dtype: str) -> Pair:
        return Pair(left, right, depth // SLICE, dtype)

    def operands(self, product: Product) -> Iterable[Pair]:
        """All the work in registers comes first. An operand in memory is awaited only when `start` gets to it."""
        return self.pairs(product, list(self.lefts(product)))

    def start_of_sum(self, product: Product) -> Value | None:
        return None if is_zero(product.body) else self.site.whole(self.site(product.body), product.column)

    def start(self, product: Product, pairs: Iterable[Pair], total: Value | None) -> Value:
        self.builder.location = product.location
        start = self.builder.copy(total, product.name) if total else Tile(FLOAT32, self.site.shape_of(product.column))
        return start_product(self.builder, self.site.shape.instruction, start, pairs, product.name)

    def finish(self, product: Product, running: Value, later: int) -> Value:
        return finish_product(self.builder, self.site.shape.instruction, running, later)

    def _await(self, needed: Sequence[Step]) -> None:
        while any(product in needed for product, _ in self._running):
            product, running = self._running.pop(0)
            self.define([product], [self.finish(product, running, len(self._running))])


def _unrounded(value: Expression) -> Expression:
    """A half value less its last rounding, for those who round it anyway."""
    rounds = is_half(value) and value.operation == "cast" and value.operands[0].dtype == FLOAT32
    return value.operands[0] if rounds else value


def _joined_reductions(step: Masking, later: Sequence[Step]) -> list[Reduction]:
    """Those that start before the mask's branch, to run beside the work that makes its tile, if there is any."""
    if step.body.operation == "read":
        return []
    return [each for each in later if isinstance(each, Reduction) and each.body.detail is step]


def _cuts_vectors(condition: Expression, column: Axis, run: int) -> bool:
    """Where a matrix has been filled up to whole tiles, the condition cuts a row, and perhaps a vector."""
    if column not in condition.axes:
        return False
    if condition.operation == "pointwise" and condition.detail == "and":
        return any(_cuts_vectors(each, column, run) for each in condition.operands)
    if condition.operation != "pointwise" or condition.detail != "less":
        return True
    terms, offset = algebra.linear_form(algebra.subtract(*condition.operands))
    return terms.pop(algebra.at(column), 0) != 1 or any(x % run for x in (offset, *terms.values()))
