"""Finding out whether a step is affine in its states, over any of a few semirings.

A step `s -> gain * s + offset` can be composed with the next before `s` is known, which makes a scan parallel. The
states are numbers here: the elements of a larger state have the same step, each for itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, Expression, dtype_range, is_exact
from fractalnb.ir.nest import Definition
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.analysis.dependence import indices_of, reachable
from fractalnb.specialize.analysis.operands import is_zero
from fractalnb.specialize.rewrite.small_states import LARGEST_COUPLED_STATE
from fractalnb.specialize.schedule.loops.step import Step

# Under a larger gain, a state and an offset that cancel in the definition would leave nothing but rounding.
_LARGEST_GAIN = 2.0**20
_LARGEST_TEAM_STATE = 256  # elements
_TOO_COUPLED = f"more than {LARGEST_COUPLED_STATE} numbers of its state feed one another"
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and", "not_equal": "xor"}


@dataclass(frozen=True)
class Semiring:
    add: str
    multiply: str
    zero: Expression
    one: Expression
    selects: bool = False  # every gain is zero or one, and a zero drops whatever it meets, as a reset does

    def plus(self, terms: Iterable[Expression | None]) -> Expression | None:
        """None stands for a zero that is known to be one, here and below."""
        present = [term for term in terms if term is not None]
        return functools.reduce(functools.partial(algebra.pointwise, self.add), present) if present else None

    def times(self, gain: Expression, value: Expression) -> Expression:
        if self.one in (gain, value):
            return value if gain is self.one else gain
        if self.selects:
            return algebra.pointwise("where", algebra.pointwise("equal", gain, self.zero), self.zero, value)
        return algebra.pointwise(self.multiply, gain, value)


def _semirings(dtype: np.dtype) -> list[Semiring]:
    low, high = dtype_range(dtype) if is_exact(dtype) else (-math.inf, math.inf)
    if dtype == BOOL:
        table: list[tuple[str, str, float, float]] = []
    else:
        table = [("add", "multiply", 0, 1), ("maximum", "minimum", low, high), ("minimum", "maximum", high, low)]
    if is_exact(dtype):  # integers wrap, so their addition does not distribute over a maximum
        ones = -1 if low else high
        table += [("or", "and", 0, ones), ("and", "or", ones, 0), ("xor", "and", 0, ones)]
    else:
        table += [("maximum", "add", low, 0), ("minimum", "add", high, 0), ("logaddexp", "add", low, 0)]
    return [
        Semiring(add, multiply, algebra.constant(zero, dtype), algebra.constant(one, dtype))
        for add, multiply, zero, one in table
    ]


@dataclass(frozen=True)
class Form:
    """The sum of each state times its gain, and of the offset."""

    gains: Mapping[Definition, Expression] = field(default_factory=dict)
    offset: Expression | None = None

    def mapped(self, change: Callable[[Expression], Expression]) -> Form:
        return Form({state: change(gain) for state, gain in self.gains.items()}, self.offset and change(self.offset))


def merged(
    first: Form, second: Form, merge: Callable[[Expression | None, Expression | None], Expression | None]
) -> Form:
    gains = {state: merge(first.gains.get(state), second.gains.get(state)) for state in {**first.gains, **second.gains}}
    offset = merge(first.offset, second.offset) if first.offset or second.offset else None
    return Form({state: gain for state, gain in gains.items() if gain}, offset)


@dataclass(frozen=True)
class Affine:
    """The form of each state's next value."""

    semiring: Semiring
    forms: Mapping[Definition, Form]

    def mapped(self, change: Callable[[Expression], Expression]) -> Affine:
        return replace(self, forms={state: form.mapped(change) for state, form in self.forms.items()})

    def after(self, earlier: Affine) -> Affine:
        ring, forms = self.semiring, {}
        for state, form in self.forms.items():
            parts = [
                earlier.forms[each].mapped(functools.partial(ring.times, gain)) for each, gain in form.gains.items()
            ]
            add = functools.partial(merged, merge=lambda *terms: ring.plus(terms))
            forms[state] = functools.reduce(add, [*parts, Form(offset=form.offset)])
        return replace(self, forms=forms)

    def applied_to(self, values: Mapping[Definition, Expression]) -> dict[Definition, Expression]:
        constants = Affine(self.semiring, {state: Form(offset=value) for state, value in values.items()})
        return {state: form.offset or self.semiring.zero for state, form in self.after(constants).forms.items()}

    def sources(self, state: Definition) -> list[Definition]:
        """The states that reach it in any number of steps, itself included."""
        found = reachable([state], lambda each: self.forms[each].gains)
        return [each for each in self.forms if each in found]

    @property
    def is_exact(self) -> bool:
        """Whether regrouping can at most round, so that no result needs a second look."""
        return self.semiring.selects or is_exact(self.semiring.zero.dtype)

    def is_unsafe(self, value: Expression) -> Expression:
        """Whether a regrouped state may be one that the definition does not give: a product may have overflowed."""
        if self.semiring.multiply != "multiply":
            return algebra.pointwise("isnan", value)
        return _exceeds(value, float(np.finfo(value.dtype).max))

    def is_too_large(self, gain: Expression) -> Expression:
        cancels = len(self.forms) > 1 or any(form.offset for form in self.forms.values())
        real = self.semiring.multiply == "multiply" and not self.is_exact and gain is not self.semiring.one
        return _exceeds(gain, _LARGEST_GAIN) if real and cancels else algebra.FALSE


