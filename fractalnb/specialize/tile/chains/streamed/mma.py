"""A streamed chain's products by `mma`. The block copies each right operand into one panel, as it is needed.

Other blocks on the processor multiply meanwhile.
"""

from __future__ import annotations

import functools

from fractalnb.ir import algebra
from fractalnb.ir.chain import PipelineKey, Product
from fractalnb.ir.expression import ADDRESS, Expression
from fractalnb.specialize.schedule.chains.streamed.shapes import panel_of, panel_places
from fractalnb.specialize.schedule.costs.panels import SIDE, Panel
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.chains.lowering import ChainLowering
from fractalnb.specialize.tile.chains.streamed.site import StreamedSite
from fractalnb.specialize.tile.dots import Factor
from fractalnb.specialize.tile.panels import Panels, await_copies


class PanelLowering(ChainLowering):
    site: StreamedSite

    def __init__(self, site: StreamedSite) -> None:
        super().__init__(site)
        self._panels = Panels(site.task, site.task.kernel.threads)
        self._places, site.task.kernel.panel_bytes = panel_places(site.shape, site.operands)

    def begin_task(self) -> None:
        self.site.task.code.barrier("the task before has read the panels")
        for left in self.site.lefts:
            self._fill(left)

    def end_task(self) -> None:
        await_copies(self.site.task.code)  # a task with no rounds has not waited for its left operands

    def factors(self, product: Product, number: int, words: Value | None) -> tuple[Factor, Factor]:
        site, column = self.site, product.column
        site.task.code.barrier("the panel is read above, and filled below")
        self._fill((product, number))
        await_copies(site.task.code)
        site.task.code.barrier("the panel is filled above, and read below")
        first_column = algebra.subtract(site.group_start(column), site.block_start(column))
        right = functools.partial(self.read, (product, number), first_column, site.shape.width(column), True)
        first_row = algebra.multiply(algebra.remainder(algebra.quotient(site.thread, 32), 4 * site.shape.down), SIDE)
        left = product.factors[number].left
        return words or functools.partial(self.read, left, first_row, SIDE, False), right

    def read(self, key: PipelineKey, first: Expression, count: int, right: bool, piece: int) -> Value:
        """One slice of `count` rows of a left operand, or columns of a `right` one, from `first` on."""
        return self._panels.read(*self._panel(key), first, count, right, piece)

    def _panel(self, key: PipelineKey) -> tuple[Panel, Expression]:
        """An operand's panel, and where that lies."""
        return panel_of(self.site.shape, key, self.site.operands[key]), algebra.constant(self._places[key])

    def _fill(self, key: PipelineKey) -> None:
        """Fetch the rows that the block takes of an operand, and zeros for the rest of its panel."""
        site, builder, placed = self.site, self.builder, self.site.operands[key]
        (panel, place), (first, count) = self._panel(key), site.window(key)
        itemsize = placed.buffer.dtype.itemsize
        row, element = self._panels.share(panel, itemsize)
        element = algebra.add(site.block_start(placed.contiguous), element)
        sizes = self._panels.bytes_left(algebra.subtract(placed.contiguous.length, element), itemsize)
        sizes = algebra.choose(algebra.less(row, algebra.minimum(count, panel.rows)), sizes, algebra.ZERO)
        rows = [(placed.first_row, placed.stride), (first, placed.stride), (row, placed.stride)]
        position = algebra.affine([*rows, (placed.first_element, 1), (element, 1), (placed.offset, 1)], ADDRESS)
        index = site(algebra.choose(placed.present, position, algebra.constant(0, ADDRESS)))
        sources = builder.value("address", [site.task.buffer(placed.buffer), index], broadcast(ADDRESS, index))
        wanted = site(algebra.choose(placed.present, sizes, algebra.ZERO))
        self._panels.fill(panel, place, sources, wanted)
