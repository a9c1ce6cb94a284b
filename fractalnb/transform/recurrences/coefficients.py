"""The coefficients of a normal form, as the tensors that each token gives to the chunked program.

Each has the shape `[head, slot]` or `[head, slot, size]`, where the heads are all the other axes of the state. Vectors
are left as the user gave them where that is possible, and the numbers that scale them are kept apart, since a tile
can be scaled for much less than a pass through memory costs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fractalnb.data.dtypes import FLOAT32, FLOATS, HALVES
from fractalnb.lang.elementwise import pointwise
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import concat, full, reshape
from fractalnb.transform.copying import Value
from fractalnb.transform.recurrences import normal_form
from fractalnb.transform.recurrences.normal_form import MatrixForm
from fractalnb.transform.recurrences.polynomials import Factor, Term
from fractalnb.transform.recurrences.tiles import SIDE, Precision

At = Callable[[Value], Any]
Side = Literal["row", "column", "neither"]
Slots = Sequence[Sequence[Term]]  # a sum for each slot of a token
_NEVER_NEGATIVE = ("exp", "sigmoid", "softplus", "abs", "sqrt", "rsqrt")


@dataclass(frozen=True)
class Read:
    """`scale * vector @ S`. The fields that are strings name coefficients."""

    name: str
    vector: str
    scale: str | None
    is_decayed: bool  # the state has had this token's decay
    is_new: bool  # and its writes
    is_reset: bool  # and its reset
    dtype: np.dtype
    divides: bool = False  # so the scale may be infinite at a token whose result is not wanted


@dataclass(frozen=True)
class Write:
    """`outer(key, scale * value + feedback)`."""

    name: str
    key: str
    value: str | None
    scale: str | None
    feedback: Read | None = None


@dataclass(frozen=True)
class DecayNames:
    """`exp(logarithm) * factor`."""

    logarithm: str | None
    factor: str | None
    signed: bool


@dataclass(frozen=True)
class Coefficient:
    side: Side
    trace: Callable[[At], Any]
    fill: float = 0.0  # for what is no token, row or column of the state


@dataclass
class Recurrence:
    """The writes with feedback are one, which comes last. A token has a slot for each of them."""

    precision: Precision
    slots: int
    sizes: dict[Side, int]  # filled up to whole tiles
    coefficients: dict[str, Coefficient] = field(default_factory=dict)
    decays: dict[Side, DecayNames] = field(default_factory=dict)
    resets: str | None = None
    writes: list[Write] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)

    @property
    def all_reads(self) -> list[Read]:
        return [*self.reads, *(write.feedback for write in self.writes if write.feedback)]

    def on(self, side: Side) -> list[str]:
        return [name for name, each in self.coefficients.items() if each.side == side]


def gather_coefficients(form: MatrixForm) -> Recurrence:
    """The reads are in the order of those of `form`."""
    return _Gatherer(form).run()


class _Gatherer:
    def __init__(self, form: MatrixForm) -> None:
        self._form, self._names = form, dict[Hashable, str]()
        self._labels: dict[Side, list[int]] = {"row": [form.row], "column": [form.column], "neither": []}
        reads = [read for output in form.outputs for own, _ in output.sums for read in own]
        terms = [term for read in reads for term in read.query]
        terms += [term for write in form.writes for term in (Term(factors=write.key), *write.values, *write.feedback)]
        vectors = [form.along(term, label) for term in terms for label in (form.row, form.column)]
        wide = np.result_type(FLOAT32, *(self._dtype(each) for each in vectors if self._dtype(each) not in HALVES))
        wide = np.promote_types(wide, form.dtype) if form.dtype not in HALVES else wide
        precision = Precision.of(wide, {self._dtype(each) for each in vectors if each})
        unit = SIDE if precision.is_half else 1
        sizes = {side: -(-form.expander.sizes[own[0]] // unit) * unit for side, own in self._labels.items() if own}
        slots = 1 << (max(sum(bool(write.feedback) for write in form.writes), 1) - 1).bit_length()
        self._found = Recurrence(precision, slots, sizes)

    @staticmethod
    def _dtype(factors: Sequence[Factor]) -> np.dtype:
        """The narrowest, since what is derived from data of a half type may be rounded."""
        dtypes = [each.value.type.dtype for each in factors if each.value.type.dtype in FLOATS]
        return min(dtypes, key=lambda dtype: dtype.itemsize, default=FLOAT32)

    def run(self) -> Recurrence:
        form, found = self._form, self._found
        self._decays()
        for number, write in enumerate(each for each in form.writes if not each.feedback):
            found.writes.append(self._write(f"write{number}", [write]))
        if form.has_feedback:
            found.writes.append(self._write("update", [each for each in form.writes if each.feedback]))
        for output in form.outputs:
            for reads, others in output.sums:
                alone = len(reads) == 1 and not others and not reads[0].after
                for read in reads:
                    vector, scale = self._split("q", [read.query], "row", guards=[[]])
                    dtype = output.value.type.dtype if alone else found.precision.wide
                    name, new = f"read{len(found.reads)}", read.is_new
                    divides = bool(scale) and any(x.role == "over" for term in read.query for x in term.factors)
                    found.reads.append(Read(name, vector or "", scale, new, new, new, dtype, divides))
        return found

    # Tensors

    def _sum(self, terms: Sequence[Term], side: Side, dtype: np.dtype | None, at: At) -> Any:
        """With no `dtype`, it is an operand."""
        form, precision = self._form, self._found.precision
        labels, plain = [*form.batch, *self._labels[side]], [x for x in terms if x.number == 1 and len(x.factors) == 1]
        own = plain[0].factors[0].value.type.dtype if len(terms) == 1 and plain else precision.wide
        own = own if own in FLOATS else precision.wide
        parts = [form.expander.product(term.factors, labels, at, own) for term in terms]
        parts = [part if term.number == 1 else part * term.number for part, term in zip(parts, terms, strict=True)]
        total = functools.reduce(operator.add, parts or [form.expander.product([], labels, at, own) * 0])
        return convert(total, dtype or (own if precision.pieces else precision.operand))

    def _add(
        self, name: str, side: Side, slots: Sequence[Callable[[At], Any]], key: Hashable, fill: float = 0.0
    ) -> str:
        """A coefficient, of which `slots` give the first few slots. One that is used twice is added once."""
        found = self._found

        def trace(at: At) -> Any:
            heads = math.prod(self._form.expander.sizes[label] for label in self._form.batch)
            parts = [reshape(each(at), (heads, 1, *[-1] * (side != "neither"))) for each in slots]
            x = concat(parts, 1) if len(parts) > 1 else parts[0]
            for axis, size in enumerate([found.slots, *[found.sizes.get(side)] * (side != "neither")], 1):
                if size and (missing := size - x.shape[axis]):
                    x = concat([x, full((*x.shape[:axis], missing, *x.shape[axis + 1 :]), fill, x.dtype)], axis)
            return x

        if (side, key, fill) not in self._names:
            unique = next(x for x in (name, *(f"{name}{n}" for n in range(2, 99))) if x not in found.coefficients)
            self._names[side, key, fill], found.coefficients[unique] = unique, Coefficient(side, trace, fill)
        return self._names[side, key, fill]

    def _add_sums(
        self, name: str, side: Side, slots: Slots, wide: bool, fill: float = 0.0, guards: Slots | None = None
    ) -> str:
        """A slot is zero where the conditions of all its `guards` fail."""
        form, dtype = self._form, self._found.precision.wide if wide else None
        guards = guards or [[] for _ in slots]

        def trace(terms: Sequence[Term], own: Sequence[Term], at: At) -> Any:
            total = self._sum(terms, side, dtype, at)
            if not own:
                return total
            holds = form.expander.any_holds(own, form.batch, at)
            return pointwise("where", holds if side == "neither" else holds[..., None], total, 0)

        key = tuple(tuple((x.number, form.name_of_all(x.factors)) for x in terms) for terms in (*slots, *guards))
        traces = [functools.partial(trace, terms, own) for terms, own in zip(slots, guards, strict=True)]
        return self._add(name, side, traces, (key, dtype), fill)

    def _split(self, name: str, slots: Slots, side: Side, guards: Slots) -> tuple[str | None, str | None]:
        """A vector, and the number that scales it. A condition goes with both, since it may hide a NaN in either."""
        form, vectors, scales = self._form, [], []
        if not any(slots):
            return None, None
        for terms, own in zip(slots, guards, strict=True):
            if len(own) == 1:  # which does the work of the conditions that it repeats
                terms = [form.apart(term, self._conditions(own[0])) for term in terms]
            along = [(*form.along(x, self._labels[side][0]), *self._conditions(x)) for x in terms]
            if len({form.name_of_all(each) for each in along}) == 1:
                vectors.append([Term(factors=along[0])])
                rests = [form.apart(term, along[0]) for term in terms]
                scales.append([x * Term(factors=self._conditions(terms[0])) if x.factors else x for x in rests])
            else:
                vectors.append(list(terms))
                scales.append([Term()])
        is_one = all(len(terms) == 1 and terms[0].number == 1 and not terms[0].factors for terms in scales)
        scale = None if is_one else self._add_sums(f"{name}_scale", "neither", scales, True, guards=guards)
        return self._add_sums(name, side, vectors, False, guards=guards), scale

    def _conditions(self, term: Term) -> tuple[Factor, ...]:
        """Those that are the same for all rows and columns."""
        return tuple(each for each in term.conditions if not each.axes & {self._form.row, self._form.column})

    def _write(self, name: str, writes: Sequence[normal_form.Write]) -> Write:
        form, feedback = self._form, None
        # A token that is skipped may hold NaN anywhere. So all that it gives to a product is made zero.
        guards = [form.guards([*write.values, *write.feedback], write.key) for write in writes]
        key = self._add_sums("k", "row", [[Term(factors=write.key)] for write in writes], False, guards=guards)
        value, scale = self._split("v", [write.values for write in writes], "column", guards)
        if writes[0].feedback:
            slots = [write.feedback for write in writes]
            decay = form.decay[0].factors if len(form.decay) == 1 and form.decay[0].number == 1 else ()
            # What reads the state after its decay is a vector of its own, often the key, and needs no copy.
            is_decayed = bool(decay) and all(self._has(term, decay) for terms in slots for term in terms)
            slots = [[form.apart(term, decay) for term in terms] for terms in slots] if is_decayed else slots
            vector, factor = self._split("p", slots, "row", guards)
            feedback = Read("feedback", vector or "", factor, is_decayed, False, True, self._found.precision.wide)
        return Write(name, key, value, scale, feedback)

    def _has(self, term: Term, factors: Sequence[Factor]) -> bool:
        return len(term.factors) - len(self._form.apart(term, factors).factors) == len(factors)

    # Decays

    def _decays(self) -> None:
        form, found = self._form, self._found
        stays = [self._conditions(term) for term in (*form.decay, *(x for each in form.writes for x in each.feedback))]
        if all(stays):
            found.resets = self._add("resets", "neither", [functools.partial(self._resets, stays)], "resets")
        if len(form.decay) != 1:
            sides = [
                side for side, own in self._labels.items() if any(own and form.along(x, own[0]) for x in form.decay)
            ]
            side = sides[0] if sides else "neither"
            found.decays[side] = DecayNames(None, self._add_sums("gain", side, [form.decay], True, 1.0), True)
            return
        (term,), conditions = form.decay, stays[0]
        rows, columns = form.along(term, form.row), form.along(term, form.column)
        rest = form.apart(term, (*rows, *columns, *conditions))
        # A condition that the resets do not stand for is a decay of zero.
        rest = rest if found.resets else replace(rest, factors=rest.factors + conditions)
        parts: dict[Side, Term] = {"row": Term(factors=rows), "column": Term(factors=columns), "neither": rest}
        for side, part in parts.items():
            if part.factors or part.number != 1:
                found.decays[side] = self._decay(
                    side, replace(part, summed=term.summed), conditions * bool(found.resets)
                )

    def _decay(self, side: Side, term: Term, conditions: tuple[Factor, ...]) -> DecayNames:
        """The logarithm of an exponential is its argument. Under a reset the decay is not used, and may be NaN."""
        producers = self._form.expander.step.producers

        def operation(factor: Factor) -> str:
            producer = producers.get(factor.value)
            return producer.operation if producer and not producer.attributes.get("frozen") else ""

        powers = [x for x in term.factors if operation(x) == "exp" and not x.is_condition and not x.axes & term.summed]
        arguments = [(x.role, replace(x, value=producers[x.value].operands[0], role="times")) for x in powers]
        logarithms = [Term(1.0 if role == "times" else -1.0, (each, *conditions)) for role, each in arguments]
        rest = self._form.apart(term, powers)
        if rest.number > 0 and not rest.factors:
            logarithms, rest = logarithms + [Term(math.log(rest.number))] * (rest.number != 1), Term()
        wide = len(logarithms) > 1 or (self._found.precision.is_half and side == "neither")
        logarithm = self._add_own("log_decay", side, logarithms, wide, 0.0) if logarithms else None
        if not rest.factors and rest.number == 1:
            return DecayNames(logarithm, None, False)
        signed = rest.number < 0 or not all(x.is_condition or operation(x) in _NEVER_NEGATIVE for x in rest.factors)
        factor = self._add_own("gain", side, [replace(rest, factors=rest.factors + conditions)], wide, 1.0)
        return DecayNames(logarithm, factor, signed)

    def _add_own(self, name: str, side: Side, terms: Sequence[Term], wide: bool, fill: float) -> str:
        """A decay is never rounded. One that is a value of the user's stays in its dtype."""
        (term, *others), precision = terms, self._found.precision
        alone = not (wide or others) and term.number == 1 and [x.role for x in term.factors] == ["times"]
        own = term.factors[0].value.type.dtype if alone else precision.wide
        return self._add(name, side, [functools.partial(self._sum, terms, side, own)], (name, side), fill)

    def _resets(self, stays: Sequence[tuple[Factor, ...]], at: At) -> Any:
        """1 where no term keeps anything of the state."""
        kept = self._form.expander.any_holds([Term(factors=each) for each in stays], self._form.batch, at)
        return convert(pointwise("invert", kept), self._found.precision.wide)
