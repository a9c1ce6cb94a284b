"""The order of a streamed chain's steps: before its loop, in which pass through it, and which can overlap."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from fractalnb.ir.chain import AxisMap, Chain, LoopPass, Outcome, Product, State, Step, Store, steps_in
from fractalnb.ir.expression import Expression, find
from fractalnb.specialize.analysis.contractions import unwidened
from fractalnb.specialize.analysis.dependence import reachable
from fractalnb.specialize.analysis.operands import is_zero
from fractalnb.specialize.schedule.chains.streamed.builder import widened


def _in_order(steps: Iterable[Step]) -> list[Step]:
    """`steps` and all that they need, in the order of a search from the first."""
    found = dict.fromkeys(steps)
    pending = list(found)
    while pending:
        fresh = [other for other in pending.pop().needs if other not in found]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return list(found)


def _uses(steps: Iterable[Step]) -> Counter[Step]:
    return Counter(needed for step in steps for root in step.expressions for needed in steps_in(root))


def _accumulate_in_place(steps: list[Step]) -> None:
    """Where a state becomes something plus a product, that something is where the product's sum starts."""
    uses = _uses(steps)
    for state in (step for step in steps if isinstance(step, State) and step.update):
        update = widened(state.update or state.body)
        if update.operation != "pointwise" or update.detail != "add":
            continue
        for rest, term in update.operands, update.operands[::-1]:
            read = widened(unwidened(term))
            product = read.detail
            alone = isinstance(product, Product) and uses[product] == 1 and product not in steps_in(rest)
            if alone and product.inside and product.column is state.column and is_zero(product.body):
                product.body, state.update = widened(rest), read
                break


def arrange_chain(axis_map: AxisMap, stores: list[Store]) -> Chain:
    steps = _in_order(steps_in(*(store.body for store in stores)))
    _accumulate_in_place([*steps, *stores])
    inside, after = [store for store in stores if store.inside], [store for store in stores if not store.inside]
    order = _Order([step for step in steps if isinstance(step, Outcome)], inside)
    for store in inside:
        order.run_pass(order.level(store.needs))
    for step in steps_in(*(store.body for store in after)):
        order.require(step)
    return Chain(axis_map, [*order.work, *after])


class _Order:
    def __init__(self, outcomes: list[Outcome], stores: list[Store]) -> None:
        self._outcomes, self._stores = outcomes, stores
        self._levels: dict[Outcome, int] = {}
        self._done: set[Step | int] = set()
        self.work: list[Step | LoopPass] = []

    def level(self, steps: Iterable[Step]) -> int:
        """How many passes must be over before `steps` can be computed."""
        needed = reachable(steps, lambda step: [] if isinstance(step, Outcome) else step.needs)
        return max((self._pass_of(step) + 1 for step in needed if isinstance(step, Outcome)), default=0)

    def _pass_of(self, outcome: Outcome) -> int:
        if outcome not in self._levels:
            self._levels[outcome] = self.level([outcome.state])
        return self._levels[outcome]

    def require(self, step: Step) -> None:
        if isinstance(step, Outcome):
            self.run_pass(self._pass_of(step))
        elif step not in self._done:
            self._done.add(step)
            for other in step.needs:
                self.require(other)
            self.work.append(step)

    def run_pass(self, level: int) -> None:
        if level in self._done:
            return
        self._done.add(level)
        outcomes = [each for each in self._outcomes if self._pass_of(each) == level]
        stores = [store for store in self._stores if self.level(store.needs) == level]
        found, seen = LoopPass([], []), set()

        def visit(step: Step) -> None:
            if not step.inside:
                self.require(step)
            elif step not in seen:
                seen.add(step)
                for other in steps_in(*step.operands):
                    visit(other)
                (found.states if isinstance(step, State) else found.steps).append(step)  # type: ignore[arg-type]

        for step in (*(each.state for each in outcomes), *steps_in(*(store.body for store in stores))):
            visit(step)
        for state in found.states:  # which grows as it goes
            for step in state.needs:
                visit(step)
        found.steps += stores
        self.work += [found, *outcomes]


def leading_products(own: LoopPass, chain: Chain) -> list[Product]:
    """Those that need nothing else of their round, so that they can start it."""

    def invariant(root: Expression) -> bool:
        return chain.axis_map.loop not in root.axes and not any(step.inside for step in steps_in(root))

    return [step for step in own.steps if isinstance(step, Product) and all(map(invariant, step.operands))]


def trailing_products(own: LoopPass, chain: Chain) -> dict[Product, State]:
    """Those that only add to a state that nothing else in the loop reads, so that they can run a round late."""
    uses, leading = _uses([*own.states, *own.steps]), leading_products(own, chain)
    found = {}
    for state in own.states:
        product = state.update.detail if state.update else None
        if not isinstance(product, Product) or product not in own.steps or product in leading:
            continue
        if uses[product] == 1 and uses[state] == int(state in steps_in(product.body)):
            found[product] = state
    return found


def saves_memory(chain: Chain) -> bool:
    """Whether a product is reduced over a list, or feeds another, or has a list for columns, with no copy in memory."""
    loop = chain.axis_map.loop
    if loop and loop.kind != "leaf" and chain.axis_map.cut:
        return True
    if loop and loop.kind != "leaf":
        pairs = itertools.pairwise(chain.work)
        reducing = (own for own, after in pairs if isinstance(own, LoopPass) and isinstance(after, Outcome))
        is_reduced = any(isinstance(step, Product) for own in reducing for step in own.steps)
        return is_reduced or (loop.kind == "sequential" and bool(chain.states))
    lefts = (each.left for product in chain.products for each in product.factors)
    return any(isinstance(step, Product) for step in reachable(steps_in(*lefts), lambda step: step.needs))


def external_reads(chain: Chain) -> list[Expression]:
    roots = (root for step in (*chain.states, *chain.steps) for root in step.expressions)
    return [read for read in find("read", *roots) if not isinstance(read.detail, Step)]
