"""The normal form of a step whose state is a matrix, for each index of its other axes.

    u[t] = v[t] + p[t] @ S[t-1]
    S[t] = diag(d[t]) S[t-1] diag(e[t]) + the sum over a few writes of outer(k[t], u[t])
    o[t] = q[t] @ S[t]    or    q[t] @ S[t-1]

The *rows* of `S` are the axis that reads sum over. Every coefficient is a sum of terms that need no state.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fractalnb.data.dtypes import FLOATS
from fractalnb.ir.skeleton import inputs_of
from fractalnb.transform.copying import Value
from fractalnb.transform.recurrences.axes import long_axes
from fractalnb.transform.recurrences.polynomials import Expander, Factor, Fixed, Label, Labels, Term
from fractalnb.transform.recurrences.steps import Crosswise, Refusal, Step

SMALLEST_SIDE = 8  # a smaller state is quicker as it is
_MOST_WRITES = _MOST_READS = 8
_FULL_RANK = "the step adds a matrix to the state that is no sum of a few outer products"


class Elementwise(Refusal):
    """Every element of the state has a decay of its own, so there is no product to be found."""


@dataclass
class Write:
    key: tuple[Factor, ...]  # along the rows
    values: list[Term] = field(default_factory=list)  # along the columns
    feedback: list[Term] = field(default_factory=list)  # along the rows


@dataclass
class Read:
    """`query @ S`, times the factors `after`, which lie along the columns."""

    query: list[Term]
    is_new: bool  # it sees what its own token has written
    after: tuple[Factor, ...]


@dataclass
class Output:
    """A value of the step that reads the state. It has reads and other terms for each index of its axes `extra`."""

    value: Value
    labels: Labels
    extra: list[int]
    sums: list[tuple[list[Read], list[Term]]]


@dataclass
class MatrixForm:
    expander: Expander
    dtype: np.dtype
    batch: list[int]
    row: int
    column: int
    decay: list[Term] = field(default_factory=list)  # its factors lie along the rows, the columns or neither
    writes: list[Write] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    @property
    def has_feedback(self) -> bool:
        return any(write.feedback for write in self.writes)

    def along(self, term: Term, label: int) -> tuple[Factor, ...]:
        """The factors that vary along the rows or the columns, and those that a sum ties to them."""
        return tuple(each for group in _groups(term) if any(label in x.axes for x in group) for each in group)

    def apart(self, term: Term, factors: Sequence[Factor]) -> Term:
        """`term`, less `factors`."""
        surplus = Counter(map(self.name_of, factors))
        kept = []
        for factor in term.factors:
            surplus[self.name_of(factor)] -= 1
            kept += [factor] * (surplus[self.name_of(factor)] < 0)
        return replace(term, factors=tuple(kept))

    def guards(self, terms: Sequence[Term], shared: tuple[Factor, ...]) -> list[Term]:
        """The conditions under which one of `terms`, times `shared`, counts; or none if one always does."""
        found = [(term * Term(factors=shared)).conditions for term in terms]
        return list({self.name_of_all(each): Term(factors=each) for each in found}.values()) if all(found) else []

    def name_of(self, factor: Factor) -> Hashable:
        return self.expander.key(factor.value), factor.labels, factor.role, factor.shape

    def name_of_all(self, factors: Sequence[Factor]) -> Hashable:
        return frozenset(Counter(map(self.name_of, factors)).items())


def sides_of(value: Value) -> list[int]:
    return [size for size in value.type.shape if size >= SMALLEST_SIDE]


def is_matrix(state: Value) -> bool:
    is_float_tensor = not state.type.depth and state.type.dtype in FLOATS
    return is_float_tensor and len(sides_of(state)) > 1 and 0 not in state.type.shape


def find_form(step: Step, state: int) -> MatrixForm | None:
    """Raises a `Refusal` if that state has none. Gives None if the step does not read the state to update it.

    The step's other states count as coefficients.
    """
    expander, shape = Expander(step, [state]), step.before[state].type.shape
    if step.after[state] is step.before[state] or not expander.depends(step.after[state]):
        return None
    labels = expander.new_labels(shape, range(len(shape)))
    sides = [axis for axis in reversed(range(len(shape))) if shape[axis] >= SMALLEST_SIDE]
    # The update of a state that is read at all may be multiplied out in several ways. Its reads say which is meant.
    wanted = [*step.outputs, *(after for number, after in enumerate(step.after) if number != state)]
    values = _reading(expander, state, wanted)
    rows = {_summed_axis(expander, state, value) for value in values} or set(sides)
    if len(rows) > 1 and values:
        raise Crosswise("the state is read along two of its axes")
    refusals = []
    for column, row in itertools.permutations(sides, 2):
        if row in rows:
            batch = [label for label in labels if isinstance(label, int) and label not in (row, column)]
            try:
                return _Sorter(MatrixForm(expander, step.before[state].type.dtype, batch, row, column), state).run(
                    labels, values
                )
            except Refusal as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


def _reading(expander: Expander, state: int, wanted: Sequence[Value]) -> list[Value]:
    """The values, smaller than the state, through which `wanted` depend on it."""
    step = expander.step
    whole, merged = {step.before[state], step.after[state]}, set[Value]()
    for statement in step.body.statements:
        if statement.operation not in ("dot", "reduce_tensor") and not whole.isdisjoint(inputs_of([statement])):
            whole.update(statement.results)
            if statement.operation == "reshape" and not _has_same_axes(*statement.operands, *statement.results):
                merged.update(statement.results)
        if not merged.isdisjoint(statement.operands):
            merged.update(statement.results)
    if not whole.isdisjoint(wanted):
        raise Refusal("every state is a result, or is used whole. Read it by a product inside the step")
    users: dict[Value, list[Value | None]] = {value: [None] for value in wanted}
    found = []
    for statement in reversed(step.body.statements):
        if (result := next((each for each in statement.results if each in users), None)) and expander.depends(result):
            if whole.isdisjoint(inputs_of([statement])):
                for operand in inputs_of([statement]):
                    users.setdefault(operand, []).append(result)
            else:
                found.append(result)

    def extended(value: Value) -> Value:
        """As far as it is only scaled or rounded, which can be done before it is stored."""
        user = users[value][0] if len(users[value]) == 1 else None
        if user is None or user.type.dtype not in FLOATS or math.prod(user.type.shape) != math.prod(value.type.shape):
            return value
        statement = step.producers[user]
        others = [each for each in statement.operands if each is not value]
        scales = statement.operation == "multiply" or (statement.operation, statement.operands[0]) == ("divide", value)
        scales = scales and all(_is_one_number_a_vector(x, user) and not expander.depends(x) for x in others)
        # A product may take several axes of the state as one, as `einsum` does. The next reshape parts them again.
        axes_fit = _has_same_axes(user, value) or (value in merged and value in found)
        moves = statement.operation in ("astype", "reshape") and axes_fit and not statement.attributes.get("frozen")
        return extended(user) if (scales and others) or moves else value

    return [extended(value) for value in reversed(found)]


def _is_one_number_a_vector(factor: Value, vectors: Value) -> bool:
    sizes = zip(reversed(vectors.type.shape), reversed(factor.type.shape), strict=False)
    return next((own for size, own in sizes if size != 1), 1) == 1


def _has_same_axes(first: Value, second: Value) -> bool:
    return long_axes(first.type.shape) == long_axes(second.type.shape)


def _atoms(expander: Expander, state: int) -> list[Value]:
    return [expander.step.before[state], expander.step.after[state]]


def _places(expander: Expander, state: int, value: Value) -> tuple[Labels, Labels]:
    """Fresh labels for a value that reads the state, and those that the state then has."""
    labels = expander.new_labels(value.type.shape)
    states = [term.state for term in expander.expand(value, labels, _atoms(expander, state), None) if term.state]
    if not states:
        raise Refusal("a read of the state is always zero")
    return labels, states[0].labels


def _summed_axis(expander: Expander, state: int, value: Value) -> int:
    own, theirs = _places(expander, state, value)
    summed = [axis for axis, label in enumerate(theirs) if isinstance(label, int) and label not in own]
    if len(summed) != 1:
        raise Crosswise("the state is read by a sum over several of its axes")
    return summed[0]


def _groups(term: Term) -> list[list[Factor]]:
    """Its factors, with those together that share a label which is summed over."""
    groups: list[list[Factor]] = []
    for factor in term.factors:
        tied = [group for group in groups if any(factor.axes & each.axes & term.summed for each in group)]
        groups = [group for group in groups if not any(group is each for each in tied)]
        groups.append([*itertools.chain(*tied), factor])
    return groups


class _Sorter:
    def __init__(self, form: MatrixForm, state: int) -> None:
        self._form, self._expander, self._state = form, form.expander, state
        self._writes: dict[Hashable, Write] = {}
        self._source = len(self._expander.step.before[state].type.shape)  # labels the row that a read sums over
        self._expander.sizes[self._source] = self._expander.sizes[form.row]

    def run(self, labels: Labels, values: Sequence[Value]) -> MatrixForm:
        form, step = self._form, self._expander.step
        for term in self._expander.expand(step.after[self._state], labels, [step.before[self._state]], form.batch):
            for each in self._separated(term):
                self._sort(each)
        form.writes = list(self._writes.values())
        form.outputs = [self._output(value) for value in values]
        self._check()
        return form

    def _separated(self, term: Term) -> list[Term]:
        """As terms in which no group of factors ties a row to a column, or to the row that is read."""
        form = self._form
        if term.state:
            expected: list[Label] = [x if isinstance(x, Fixed) else axis for axis, x in enumerate(term.state.labels)]
            source = expected[form.row] = term.state.labels[form.row]
            if list(term.state.labels) != expected or not (source == form.row or source in term.summed):
                raise Crosswise(
                    "the step moves the columns of the state about, or sums along another axis than a read does"
                )
            term = term.renamed({source: self._source}) if isinstance(source, int) and source != form.row else term
        if term.equal:
            raise Refusal(_FULL_RANK)
        return self._unrolled(term)

    def _unrolled(self, term: Term) -> list[Term]:
        """A short sum, as in a product with a few keys for each token, gives a term for each of its indices."""
        form, sizes = self._form, self._expander.sizes
        for group in _groups(term):
            axes = {label for each in group for label in each.axes}
            if len(axes & {form.row, form.column, self._source}) < 2:
                continue
            if short := [label for label in sorted(axes & term.summed) if sizes[label] <= _MOST_WRITES]:
                copies = (term.renamed({short[0]: Fixed(index)}) for index in range(sizes[short[0]]))
                return [part for each in copies for part in self._unrolled(each)]
            if self._source in axes:
                raise Refusal("the step multiplies the state by a full matrix")
            raise Elementwise if term.state else Refusal(_FULL_RANK)
        return [term]

    def _sort(self, term: Term) -> None:
        form = self._form
        if term.state and form.row in term.state.axes:
            form.decay.append(replace(term, state=None))
            return
        key = form.along(term, form.row)
        write = self._writes.setdefault(form.name_of_all(key), Write(key))
        rest = form.apart(term, key)
        if not term.state:
            write.values.append(rest)
        elif form.along(rest, form.column):
            raise Refusal("what is read back from the state differs from column to column")
        else:
            write.feedback.append(self._query(rest))

    def _query(self, term: Term) -> Term:
        return replace(term, state=None).renamed({self._source: self._form.row})

    def _output(self, value: Value) -> Output:
        form, expander = self._form, self._expander
        own, theirs = _places(expander, self._state, value)
        labels = tuple(theirs.index(x) if isinstance(x, int) and x in theirs else x for x in own)
        extra = [x for x in labels if isinstance(x, int) and x not in (*form.batch, form.column)]
        terms, sums = expander.expand(value, labels, _atoms(expander, self._state), [*form.batch, *extra]), []
        if math.prod(expander.sizes[label] for label in extra) > _MOST_READS:
            raise Refusal(f"each state is read by more than {_MOST_READS} vectors at a token")
        for indices in itertools.product(*(range(expander.sizes[label]) for label in extra)):
            own_terms = [term.renamed(dict(zip(extra, map(Fixed, indices), strict=True))) for term in terms]
            reads: dict[Hashable, Read] = {}
            for term in (part for each in own_terms if each.state for part in self._separated(each)):
                after = form.along(term, form.column)
                is_new = term.state is not None and term.state.value is not expander.step.before[self._state]
                read = reads.setdefault((is_new, form.name_of_all(after)), Read([], is_new, after))
                read.query.append(self._query(form.apart(term, after)))
            if any(term.equal for term in own_terms):
                raise Refusal("a read of the state has an identity matrix in it")
            sums.append((list(reads.values()), [term for term in own_terms if not term.state]))
        return Output(value, labels, extra, sums)

    def _check(self) -> None:
        form = self._form
        if not form.writes:
            raise Refusal("the step writes nothing to the state")
        if len(form.writes) > _MOST_WRITES:
            raise Refusal(f"the step adds more than {_MOST_WRITES} outer products to the state")
        by_column = any(form.along(term, form.column) for term in form.decay)
        if by_column and form.has_feedback:
            raise Refusal("the step reads back from a state whose columns decay apart")
        if by_column and len(form.decay) > 1 and any(form.along(term, form.row) for term in form.decay):
            raise Elementwise
        conditions = (each for term in form.decay for each in term.factors if each.is_condition)
        if len(form.decay) == 1 and any(each.axes - set(form.batch) for each in conditions):
            raise Refusal("a `where` resets only some rows or columns of the state")
        # A product with a query that is zero in those rows would let their NaN through.
        queries = [term for output in form.outputs for reads, _ in output.sums for x in reads for term in x.query]
        queries += [term for write in form.writes for term in write.feedback]
        if any(form.row in each.axes for term in queries for each in term.conditions):
            raise Refusal("a `where` hides some rows of the state from a read. Apply it to the query")
