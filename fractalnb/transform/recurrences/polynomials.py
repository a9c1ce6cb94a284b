"""Multiplying a step out. Each value becomes a sum of products of tensors, whose axes carry labels as in `einsum`.

    s + outer(k, b * (v - k @ s))   =>   s[i, j]  +  k[i] b v[j]  -  k[i] b k[m] s[m, j], summed over m

So spellings that mean the same give the same terms. The axes of the state have their own numbers as labels.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fractalnb.data.dtypes import BOOL, FLOAT32, FLOATS
from fractalnb.ir.program import Type
from fractalnb.ir.skeleton import Statement
from fractalnb.lang import reductions
from fractalnb.lang.elementwise import pointwise
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import broadcast_to, permute, reshape, sliced
from fractalnb.lang.values import lift
from fractalnb.transform.copying import Value
from fractalnb.transform.recurrences.steps import Refusal, Step

_MOST_TERMS = 256
_ON_INDICES: dict[str, Callable[..., np.ndarray]] = {"add": np.add, "subtract": np.subtract, "equal": np.equal}
_REGROUPED = "a reshape, or a sum over several axes at once, merges or cuts the axes of the state"


@dataclass(frozen=True)
class Fixed:
    """In place of a label: the axis is taken at this index."""

    index: int


@dataclass(frozen=True)
class Merged:
    """In place of a label: a reshape has made one axis of those with these labels."""

    labels: tuple[int, ...]


Label = int | Fixed | Merged
Labels = tuple[Label, ...]
_ONLY = Fixed(0)  # of an axis of size 1


@dataclass(frozen=True)
class Factor:
    """A term is multiplied by it, or divided by it, or is zero unless it holds or does not hold."""

    value: Value
    labels: Labels
    role: Literal["times", "over", "if", "unless"] = "times"
    shape: tuple[int, ...] | None = None  # that the labels are for, if it is not that of the value

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(label for label in self.labels if isinstance(label, int))

    @property
    def is_condition(self) -> bool:
        return self.role in ("if", "unless")

    def renamed(self, names: dict[int, Any]) -> Factor:
        return replace(self, labels=tuple(names.get(x, x) if isinstance(x, int) else x for x in self.labels))


@dataclass(frozen=True)
class Term:
    """`number` times the `factors` and the `state`, summed over the labels `summed`, where `equal` labels agree."""

    number: float = 1.0
    factors: tuple[Factor, ...] = ()
    state: Factor | None = None
    summed: frozenset[int] = frozenset()
    equal: tuple[tuple[int, int], ...] = ()

    def __mul__(self, other: Term) -> Term:
        if self.state and other.state:
            raise Refusal("the step multiplies the state by itself")
        factors, summed = self.factors + other.factors, self.summed | other.summed
        return Term(self.number * other.number, factors, self.state or other.state, summed, self.equal + other.equal)

    @property
    def conditions(self) -> tuple[Factor, ...]:
        """The term is zero unless all of these hold, whatever NaN its other factors have."""
        return tuple(each for each in self.factors if each.is_condition and not each.axes & self.summed)

    def renamed(self, names: dict[int, Any]) -> Term:
        factors, state = tuple(each.renamed(names) for each in self.factors), self.state and self.state.renamed(names)
        equal = tuple((names.get(a, a), names.get(b, b)) for a, b in self.equal)
        return Term(self.number, factors, state, self.summed - names.keys(), equal)

    def without_identities(self) -> Term:
        """A sum over one axis of an identity matrix only renames that axis."""
        for place, pair in enumerate(self.equal):
            for gone, kept in pair, pair[::-1]:
                if gone in self.summed and gone != kept:
                    rest = replace(self, equal=self.equal[:place] + self.equal[place + 1 :])
                    return rest.renamed({gone: kept}).without_identities()
        return self


class Expander:
    """Multiplies out the values of one step. What follows from none of the `states` is a coefficient."""

    def __init__(self, step: Step, states: Collection[int]) -> None:
        self.step, self._states = step, frozenset(states)
        self.sizes: dict[int, int] = {}
        self._labels = itertools.count(1 << 10)
        self.key = functools.cache(self._key)

    def depends(self, value: Value) -> bool:
        return not self._states.isdisjoint(self.step.states_in(value))

    def new_labels(self, shape: Sequence[int], labels: Iterable[int] | None = None) -> Labels:
        found = tuple(_ONLY if size == 1 else label for size, label in zip(shape, labels or self._labels, strict=False))
        self.sizes |= {label: size for label, size in zip(found, shape, strict=True) if isinstance(label, int)}
        return found

    def _key(self, value: Value) -> Hashable:
        """Equal for two values that are computed in the same way, as where a model takes one slice twice."""
        producer = self.step.producers.get(value)
        if producer is None or producer.regions or self.depends(value) or value.type.depth:
            return value
        attributes = [(name, x.tobytes() if name == "value" else x) for name, x in producer.attributes.items()]
        return producer.operation, value.type, *attributes, *map(self.key, producer.operands)

    def expand(
        self, value: Value, labels: Labels, atoms: Collection[Value], batch: Collection[int] | None
    ) -> list[Term]:
        """The `atoms` stay whole. Only labels outside `batch` make a coefficient a matrix, which is taken apart."""
        terms = [term.without_identities() for term in _Expansion(self, atoms, batch).of(value, labels)]
        for factor in (each for term in terms for each in (*term.factors, term.state) if each):
            if len(factor.axes) < sum(isinstance(label, int) for label in factor.labels):
                raise Refusal("the step takes the diagonal of a matrix")
        return terms

    def factor(self, value: Value, labels: Labels, role: Any = "times") -> Factor:
        """With merged axes apart again."""
        if not any(isinstance(label, Merged) for label in labels):
            return Factor(value, labels, role)
        own = _unmerged(labels)
        return Factor(value, own, role, tuple(self.sizes[label] for label in own))

    def before_reshape(self, labels: Labels, shape: Sequence[int]) -> Labels | None:
        """The labels of an operand of that `shape`, unless one of the result's would have to be cut in parts."""
        rest, found = list(_unmerged(labels)), list[Label]()
        for size in shape:
            own: list[int] = []
            while rest and math.prod(self.sizes[label] for label in own) < size:
                own.append(rest.pop(0))
            if math.prod(self.sizes[label] for label in own) != size:
                return None
            found.append(Merged(tuple(own)) if len(own) > 1 else own[0] if own else _ONLY)
        return tuple(found)

    def product(self, factors: Sequence[Factor], labels: Sequence[int], at: Callable[[Value], Any], dtype: Any) -> Any:
        """Trace the product of `factors` as a tensor with an axis for each of `labels`, summed over any other."""
        others = sorted({label for each in factors for label in each.axes} - set(labels))
        order = [*labels, *others]

        def aligned(factor: Factor) -> Any:
            cuts = [slice(x.index, x.index + 1) if isinstance(x, Fixed) else slice(None) for x in factor.labels]
            own = [label for label in factor.labels if isinstance(label, int)]
            whole = reshape(at(factor.value), factor.shape) if factor.shape else at(factor.value)
            x = reshape(sliced(whole, cuts), [self.sizes[label] for label in own])
            x = permute(x, sorted(range(len(own)), key=lambda axis: order.index(own[axis])))
            return reshape(x, [self.sizes[label] if label in own else 1 for label in order])

        times = [convert(aligned(each), dtype) for each in factors if each.role == "times"]
        total = functools.reduce(operator.mul, times or [convert(lift(1.0), dtype)])
        for factor in factors:
            if factor.role == "over":
                total = total / convert(aligned(factor), dtype)
        for factor in (each for each in factors if each.is_condition):
            total = pointwise("where", aligned(factor), *((total, 0) if factor.role == "if" else (0, total)))
        total = broadcast_to(total, [self.sizes[label] for label in order])
        return reductions.sum(total, tuple(range(len(labels), len(order)))) if others else total

    def any_holds(self, terms: Sequence[Term], labels: Sequence[int], at: Callable[[Value], Any]) -> Any:
        """Trace, with an axis for each of `labels`, whether the conditions of one of `terms` hold anywhere."""
        each = (convert(self.product(term.conditions, labels, at, FLOAT32), BOOL) for term in terms)
        return functools.reduce(operator.or_, each)


