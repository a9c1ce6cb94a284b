"""Equations as the steps of a streamed chain: each read of a member is replaced by what it computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import AxisMap, Factors, Held, Outcome, Product, Reduction, State, column_axis
from fractalnb.ir.expression import Axis, Expression, closure, find, is_exact
from fractalnb.ir.nest import Definition, Nest
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.analysis.contractions import SMALLEST_SIDE, factors_of
from fractalnb.specialize.analysis.dependence import indices_of
from fractalnb.specialize.analysis.ranges import as_ramp, is_made_of_ramps
from fractalnb.specialize.analysis.reductions import COMBINE, identity
from fractalnb.specialize.schedule.chains.streamed import rules
from fractalnb.specialize.schedule.chains.streamed.builder import StepBuilder, widened
from fractalnb.specialize.schedule.chains.translation import Unchainable


class StreamedTranslator(StepBuilder):
    """`members` are the equations so far. `absorbs` says which others may be computed again where they are read."""

    def __init__(self, nest: Nest, axis_map: AxisMap, absorbs: Callable[[Definition], bool], quick: bool) -> None:
        super().__init__(axis_map, quick)
        self._nest, self._absorbs = nest, absorbs
        self.members: dict[Definition, dict[Axis, Axis]] = {}  # for each of its axes, the chain's
        self.absorbed: set[Definition] = set()
        self._outcomes: dict[State, Expression] = {}

    def checkpoint(self) -> tuple[dict[Any, Any], ...]:
        return dict(self.members), dict(self._known), dict(self.states)

    def restore(self, checkpoint: tuple[dict[Any, Any], ...]) -> None:
        self.members, self._known, self.states = checkpoint

    def column(self, size: int, inner: bool = False) -> Axis:
        loop = self.axis_map.loop
        is_the_loop = self.axis_map.cut and loop and loop.size == size and loop.kind == "leaf" and not inner
        return loop if loop and is_the_loop else column_axis(size, inner)

    def in_place(self, definition: Definition) -> Expression:
        return algebra.read(definition, (algebra.at(self.members[definition][axis]) for axis in definition.axes))

    def _translate(self, part: Expression) -> Expression:
        with self.labelled(self._nest.labels.get(part, self._label)):
            found = self._translate_operation(part)
        self.column_of(found)
        return found

    def _translate_operation(self, part: Expression) -> Expression:
        if self._is_of_the_row(part):
            return self.step(Held, part, None)
        match part.operation:
            case "read" if isinstance(part.detail, Definition):
                return self._read(part)
            case "read" if ramp := as_ramp(self._nest, part):
                return ramp
            case "choose" if state := self._state_or_initial(part):
                return state
            case "dot":
                return self._product(algebra.pairs(part), part.dtype)
            case "reduce" if part.detail[0] == "serial":
                return self._serial(part, frozenset())
            case "reduce":
                return self._reduce(part)
        return rules.simplify(self, algebra.rebuild(part, [self(operand) for operand in part.operands]))

    def _is_of_the_row(self, part: Expression) -> bool:
        """Whether it is a number for each row that lies in memory. Each round of a derived loop would reload it."""
        if self.axis_map.loop not in self._nest.pair_loops or part.operation != "choose" or part.dtype != FLOAT32:
            return False
        outside = not self._is_held(part) and not part.reduces and bool(find("read", part))
        return outside and part.axes <= set(self.axis_map.fixed)

    def _serial(self, part: Expression, bound: frozenset[Axis]) -> Expression:
        """Each thread goes through such a sum by itself, so only what is the same for all its terms can be a step."""
        bound |= {part.detail[1]} if part.operation == "reduce" else set()
        own = (
            self(each)
            if (each.axes.isdisjoint(bound) and not each.reduces)
            or (each is part.operands[-1] and part.operation == "reduce")
            else self._serial(each, bound)
            for each in part.operands
        )
        return algebra.rebuild(part, list(own))

    # Reads

    def _read(self, read: Expression) -> Expression:
        definition, indices = read.detail, indices_of(read)
        if definition not in self.members:
            return self._absorb(read) or algebra.read(definition, map(self, read.operands))
        moment = self._moment(read)
        if moment != "now":
            return self._at(moment, self._state(definition, None))
        return self._inline(definition, indices)

    def _inline(self, definition: Definition, indices: dict[Axis, Expression]) -> Expression:
        with self.labelled((definition.name, definition.location)):
            return self(algebra.substitute(definition.body, indices))

    def _moment(self, read: Expression) -> str:
        """Whether a member is read "now", as the round "before" left it, or "after" the loop."""
        axis_map, moment, aligned = self.axis_map, "now", True
        for own, index in indices_of(read).items():
            axis = self.members[read.detail][own]
            if index is algebra.at(axis):
                continue
            if axis is axis_map.loop and not axis_map.cut and index is algebra.subtract(algebra.at(axis), 1):
                moment = "before"
            elif axis is axis_map.loop and not axis_map.cut and index is algebra.subtract(axis.length, 1):
                moment = "after"
            elif axis_map.columns([axis]) and self._is_slice(index, own):
                aligned = False
            else:
                raise Unchainable(f"{read.detail.name} is also read at other rows or steps than those that compute it")
        if moment != "now" and not aligned:
            raise Unchainable(f"the columns of the state {read.detail.name} are moved about")
        return moment

    def _is_slice(self, index: Expression, axis: Axis) -> bool:
        of_columns = index.planned and self.axis_map.columns(index.axes) == index.axes
        return of_columns and index.low >= 0 and index.high < (axis.size or 0)

    def _absorb(self, read: Expression) -> Expression | None:
        """An equation with a value for each row and round would take far more memory than the chain's arguments.

        One that follows from its indices is quicker to compute than to load.
        """
        axis_map, indices = self.axis_map, indices_of(read)
        in_place = all(
            self._is_slice(index, axis) or (index.operation == "axis" and self._same_length(axis, index, indices))
            for axis, index in indices.items()
        )
        large = axis_map.loop in read.axes and axis_map.has_rows(read.axes)
        if not (in_place and (large or is_made_of_ramps(self._nest, read.detail)) and self._absorbs(read.detail)):
            return None
        try:
            found = self._inline(read.detail, indices)
        except Unchainable:
            return None
        self.absorbed.add(read.detail)
        return found

    @staticmethod
    def _same_length(axis: Axis, index: Expression, indices: dict[Axis, Expression]) -> bool:
        return algebra.substitute(axis.length, indices) is index.detail.length

    # States

    def _state_or_initial(self, choice: Expression) -> Expression | None:
        """`initial if no round has run else state` is the state, if that starts as `initial`."""
        condition, initial, read = choice.operands
        loop = self.axis_map.loop
        if loop is None or read.operation != "read" or read.detail not in self.members or loop in initial.axes:
            return None
        moment = self._moment(read)
        if moment == "now" or condition is not algebra.equal(
            algebra.at(loop) if moment == "before" else loop.length, 0
        ):
            return None
        initial = self(initial)
        state = self._state(read.detail, initial)
        return self._at(moment, state) if state.body is widened(initial) else None

    def _at(self, moment: str, state: State) -> Expression:
        return self._outcomes[state] if moment == "after" else algebra.read_in_place(state)

    def _state(self, definition: Definition, initial: Expression | None) -> State:
        if definition not in self.states:
            initial = initial or algebra.constant(0, definition.dtype)
            with self.labelled((definition.name, definition.location)):
                self.states[definition] = self._new_state(initial, self.column_of(self.in_place(definition), initial))
        return self.states[definition]

    def close_states(self) -> None:
        """Give each state its update. They are left open until now because an update reads its own state."""
        while waiting := [each for each, state in self.states.items() if state.update is None]:
            self.states[waiting[0]].update = self(self.in_place(waiting[0]))

    def _new_state(self, initial: Expression, column: Axis | None) -> State:
        if self.varies(initial) or (column and column is self.axis_map.loop):
            raise Unchainable("a state is too wide for the registers")
        before = self.step(State, initial, column)
        state: State = before.detail
        self._outcomes[state] = self.step(Outcome, before, column)
        return state

    def _carried(self, kind: str, dtype: np.dtype, column: Axis | None, term: Expression) -> Expression:
        """`term`, combined over all rounds."""
        state = self._new_state(algebra.constant(identity(kind, dtype), in_registers(dtype)), column)
        state.update = algebra.pointwise(COMBINE[kind], algebra.read_in_place(state), widened(term))
        return self._outcomes[state]

    # Products and reductions

    def _is_held(self, operand: Expression) -> bool:
        return any(read.detail in self.members for read in find("read", operand))

    def _along(self, count: Expression, inner: bool = False) -> Axis:
        loop = self.axis_map.loop
        if loop and loop.kind != "leaf" and count is loop.length and not algebra.is_constant(count):
            return loop
        if not algebra.is_constant(count) or not count.detail:
            raise Unchainable("it also reduces over another list")
        return self.column(count.detail, inner)

    def _factors(self, left: Expression, right: Expression, bound: Axis, count: Expression) -> Factors:
        depth = self._along(count, inner=not self._is_held(left))
        inner = depth if depth is self.axis_map.loop else self._along(count, inner=True)
        right = algebra.substitute(right, {bound: algebra.at(inner)})
        if self._is_held(right) or self.axis_map.has_rows(closure(right.axes)):
            raise Unchainable("the right operand of a product is computed in the chain, or differs from row to row")
        if find("reduce", right) or find("dot", right):
            raise Unchainable("the right operand of a product is itself a sum")
        left = self(algebra.substitute(left, {bound: algebra.at(depth)}))
        if self.column_of(left) not in (depth, None):
            raise Unchainable("the left operand of a product differs from column to column")
        return Factors(left, depth, right, inner)

    def _product(self, pairs: Sequence[algebra.Pair], dtype: np.dtype, count: Expression | None = None) -> Expression:
        factors = [self._factors(left, right, bound, count or bound.length) for left, right, bound in pairs]
        columns = {axis for each in factors for axis in self.axis_map.columns(each.right.axes - {each.inner})}
        if len(columns) != 1:
            raise Unchainable("a product's columns are not those of a tile")
        (column,) = columns
        zero = algebra.constant(0, in_registers(dtype))
        total = None
        for summed in (True, False):
            if own := [each for each in factors if (each.depth is self.axis_map.loop) == summed]:
                part = self.step(Product, zero, column, factors=own)
                part = self._carried("sum", dtype, column, part) if summed else part
                total = algebra.pointwise("add", total, part) if total else part
        assert total is not None
        return total

    def _as_product(self, term: Expression, bound: Axis, count: Expression) -> Expression | None:
        """A sum of products is a matrix product if one factor has the rows, and the other the columns."""
        factors, axis_map = factors_of(term), self.axis_map
        if count.high < SMALLEST_SIDE or (axis_map.loop and count is axis_map.loop.length and not axis_map.cut):
            return None
        for left, right in (factors, factors[::-1]) if factors else ():
            shared = bound in right.axes and not axis_map.has_rows(right.axes)
            if shared and axis_map.columns(right.axes) and not axis_map.columns(left.axes):
                return self._product([(left, right, bound)], term.dtype, count)
        return None

    def _reduce(self, part: Expression) -> Expression:
        (kind, bound), (term, count) = part.detail, part.operands
        if kind not in COMBINE or is_exact(part.dtype):
            raise Unchainable("it reduces integers")
        if kind == "sum" and (product := self._as_product(term, bound, count)):
            return product
        along = self._along(count)
        if along in part.axes or (self.axis_map.columns([along]) and self.column_of(part)):
            raise Unchainable("a reduction differs from column to column")
        term = self(algebra.substitute(term, {bound: algebra.at(along)}))
        if not self.axis_map.columns([along]):
            return self._carried(kind, part.dtype, self.column_of(term), term)
        inner, scale = rules.scaled(term) if kind != "sum" else (term, 1.0)
        reduced = self.step(Reduction, inner, None, operator=kind, along=along)
        if along is self.axis_map.loop:
            reduced = self._carried(kind, part.dtype, None, reduced)
        return rules.times(reduced, scale)
