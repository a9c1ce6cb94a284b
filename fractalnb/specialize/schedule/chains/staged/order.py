"""Ordering the steps of a staged chain so that few matrices are in registers at once."""

from __future__ import annotations

from dataclasses import replace

from fractalnb.ir import algebra
from fractalnb.ir.chain import (
    ROW,
    SIDE,
    AxisMap,
    Chain,
    Fetched,
    Held,
    LoopPass,
    Outcome,
    Product,
    Staged,
    State,
    Step,
    Store,
    steps_in,
)
from fractalnb.ir.expression import Expression
from fractalnb.ir.tile import WARP_GROUP
from fractalnb.specialize.analysis.contractions import unwidened
from fractalnb.specialize.analysis.dependence import reachable
from fractalnb.specialize.schedule.chains.translation import Unchainable

_NEAR = 3  # steps
LastUsers = dict[Step, Step]


def registers(step: Step) -> int:
    """Those that a thread needs to hold its value."""
    if not isinstance(step, Held):
        return 0
    return (step.axes[-1].size or 0) * SIDE // WARP_GROUP if len(step.axes) > 1 else 2


def round_of(chain: Chain) -> range:
    """The numbers of the steps that make a round of the loop."""
    numbers = [number for number, step in enumerate(chain.steps) if step.inside]
    return range(numbers[0], numbers[-1] + 1) if numbers else range(0)


def last_uses(chain: Chain) -> dict[Step, int]:
    """The number of the last step that needs each value. The end of a round counts as the step after it."""
    looped, numbered = round_of(chain), enumerate(chain.steps)
    found = {each: place for place, step in numbered if not isinstance(step, Outcome) for each in step.needs}
    found |= {each: looped.stop for each, place in found.items() if place in looped and not each.inside}
    return found | {each: max(looped.stop, found.get(each, 0)) for state in chain.states for each in state.needs}


def arrange_chain(axis_map: AxisMap, made: list[Step]) -> Chain:
    """Sort the steps that some store needs into those before the loop, in it and after it."""
    stores: list[Step] = [step for step in made if isinstance(step, Store)]
    used = reachable(stores, lambda step: step.needs)
    made = [step for step in made if step in used]
    states, fetched = [x for x in made if isinstance(x, State)], [x for x in made if isinstance(x, Fetched)]
    parts: tuple[list[Step], ...] = [], [], []
    for step in (step for step in made if not isinstance(step, State | Fetched)):
        is_after = isinstance(step, Outcome) or any(each in parts[2] for each in step.needs)
        if step.inside and is_after:
            raise Unchainable("a step of its loop needs the result of the whole loop")
        parts[2 if is_after else step.inside].append(step)
    # What only the steps after the loop need would take registers all through it.
    roots = [*parts[1], *(step for step in parts[0] if isinstance(step, Store))]
    early = reachable(roots, lambda step: step.needs) if parts[1] else used
    parts = [x for x in parts[0] if x in early], parts[1], [*(x for x in parts[0] if x not in early), *parts[2]]

    def chain_of(before: list[Step], inside: list[Step], after: list[Step]) -> Chain:
        return Chain(axis_map, [*before, *[LoopPass(states, inside)] * bool(inside), *after], fetched)

    for arrange in _take_from_shared_memory, _postpone, _join_products:
        steps = (chain := chain_of(*parts)).steps
        last = {each: steps[place] for each, place in last_uses(chain).items() if place < len(steps)}
        parts = tuple(arrange(part, last) for part in parts)
    return chain_of(*parts)


def _take_from_shared_memory(steps: list[Step], last: LastUsers) -> list[Step]:
    """A left operand that was staged a while ago need not stay in registers as well."""
    staged: dict[Expression, tuple[Staged, int]] = {}
    for place, step in enumerate(steps):
        if type(step) is Staged:
            staged[step.body] = step, place
        factors = step.factors if isinstance(step, Product) else []
        for number, each in enumerate(factors):
            if each.left in staged and place - staged[each.left][1] > _NEAR:
                left = algebra.read(staged[each.left][0], [algebra.at(ROW), algebra.at(each.inner)])
                factors[number] = replace(each, left=left, depth=each.inner)
    return steps


def _postpone(steps: list[Step], last: LastUsers) -> list[Step]:
    """A step that takes more registers than it frees waits until its value is needed."""
    places, ordered = {step: place for place, step in enumerate(steps)}, dict[Step, None]()

    def add(step: Step) -> None:
        if step in places and step not in ordered:
            for source in sorted(step.needs, key=lambda each: places.get(each, -1)):
                add(source)
            ordered[step] = None

    for step in steps:
        if registers(step) <= max(sum(registers(each) for each in step.needs if last.get(each) is step), 2):
            add(step)
    for step in steps:
        add(step)
    return list(ordered)


def _join_products(steps: list[Step], last: LastUsers) -> list[Step]:
    """A product that only starts the sum of the next goes into the same accumulator, with no wait in between."""
    joined: list[Step] = []
    for step in steps:
        before = joined[-1] if joined else None
        if isinstance(step, Product) and isinstance(before, Product) and last.get(before) is step:
            lefts = steps_in(*(each.left for each in step.factors))
            if unwidened(step.body) is algebra.read_in_place(before) and before not in lefts:
                step.body, step.factors = before.body, before.factors + step.factors
                joined.pop()
        joined.append(step)
    return joined