def _exceeds(value: Expression, limit: float) -> Expression:
    """True of NaN too."""
    size = algebra.pointwise("abs", value)
    return algebra.negate(algebra.pointwise("less_equal", size, algebra.constant(limit, value.dtype)))


def next_states(step: Step) -> dict[Definition, Expression]:
    """Each state's value as one expression, whose only reads of the step's equations are of the step before."""

    @functools.cache
    def expanded(equation: Definition) -> Expression:
        return algebra.rewrite(equation.body, rule, {})

    @functools.cache
    def without_first_steps(part: Expression) -> Expression:
        part = part.operands[2] if part in step.first_steps else part
        return algebra.rebuild(part, [without_first_steps(each) for each in part.operands])

    def rule(part: Expression) -> Expression:
        if part.operation != "read" or not step.serves(part) or step.steps_back(part) != 0:
            return part
        return algebra.substitute(expanded(part.detail), indices_of(part))

    states = {read.detail for read in step.served if step.steps_back(read) != 0}
    return {each: without_first_steps(expanded(each)) for each in step.definitions if each in states}


def state_before(step: Step, state: Definition) -> Expression:
    loop = step.loops[-1]
    return algebra.substitute(algebra.read_in_place(state), {loop: algebra.subtract(algebra.at(loop), 1)})


def find_affine(step: Step) -> Affine | str:
    """Its form, or why it has none, in the user's terms."""
    carried = [read for read in step.served if step.steps_back(read) != 0]
    if len(step.loops) > 1:
        return "it has a scan inside its step"
    if step.weights or any(read is not state_before(step, read.detail) for read in carried):
        return f"its step links the elements of a state of more than {LARGEST_COUPLED_STATE} numbers"
    if len({(read.detail.axes, in_registers(read.dtype)) for read in carried}) != 1:
        return "parts of its state that feed one another differ in shape or dtype"
    if math.prod(axis.size or math.inf for axis in step.inner_axes(carried[0].detail)) > _LARGEST_TEAM_STATE:
        return "its step is too large for one warp"
    bodies = next_states(step)
    variables = {state_before(step, state): state for state in bodies}
    found, obstacles = [], []
    for semiring in _semirings(in_registers(carried[0].dtype)):
        try:
            reader = _Reader(semiring, variables, step)
            found.append(_selecting(Affine(semiring, {state: reader.form(body) for state, body in bodies.items()})))
        except _NotAffine as obstacle:
            obstacles.append(obstacle.args[0])
    if not found:
        return f"its step is not affine in the state, which passes through `{obstacles[0]}`"
    small = (each for each in found if all(len(each.sources(state)) <= LARGEST_COUPLED_STATE for state in bodies))
    return max(small, key=lambda each: each.semiring.selects, default=_TOO_COUPLED)


def _selecting(affine: Affine) -> Affine:
    ring = affine.semiring

    def selects(gain: Expression) -> bool:
        chooses = gain.operation == "choose" or _is(gain, "where")
        return all(map(selects, gain.operands[1:])) if chooses else gain in (ring.zero, ring.one)

    plain = all(
        each is state and selects(gain) for state, form in affine.forms.items() for each, gain in form.gains.items()
    )
    return replace(affine, semiring=replace(ring, selects=plain))


def _is(part: Expression, name: str) -> bool:
    return part.operation == "pointwise" and part.detail == name


class _NotAffine(Exception):
    """Its argument names the operation that is not."""


def _name(part: Expression) -> str:
    return str({"pointwise": part.detail, "cast": "astype", "choose": "where"}.get(part.operation, part.operation))


