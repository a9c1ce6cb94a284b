"""A streamed chain's products by `wgmma`. One thread has TMA fill the pipelines, ahead of the consumers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.chain import LoopPass, PipelineKey, Product, Step
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import BOX, BOX_ROW_BYTES, SLAB, Tile
from fractalnb.isa.descriptors import OperandLayout, k_major, n_major
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.chains.lowering import ChainLowering
from fractalnb.specialize.tile.chains.streamed.overlap import Overlap
from fractalnb.specialize.tile.chains.streamed.site import StreamedSite
from fractalnb.specialize.tile.control import Operand, Term, both, either, narrow, term
from fractalnb.specialize.tile.dots import Factor, describe
from fractalnb.specialize.tile.pipeline import Pipeline
from fractalnb.specialize.tile.task_loops.chains import PipelinedChainLoop


class PipelineLowering(ChainLowering):
    site: StreamedSite

    def __init__(self, site: StreamedSite, loop: PipelinedChainLoop) -> None:
        super().__init__(site)
        self._loop, self._code = loop, site.task.code
        self._pipelines = {key: loop.pipelines[each] for key, each in site.shape.pipelines.items()}
        self._lefts = [self._pipelines[left] for left in site.lefts]

    def begin_task(self) -> None:
        for pipeline in self._lefts:
            pipeline.await_full(self._code)

    def end_task(self) -> None:
        self._release(self._lefts)

    def run_pass(self, own: LoopPass) -> None:
        shape, overlap = self.site.shape, Overlap(self, self._loop, own)
        if shape.overlapped and overlap.leading and overlap.trailing:
            overlap.run()
        else:
            first = overlap.leading if shape.together else []
            super().run_pass(replace(own, steps=[*first, *(step for step in own.steps if step not in first)]))

    def factors(self, product: Product, number: int, words: Value | None) -> tuple[Factor, Factor]:
        shape, each, column, key = self.site.shape, product.factors[number], product.column, (product, number)
        self._pipelines[key].await_full(self._code)
        left = words or self._describe("left", each.left, k_major(shape.rows), SLAB * BOX_ROW_BYTES * (shape.down > 1))
        slot, own = shape.pipelines[key], shape.width(column) * (column is shape.split and shape.across > 1)
        if self.site.operands[key].summed:
            return left, self._describe("right", key, k_major(slot.rows), own * BOX_ROW_BYTES)
        return left, self._describe("right", key, n_major(BOX, slot.rows), own // BOX * slot.chunk_bytes)

    def _describe(self, name: str, key: PipelineKey, layout: OperandLayout, group_bytes: int) -> Value:
        """Each warp group's part of the operand starts `group_bytes` after that of the one before."""
        tiles = self._pipelines[key].tiles
        address = narrow(tiles + self._loop.group * group_bytes) if group_bytes else tiles
        return describe(self.site.builder, name, layout, self._code(address))

    def finish(self, product: Product, running: Value, later: int) -> Value:
        result = super().finish(product, running, later)
        self._release(self._pipelines[product, number] for number in range(len(product.factors)))
        return result

    def _release(self, pipelines: Iterable[Pipeline]) -> None:
        for pipeline in pipelines:
            pipeline.release(self._code, pipeline.slot)
            pipeline.advance(self._code)


def lower_fills(site: StreamedSite, loop: PipelinedChainLoop) -> Block[Tile]:
    """Each pipeline is filled in the order in which it is emptied."""

    def fill_rights(steps: Sequence[Step]) -> list[Value]:
        for product in (step for step in steps if isinstance(step, Product)):
            for number in range(len(product.factors)):
                if not site.shape.pipelines[product, number].shares:
                    _fill(site, loop, (product, number))
        return []

    for left in site.lefts:
        _fill(site, loop, left)
    for item in site.chain.work:
        if isinstance(item, LoopPass):
            site.loop(0, [], lambda steps=item.steps: fill_rights(steps))
        else:
            fill_rights([item])
    return site.builder.finish()


def _fill(site: StreamedSite, loop: PipelinedChainLoop, key: PipelineKey) -> None:
    """Fetch the rows that the block takes of an operand, and zeros for the rest of its slot."""
    code, slot, placed = site.task.code, site.shape.pipelines[key], site.operands[key]
    pipeline, (first, available) = loop.pipelines[slot], site.window(key)
    available = algebra.choose(placed.present, algebra.minimum(available, slot.rows), algebra.ZERO)
    row = algebra.choose(placed.present, algebra.add(placed.first_row, first), algebra.ZERO)
    element = algebra.add(placed.first_element, site.block_start(placed.contiguous))
    x, y, count = (term(site(each)) for each in (element, row, available))
    tiles = pipeline.claim(code)
    pipeline.expect(code, slot.slot_bytes)

    def load(rows: int, top: Term | int, source: Operand) -> None:
        number, start = site.task.kernel.map_number(placed.map(rows)), tiles + top * BOX_ROW_BYTES
        for chunk in range(slot.chunks):
            pipeline.load_box(code, start + chunk * slot.chunk_bytes, number, x + chunk * BOX, source, 0)

    def load_whole() -> None:
        for top in range(0, slot.rows, slot.box_rows):
            load(slot.box_rows, top, y + top)

    def load_part() -> None:
        """A box cannot stop short of the buffer's end, so a slot that is not full takes smaller ones."""

        def load_singly() -> None:
            with code.each("one", start, start + 8) as one:
                load(1, one, either(one < count, y + one, -1))

        with code.each("start", 0, slot.rows, 8, "rows before the buffer read as zero") as start:
            eight = functools.partial(load, 8, start, either(start < count, y + start, -8))
            code.cases((both(start < count, count < start + 8), "", load_singly), (None, "", eight))

    if available.low >= slot.rows:
        load_whole()
    else:
        code.cases(*[(count.equals(slot.rows), "", load_whole)] * (available.high >= slot.rows), (None, "", load_part))
    pipeline.advance(code)