def _unmerged(labels: Labels) -> tuple[int, ...]:
    parts = (x.labels if isinstance(x, Merged) else (x,) for x in labels if not isinstance(x, Fixed))
    return tuple(itertools.chain(*parts))


def _broadcast(labels: Labels, operand: Value) -> Labels:
    shape = operand.type.shape
    return tuple(_ONLY if size == 1 else x for x, size in zip(labels[len(labels) - len(shape) :], shape, strict=True))


class _Expansion:
    def __init__(self, expander: Expander, atoms: Collection[Value], batch: Collection[int] | None) -> None:
        self._expander, self._atoms, self._batch = expander, atoms, batch

    def of(self, value: Value, labels: Labels) -> list[Term]:
        if value in self._atoms:
            if any(isinstance(label, Merged) for label in labels):
                raise Refusal(_REGROUPED)
            return [Term(state=Factor(value, labels))]
        producer, depends = self._expander.step.producers.get(value), self._expander.depends(value)
        whole = self._expander.factor(value, labels)
        is_matrix = self._batch is not None and len(whole.axes - set(self._batch)) > 1
        plain = producer and not (producer.attributes.get("frozen") or producer.attributes.get("transparent"))
        terms = None
        if producer and plain and (depends or self._batch is not None):
            terms = self._monomial(producer, labels, depends or is_matrix)
            if terms is None and (depends or is_matrix):
                terms = self._polynomial(producer, labels)
        if terms is None and depends:
            raise Refusal(_why_not_linear(producer))
        if terms and len(terms) > _MOST_TERMS:
            raise Refusal("the step has too many terms")
        return [Term(factors=(whole,))] if terms is None else terms

    def _operand(self, statement: Statement[Type], number: int, labels: Labels) -> list[Term]:
        operand = statement.operands[number]
        return self.of(operand, _broadcast(labels, operand))

    def _monomial(self, statement: Statement[Type], labels: Labels, opened: bool) -> list[Term] | None:
        """The operations that make no more terms than they take."""
        name, (result,) = statement.operation, statement.results[:1]
        if name == "constant":
            return _constant(statement.attributes["value"], labels) if not result.type.depth else None
        operand, *_ = statement.operands or (result,)
        shape = operand.type.shape
        if name == "broadcast" or (name == "astype" and _keeps_value(operand, result, opened)):
            return self._operand(statement, 0, labels)
        if name == "reshape" and (own := self._expander.before_reshape(labels, shape)) is not None:
            return self.of(operand, own)
        if name == "permute":
            return self.of(operand, tuple(labels[place] for place in np.argsort(statement.attributes["axes"])))
        if result.type.dtype not in FLOATS:
            return None
        if name == "negative":
            return [Term(-1.0) * term for term in self._operand(statement, 0, labels)]
        if name == "multiply":
            sides = self._operand(statement, 0, labels), self._operand(statement, 1, labels)
            return [left * right for left, right in itertools.product(*sides)]
        if name == "divide" and not self._expander.depends(divisor := statement.operands[1]):
            over = Term(factors=(self._viewed(divisor, _broadcast(labels, divisor), "over"),))
            return [term * over for term in self._operand(statement, 0, labels)]
        return None

    def _polynomial(self, statement: Statement[Type], labels: Labels) -> list[Term] | None:
        name, operands = statement.operation, statement.operands
        if statement.regions or statement.results[0].type.dtype not in FLOATS:
            return None
        if name in ("add", "subtract"):
            sign = Term(1.0 if name == "add" else -1.0)
            return [*self._operand(statement, 0, labels), *(sign * x for x in self._operand(statement, 1, labels))]
        if name == "where" and not self._expander.depends(operands[0]):
            return self._choice(statement, labels)
        if name == "dot":
            *batch, row, column = labels
            (depth,) = self._expander.new_labels(operands[0].type.shape[-1:])
            sides = self.of(operands[0], (*batch, row, depth)), self.of(operands[1], (*batch, depth, column))
            return self._summed([left * right for left, right in itertools.product(*sides)], [depth])
        if name == "reduce_tensor" and statement.attributes["kind"] == "sum":
            shape, axes, kept = operands[0].type.shape, statement.attributes["axes"], iter(labels)
            fresh = self._expander.new_labels(shape)
            own = tuple(fresh[axis] if axis in axes else next(kept) for axis in range(len(shape)))
            return self._summed(self.of(operands[0], own), [fresh[axis] for axis in axes])
        return None

    def _summed(self, terms: list[Term], labels: Sequence[Label]) -> list[Term]:
        for label in (each for each in labels if isinstance(each, int)):
            size, summed = Term(float(self._expander.sizes[label])), Term(summed=frozenset([label]))
            terms = [term * (summed if _mentions(term, label) else size) for term in terms]
        return terms

    def _choice(self, statement: Statement[Type], labels: Labels) -> list[Term]:
        condition = self._viewed(statement.operands[0], _broadcast(labels, statement.operands[0]), "if")
        then, otherwise = self._operand(statement, 1, labels), self._operand(statement, 2, labels)
        if not otherwise and (known := self._known(condition.value)) is not None:
            diagonal = _constant(known, condition.labels)
            if diagonal and diagonal[0].equal:
                return [term * diagonal[0] for term in then]
        # What both sides have needs no condition.
        both = Counter(then) & Counter(otherwise)
        sides = (Counter(then) - both, condition), (Counter(otherwise) - both, replace(condition, role="unless"))
        return [*both.elements(), *(x * Term(factors=(factor,)) for terms, factor in sides for x in terms.elements())]

    def _known(self, value: Value) -> np.ndarray | None:
        """Its numbers, if it only compares constants, as a mask for a diagonal does."""
        producer = self._expander.step.producers.get(value)
        if producer is None or value.type.depth or producer.operation not in ("constant", *_ON_INDICES):
            return None
        if producer.operation == "constant":
            return np.asarray(producer.attributes["value"])
        operands = [self._known(each) for each in producer.operands]
        return None if any(each is None for each in operands) else _ON_INDICES[producer.operation](*operands)

    def _viewed(self, value: Value, labels: Labels, role: Any) -> Factor:
        """`value` as one factor, seen through the statements that only add or move axes."""
        producer = self._expander.step.producers.get(value)
        if producer and producer.operation in ("broadcast", "reshape", "permute"):
            match self.of(value, labels) if self._batch is not None else []:
                case [Term(1.0, (factor,), None, _, ())] if factor.role == "times" and factor.value is not value:
                    return replace(factor, role=role)
        return self._expander.factor(value, labels, role)