class _Reader:
    """Reads expressions as forms in `variables`."""

    def __init__(self, semiring: Semiring, variables: Mapping[Expression, Definition], step: Step) -> None:
        self._ring, self._variables, self._step, self._dtype = semiring, variables, step, semiring.zero.dtype
        self.form, self._varies = functools.cache(self._form), functools.cache(self._find_varying)

    def _find_varying(self, part: Expression) -> bool:
        is_state = part.operation == "read" and part.detail in self._step.definitions
        return is_state or part in self._variables or any(map(self._varies, part.operands))

    def _wide(self, part: Expression) -> Expression:
        if self._varies(part) or in_registers(part.dtype) != self._dtype:
            raise _NotAffine(_name(part))
        return (
            algebra.constant(part.detail, self._dtype) if algebra.is_constant(part) else algebra.cast(part, self._dtype)
        )

    def _form(self, part: Expression) -> Form:
        if not self._varies(part):
            return Form(offset=None if self._wide(part) is self._ring.zero else self._wide(part))
        if in_registers(part.dtype) != self._dtype:
            raise _NotAffine(_name(part))
        if part in self._variables:
            return Form({self._variables[part]: self._ring.one})
        if part.operation == "cast":
            return self.form(part.operands[0])
        if part.operation == "choose" or _is(part, "where"):
            return self._choice(part)
        if part.operation == "affine" and self._ring.add == "add":
            terms, offset = algebra.linear_form(part)
            scaled = (self._scaled(self.form(term), algebra.constant(by, self._dtype)) for term, by in terms.items())
            return self._sum(*scaled, self.form(algebra.constant(offset, self._dtype)))
        if part.operation != "pointwise":
            raise _NotAffine(_name(part))
        return self._pointwise(_ON_BOOLEANS.get(part.detail, part.detail) if part.dtype == BOOL else part.detail, part)

    def _sum(self, *forms: Form) -> Form:
        return functools.reduce(functools.partial(merged, merge=lambda *terms: self._ring.plus(terms)), forms)

    def _scaled(self, form: Form, by: Expression) -> Form:
        return form.mapped(functools.partial(self._ring.times, by))

    def _pointwise(self, name: str, part: Expression) -> Form:
        ring, first, last = self._ring, part.operands[0], part.operands[-1]
        negative = functools.partial(algebra.pointwise, "negative")
        if name == ring.add:
            return self._sum(self.form(first), self.form(last))
        if ring.add == "logaddexp" and (terms := _log_of_sum(part)):
            return self._sum(*map(self.form, terms))
        if name == ring.multiply:
            varying, other = (first, last) if self._varies(first) else (last, first)
            if self._varies(other):
                raise _NotAffine(name)
            return self._scaled(self.form(varying), self._wide(other))
        match name, ring.add, ring.multiply:
            case "negative", "add", _:
                return self.form(first).mapped(negative)
            case "subtract", "add", _:
                return self._sum(self.form(first), self.form(last).mapped(negative))
            case "divide", "add", _ if not self._varies(last):
                return self.form(first).mapped(lambda each: algebra.pointwise("divide", each, self._wide(last)))
            case "subtract", _, "add" if not self._varies(last):
                return self._scaled(self.form(first), negative(self._wide(last)))
            case "softplus", "logaddexp", _:
                return self._sum(self.form(first), Form(offset=ring.one))
        raise _NotAffine(_name(part))

    def _choice(self, part: Expression) -> Form:
        condition, then, otherwise = part.operands
        if self._varies(condition):
            if not self._only_keeps_a_zero(part):
                raise _NotAffine(_name(part))
            return self.form(otherwise)
        pick = algebra.choose if part.operation == "choose" else functools.partial(algebra.pointwise, "where")
        zero = self._ring.zero
        return merged(self.form(then), self.form(otherwise), lambda x, y: pick(condition, x or zero, y or zero))

    def _only_keeps_a_zero(self, part: Expression) -> bool:
        """Whether it is `where(x == 0, 0, x * slope)`, as in a gradient. For a finite slope that is `x * slope`."""
        condition, then, otherwise = part.operands
        if self._ring.add != "add" or not (
            _is(condition, "equal") and is_zero(condition.operands[1]) and is_zero(then)
        ):
            return False
        flow = condition.operands[0]
        if is_exact(flow.dtype):
            return False
        return _Reader(self._ring, {flow: self._step.definitions[0]}, self._step).form(otherwise).offset is None


def _log_of_sum(part: Expression) -> list[Expression]:
    """The terms of `log(exp(x) + exp(y) + ...)`, which may be shifted by any number against overflow."""
    shifts: list[tuple[Expression, Expression | None]] = [(part, None)]
    shifts += zip(part.operands, part.operands[::-1], strict=True) if _is(part, "add") else ()

    def summands(total: Expression) -> list[Expression]:
        return [each for side in total.operands for each in summands(side)] if _is(total, "add") else [total]

    for logarithm, shift in shifts:
        terms = summands(logarithm.operands[0]) if _is(logarithm, "log") else []
        if terms and all(_is(term, "exp") for term in terms):
            powers = [term.operands[0] for term in terms]
            if shift is None:
                return powers
            if all(_is(power, "subtract") and power.operands[1] is shift for power in powers):
                return [power.operands[0] for power in powers]
    return []
