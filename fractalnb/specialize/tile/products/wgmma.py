"""A product on Hopper's tensor cores, and the rest of its stage on the accumulators.

A warp group multiplies *slabs* of 64 rows. Either the block's two warp groups take a slab each of the same task, or
they are two *consumer groups* with a task each, so that the epilogue of one runs while the other has the tensor cores.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find
from fractalnb.ir.skeleton import Block
from fractalnb.ir.stage import Stage
from fractalnb.ir.tile import BOX, SLAB, SLICE, Tile, Tiling
from fractalnb.isa.descriptors import k_major, n_major
from fractalnb.specialize.analysis.addresses import QUAD
from fractalnb.specialize.analysis.instructions import operand_type
from fractalnb.specialize.schedule.sources import ProductSource, early_waits
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.control import Operand, Term
from fractalnb.specialize.tile.dots import describe, dot
from fractalnb.specialize.tile.evaluation import Evaluator, Task
from fractalnb.specialize.tile.layouts import RUN, own_columns, own_rows
from fractalnb.specialize.tile.placement import agreed, bind_run, named, row_may_exist, thread
from fractalnb.specialize.tile.products.accumulators import bind_tile_rows, hand_over, store_accumulated, tile_corner
from fractalnb.specialize.tile.task_loops.warp_specialized import WarpSpecializedLoop

_AccumulatorGroup = tuple[Expression, ...]  # the products that lie side by side in one wide fragment
_Totals = dict[tuple[int, _AccumulatorGroup], Value]  # by slab
_SHORT_TASK_COLUMNS = 128  # of all its slabs together


@dataclass
class _Slab:
    evaluate: Evaluator
    exists: Expression

    def copy(self) -> _Slab:
        """For one side of a branch, whose values the other side must not use."""
        return _Slab(_forgetful(self.evaluate), self.exists)


def _forgetful(evaluate: Evaluator) -> Evaluator:
    return replace(evaluate, outer=evaluate.outer and _forgetful(evaluate.outer), products={}, _known={})


def lower_multiply(task: Task, tiling: Tiling, sources: list[ProductSource], loop: WarpSpecializedLoop) -> Block[Tile]:
    return _Consumer(task, tiling, sources, loop).lower()


class _Consumer:
    def __init__(self, task: Task, tiling: Tiling, sources: list[ProductSource], loop: WarpSpecializedLoop) -> None:
        self.task, self.tiling, self.sources, self.builder = task, tiling, sources, task.builder
        self.loop, self.shape, self.pipeline, self.code = loop, loop.shape, loop.pipeline, task.code
        self.top, self.first_column = tile_corner(task, tiling)
        self.group, self.warp, self.quad, self.lane = algebra.split_index(thread(task), [1, 4, 8, 4])
        own_column = named(task, algebra.affine([(self.first_column, 1), (self.lane, RUN)]), "own_column")
        self.column = own_columns(task, own_column, algebra.ZERO, tiling.width)

    def lower(self) -> Block[Tile]:
        if self.shape.consumer_groups == 1:
            slab = self._slab(algebra.multiply(self.group, SLAB))
            self._either(algebra.multiply(agreed(self.task, self.group), SLAB), [slab], [])
        elif self.tiling.rows > SLAB:
            slabs = [self._slab(algebra.ZERO), self._slab(algebra.constant(SLAB))]
            self._either(algebra.constant(SLAB), slabs, slabs[:1])
        else:
            self._work([self._slab(algebra.ZERO)])
        return self.builder.finish()

    def _slab(self, first: Expression) -> _Slab:
        own = own_rows(self.task, algebra.affine([(first, 1), (self.warp, 16), (self.quad, 1)]))
        evaluate, exists = bind_tile_rows(self.task, algebra.add(self.top, own), algebra.less(own, self.tiling.rows))
        axis = self.task.stage.axes[-1]
        return _Slab(evaluate.binding({axis: bind_run(axis, self.column, RUN)}), exists)

    def _either(self, row: Expression, then: Sequence[_Slab], otherwise: Sequence[_Slab]) -> None:
        """Work on some slabs if the tile has a live row from `row` on, and on others if not."""
        live = [algebra.less(row, self.tiling.rows), row_may_exist(self.task, algebra.add(self.top, row))]
        condition, regions = Evaluator(self.task, {})(algebra.all_of(live)), []
        for slabs in (then, otherwise):
            with self.builder.region(sealed=True) as region:
                self._work([slab.copy() for slab in slabs])
            regions.append(region)
        self.builder.location = None
        self.builder.effect("when", [condition], regions=regions)

    def _work(self, slabs: Sequence[_Slab]) -> None:
        task, builder, stage = self.task, self.builder, self.task.stage
        if not slabs:
            self.pipeline.skip(self.code, self.loop.warp, self._steps(self.sources))
            return
        builder.location = task.nest.labels.get(stage.products[0], ("", stage.definitions[0].location))[1]
        run_key = functools.partial(self._run_key, self._idles(len(slabs)))
        runs = [(*key, list(run)) for key, run in itertools.groupby(self.sources, run_key)]
        totals: _Totals = {}
        for number, (accumulator_groups, contiguous, loads_first, run) in enumerate(runs):
            if loads_first:
                if number and not self.shape.holds_weights:
                    totals = self._settle(totals)
                    self.pipeline.begin(self.code)
                if self.shape.holds_weights or any(read in stage.waits for read in find("read", *_loads(stage))):
                    builder.effect("gate", gate="late")
                self._load_ahead(slabs)
            if not number:
                every = dict.fromkeys(
                    accumulators for accumulator_groups, *_ in runs for accumulators in accumulator_groups
                )
                totals = {
                    (slab, accumulators): self._zeros(accumulators)
                    for slab in range(len(slabs))
                    for accumulators in every
                }
                self.pipeline.begin(self.code)
                self.loop.take_turn(self.code)
            keys = list(itertools.product(range(len(slabs)), accumulator_groups))
            steps, dots = builder.constant(self._steps(run)), functools.partial(self._multiply, contiguous)
            results = self.pipeline.multiply(self.code, steps, [totals[key] for key in keys], dots)
            totals.update(zip(keys, results, strict=True))
        self.loop.end_turn(self.code)
        # The last products hide these loads. But the assembler spreads them over the epilogue, and frees the last slot
        # only after them, which would hold up the other consumer group.
        if self.shape.consumer_groups == 1:
            self._load_ahead(slabs)
        self._drain(slabs, totals)
        self._load_ahead(slabs)  # no slab's loads wait behind another's stores
        for slab in slabs:
            store_accumulated(slab.evaluate, slab.exists, self.first_column, self.lane, (2, self.tiling.width // QUAD))

    def _steps(self, sources: Sequence[ProductSource]) -> int:
        return sum(source.steps(self.tiling.depth) for source in sources)

    def _multiply(self, orientations: Sequence[bool], tiles: Term, totals: list[Value]) -> list[Value]:
        """One slot has the tile's rows in boxes 64 deep, and then each feed. `totals` has each slab's feeds in turn."""
        builder, tiling, slab = self.builder, self.tiling, 2 * SLAB * BOX >> 4
        dtype, offset = operand_type(self.task.stage.products[0].dtype), 2 * tiling.rows * tiling.depth
        firsts: list[Operand] = [number * slab for number in range(len(totals) // len(orientations))]
        if self.shape.consumer_groups == 1:
            firsts = [(self.loop.warp >> 2 & 1) * slab]
        lefts = [describe(builder, "left", k_major(tiling.rows), tiles.value, self.code(first)) for first in firsts]
        for feed, depth_contiguous in enumerate(orientations):
            columns = totals[feed].type.shape[1] * QUAD
            layout = k_major(columns) if depth_contiguous else n_major(min(tiling.width, BOX), tiling.depth)
            right = describe(builder, "right", layout, tiles.value, builder.constant(offset >> 4))
            for piece, (number, left) in itertools.product(range(tiling.depth // SLICE), enumerate(lefts)):
                place = number * len(orientations) + feed
                totals[place] = dot(builder, totals[place], left, right, dtype, piece)
            offset += 2 * columns * tiling.depth
        return totals

    def _idles(self, slabs: int) -> bool:
        """Whether the task is so short that it is likely to wait for its last operand, with registers to spare."""
        columns = self.tiling.width * len(self.task.stage.products)
        is_short = self.shape.consumer_groups > 1 and slabs * columns <= _SHORT_TASK_COLUMNS
        return self.shape.holds_weights or (self.task.kernel.persistent and is_short)

    def _run_key(
        self, idles: bool, source: ProductSource
    ) -> tuple[tuple[_AccumulatorGroup, ...], tuple[bool, ...], bool]:
        """Sources that feed the same accumulators the same way are one loop.

        A task that `idles` until its last operand comes loads for its epilogue at that moment.
        """
        late = bool(source.left_waits - early_waits(self.task.stage, self.sources))
        return (
            tuple(feed.products for feed in source.feeds),
            tuple(feed.depth_contiguous for feed in source.feeds),
            late and idles,
        )

    def _zeros(self, accumulators: _AccumulatorGroup) -> Value:
        return self.builder.zeros(Tile(FLOAT32, (2, len(accumulators) * self.tiling.width // 4)), "total")

    def _settle(self, totals: _Totals) -> _Totals:
        """Wait for the products so far, and free their last slot."""
        drained = {key: self.builder.accumulate("wgmma_drain", total) for key, total in totals.items()}
        self.pipeline.release_last(self.code)
        return drained

    def _drain(self, slabs: Sequence[_Slab], totals: _Totals) -> None:
        """Wait for the products, and give each slab its own as slices of the accumulator groups."""
        for (slab, accumulators), total in self._settle(totals).items():
            hand_over(slabs[slab].evaluate, [accumulators], [total])

    def _load_ahead(self, slabs: Sequence[_Slab]) -> None:
        for slab, part in itertools.product(slabs, _loads(self.task.stage)):
            slab.evaluate(part)


def _loads(stage: Stage) -> Iterator[Expression]:
    """The outermost parts of its equations that load, and need no product."""
    seen, pending = set(), [definition.body for definition in stage.definitions[::-1]]
    while pending:
        part = pending.pop()
        if part in seen or part.operation == "dot":
            continue
        seen.add(part)
        if part.operation not in ("read", "choose"):
            pending += part.operands[::-1]
        elif not find("dot", part) and all(
            read in stage.waits or read.detail not in stage.definitions for read in find("read", part)
        ):
            yield part