def _mentions(term: Term, label: int) -> bool:
    factors = [*term.factors, *filter(None, [term.state])]
    return any(label in each.axes for each in factors) or any(label in pair for pair in term.equal)


def _keeps_value(operand: Value, result: Value, opened: bool) -> bool:
    """A vector that the user has rounded stays rounded. For a matrix, which is never formed, that cannot be."""
    before, after = operand.type.dtype, result.type.dtype
    return before in FLOATS and after in FLOATS and (opened or before.itemsize < after.itemsize)


def _constant(numbers: Any, labels: Labels) -> list[Term] | None:
    """A number, or a multiple of an identity matrix."""
    data = np.asarray(numbers).astype(np.float64)
    if not data.size or not np.isfinite(number := data.item(0)):
        return None
    if (data == number).all():
        return [Term(number)] if number else []
    pair = [label for label in labels if isinstance(label, int)]
    if len(pair) == 2 == data.squeeze().ndim and np.array_equal(data.squeeze(), number * np.eye(max(data.shape))):
        return [Term(number, equal=((pair[0], pair[1]),))]
    return None


def _why_not_linear(producer: Statement[Type] | None) -> str:
    if producer is None or producer.regions:
        return "the state goes through another loop inside the step"
    if producer.attributes.get("frozen"):
        return "the step applies stop_gradient to the state"
    if producer.operation == "reshape":
        return _REGROUPED
    if producer.operation in ("slice", "concat", "take", "stack", "unstack", "update"):
        return "the step takes the state apart"
    names = {"reduce_tensor": producer.attributes.get("kind"), "divide": "a division", "where": "a condition"}
    return f"the step applies {names.get(producer.operation) or producer.operation} to the state, which is not linear"
