"""A streamed chain's products by `mma`. The block copies each right operand into one panel, as it is needed.

Other blocks on the processor multiply meanwhile.
"""

from __future__ import annotations

import functools

from fractalnb.ir import algebra
from fractalnb.ir.chain import Factors, Product
from fractalnb.ir.expression import ADDRESS, Expression
from fractalnb.specialize.schedule.chains.streamed.operands import Placed, place_left, place_right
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
        self._panels, self._threads = Panels(site.task, site.task.kernel.threads), site.task.kernel.threads
        self._places, site.task.kernel.panel_bytes = panel_places(site.shape)

    def begin_task(self) -> None:
        site, chain = self.site, self.site.chain
        site.task.code.barrier("the task before has read the panels")
        lefts = {each.left: place_left(chain, each) for product in chain.products for each in product.factors}
        for left, placed in lefts.items():
            if placed:
                panel = panel_of(site.shape.pipelines[left], self._threads)
                self._fill(panel, self._places[left], placed, site.top, site.row_count)

    def end_task(self) -> None:
        await_copies(self.site.task.code)  # a task with no rounds has not waited for its left operands

    def is_in_registers(self, factors: Factors) -> bool:
        return factors.left not in self.site.shape.pipelines

    def factors(self, product: Product, number: int, words: Value | None) -> tuple[Factor, Factor]:
        site, shape, panels, column = self.site, self.site.shape, self._panels, product.column
        placed = place_right(site.chain, product, each := product.factors[number])
        assert placed is not None
        down = column if placed.contiguous is each.inner else each.inner
        panel, place = panel_of(shape.pipelines[product, number], self._threads, down is column), self._places[None]
        site.task.code.barrier("the panel is read above, and filled below")
        self._fill(panel, place, placed, site.block_start(down), algebra.subtract(down.length, site.block_start(down)))
        await_copies(site.task.code)
        site.task.code.barrier("the panel is filled above, and read below")
        first_column = algebra.subtract(site.group_start(column), site.block_start(column))
        right = functools.partial(panels.read, panel, algebra.constant(place), first_column, shape.widths[column], True)
        if words:
            return words, right
        first_row = algebra.multiply(algebra.remainder(algebra.quotient(site.thread, 32), 4 * shape.down), SIDE)
        panel, place = panel_of(shape.pipelines[each.left], self._threads), self._places[each.left]
        return functools.partial(panels.read, panel, algebra.constant(place), first_row, SIDE, False), right

    def _fill(self, panel: Panel, place: int, placed: Placed, first: Expression, available: Expression) -> None:
        """Fetch `available` rows from row `first` of the operand, and zeros for the rest of the panel."""
        site, builder = self.site, self.site.builder
        row, element = self._panels.share(panel, 2)
        element = algebra.add(site.block_start(placed.contiguous), element)
        sizes = self._panels.bytes_left(algebra.subtract(placed.contiguous.length, element), 2)
        sizes = algebra.choose(
            algebra.less(row, algebra.minimum(placed.available(first, available), panel.rows)), sizes, algebra.ZERO
        )
        rows = [(placed.first_row, placed.stride), (first, placed.stride), (row, placed.stride)]
        position = algebra.affine([*rows, (placed.first_element, 1), (element, 1), (placed.offset, 1)], ADDRESS)
        index = site(algebra.choose(placed.present, position, algebra.constant(0, ADDRESS)))
        sources = builder.value("address", [site.task.buffer(placed.buffer), index], broadcast(ADDRESS, index))
        wanted = site(algebra.choose(placed.present, sizes, algebra.ZERO))
        self._panels.fill(panel, algebra.constant(place), sources, wanted)
