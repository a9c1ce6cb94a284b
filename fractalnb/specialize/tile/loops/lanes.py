"""A scan across the lanes of a warp, which hold neighbouring steps of a narrow affine recurrence."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, INDEX, Expression, node
from fractalnb.ir.nest import Definition
from fractalnb.ir.tile import WARP, Tile
from fractalnb.specialize.schedule.loops.affine import Affine, merged, next_states, state_before
from fractalnb.specialize.schedule.loops.step import Step
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Evaluator

States = Mapping[Definition, Value]


def _held(value: Value) -> Expression:
    return node("register", (), value, value.type.dtype)


def _computed(affine: Affine, evaluate: Evaluator) -> Affine:
    return affine.mapped(lambda part: part if algebra.is_constant(part) else _held(evaluate(part)))


class LaneScan:
    """Each lane takes a few steps in a row, and has one of `evaluators` for each. Its first is `inside` the list."""

    def __init__(
        self, evaluators: Sequence[Evaluator], step: Step, affine: Affine, lane: Expression, inside: Expression
    ) -> None:
        self._evaluators, self._evaluate, self._builder = evaluators, evaluators[0], evaluators[0].task.builder
        self._step, self._affine, self._lane, self._inside = step, affine, lane, inside

    def from_lane(self, value: Value, lane: Expression) -> Value:
        return self._builder.effect("shuffle_from", [value, self._evaluate(lane)], [value.type])[0]

    def states_before(self, carried: States) -> States:
        """The states that each lane's first step starts from, given those that the first lane's does."""
        steps = (_computed(self._affine, evaluate) for evaluate in self._evaluators)
        *partial, whole = itertools.accumulate(steps, lambda so_far, own: _computed(own.after(so_far), self._evaluate))
        prefix = self._prefixes(whole)
        after = prefix.applied_to({state: _held(value) for state, value in carried.items()})
        before = self._passed_on({state: self._evaluate(value) for state, value in after.items()}, carried)
        if self._affine.is_exact:
            return before
        forms = [form for each in (*partial, prefix) for form in each.forms.values()]
        doubts = [*map(self._affine.is_unsafe, after.values())]
        doubts += [self._affine.is_too_large(gain) for form in forms for gain in form.gains.values()]
        unsafe = functools.reduce(functools.partial(algebra.pointwise, "or"), dict.fromkeys(doubts))
        return self._by_the_definition(algebra.all_of([self._inside, unsafe]), before, carried)

    def _prefixes(self, own: Affine) -> Affine:
        """What all the steps up to each lane's `own` do together. Each round doubles the reach (Kogge and Stone)."""
        ring = self._affine.semiring
        for reach in (1 << power for power in range(WARP.bit_length() - 1)):

            @functools.cache
            def earlier(part: Expression, reach: int = reach) -> Expression:
                if algebra.is_constant(part):
                    return part
                return _held(self.from_lane(part.detail, algebra.subtract(self._lane, reach)))

            def pick(new: Expression | None, old: Expression | None, reach: int = reach) -> Expression:
                has_earlier = algebra.less_equal(reach, self._lane)
                return algebra.pointwise("where", has_earlier, new or ring.zero, old or ring.zero)

            longer = own.after(own.mapped(earlier)).forms
            picked = {state: merged(longer[state], own.forms[state], pick) for state in longer}
            own = _computed(Affine(ring, picked), self._evaluate)
        return own

    def _passed_on(self, after: States, carried: States) -> States:
        is_first, neighbour = self._evaluate(algebra.equal(self._lane, 0)), algebra.subtract(self._lane, 1)
        return {
            state: self._builder.pointwise(
                "where", value.type.dtype, is_first, carried[state], self.from_lane(value, neighbour)
            )
            for state, value in after.items()
        }

    def _after_own_steps(self, states: States) -> States:
        """As the user wrote them."""
        bodies = next_states(self._step)
        for evaluate in self._evaluators:
            reads = {state_before(self._step, state): _held(value) for state, value in states.items()}

            def known(part: Expression, reads: Mapping[Expression, Expression] = reads) -> Expression:
                return algebra.cast(reads[part], part.dtype) if part in reads else part

            states = {state: evaluate.binding({})(algebra.rewrite(bodies[state], known, {})) for state in states}
        return states

    def _by_the_definition(self, unsafe: Expression, before: States, carried: States) -> States:
        """Where regrouping may have gone wrong, each round takes the steps as written, and settles one more lane."""
        builder = self._builder
        (needed,) = builder.effect(
            "instruction", [self._evaluate(unsafe)], [Tile(BOOL)], name="any_in_warp", literals=()
        )
        rounds = builder.pointwise("where", INDEX, needed, builder.constant(WARP - 1), builder.constant(0))

        def settle(_: Value, *values: Value) -> list[Value]:
            after = self._after_own_steps(dict(zip(before, values, strict=True)))
            return [builder.copy(each) for each in self._passed_on(after, carried).values()]

        return dict(zip(before, builder.loop("round", builder.constant(0), rounds, 1, [*before.values()], settle)))
