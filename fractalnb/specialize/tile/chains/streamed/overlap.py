"""A pass whose trailing products run a round late, while the work on the next round's leading ones goes on.

Between rounds, the loop holds their left operands, and their states as the sums are to start.
"""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.chain import LoopPass
from fractalnb.specialize.schedule.chains.streamed.order import leading_products, trailing_products
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.chains.lowering import ChainLowering
from fractalnb.specialize.tile.task_loops.chains import PipelinedChainLoop


class Overlap:
    def __init__(self, lowering: ChainLowering, loop: PipelinedChainLoop, own: LoopPass) -> None:
        self._lowering, self._site, self._loop, self._own = lowering, lowering.site, loop, own
        self.leading, self.trailing = leading_products(own, self._site.chain), trailing_products(own, self._site.chain)
        self._others = [state for state in own.states if state not in self.trailing.values()]
        self._states = [*self._others, *self.trailing.values()]

    def run(self) -> None:
        lowering, site = self._lowering, self._site
        initial = {state: site.as_state(state, state.body) for state in self._own.states}
        values = [initial[state] for state in self._states]

        def rounds() -> list[Value]:
            carried = site.loop(1, self._round(*values, first=True), self._round)
            with self._loop.turn(site.task.code):
                running = self._start_trailing(carried)
            return [*carried[: len(self._others)], *self._finish_trailing(running)]

        some = algebra.less(0, site.round_count)
        lowering.define(self._states, rounds() if some is algebra.TRUE else site.amend(site(some), values, rounds))

    def _start_trailing(self, carried: Sequence[Value]) -> list[Value]:
        totals, lefts = carried[len(self._others) : len(self._states)], iter(carried[len(self._states) :])
        return [
            self._lowering.start(product, self._lowering.pairs(product, lefts), total)
            for product, total in zip(self.trailing, totals, strict=True)
        ]

    def _finish_trailing(self, running: Sequence[Value]) -> list[Value]:
        return [self._lowering.finish(product, each, 0) for product, each in zip(self.trailing, running, strict=True)]

    def _round(self, *carried: Value, first: bool = False) -> list[Value]:
        lowering, site, count = self._lowering, self._site, len(self._others)
        lowering.define(self._others, carried[:count])
        operands = [(product, lowering.operands(product), lowering.start_of_sum(product)) for product in self.leading]
        with self._loop.turn(site.task.code):
            started = [lowering.start(*each) for each in operands]
            late = [] if first else self._start_trailing(carried)
        for place, (product, running) in enumerate(zip(self.leading, started, strict=True)):
            lowering.define([product], [lowering.finish(product, running, len(started) - 1 - place + len(late))])
        # What reads a late state has to wait for it; but only the start of its own sum does.
        lowering.compute([step for step in self._own.steps if step not in self.leading and step not in self.trailing])
        updates = [site.as_state(state, state.update or state.body) for state in self._others]
        lowering.define(self._states[count:], carried[count:] if first else self._finish_trailing(late))
        totals = [site.whole(site(product.body), product.column) for product in self.trailing]
        return site.copies([*updates, *totals, *(left for each in self.trailing for left in lowering.lefts(each))])
