"""Equations as the steps of a staged chain, in the program's order.

A value that follows from a product is computed once and held. Any other is computed again wherever it is read, from
what has been fetched, since that takes no registers in between.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import (
    ROW,
    SIDE,
    AxisMap,
    ColumnReduction,
    Factors,
    Fetched,
    Held,
    Inverse,
    Outcome,
    Product,
    Reduction,
    Staged,
    State,
    Step,
    column_axis,
    steps_in,
)
from fractalnb.ir.expression import Axis, Expression, find, follows_from_indices, is_exact, subexpressions
from fractalnb.ir.nest import Definition, StagedLoop
from fractalnb.ir.tile import WARP, WARP_GROUP
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.analysis.dependence import indices_of
from fractalnb.specialize.analysis.operands import COPY_ELEMENTS, is_half, unbroken_run
from fractalnb.specialize.analysis.reductions import COMBINE
from fractalnb.specialize.schedule.chains.translation import S, Translator, Unchainable

_WARPS = WARP_GROUP // WARP
_WARP_AXIS = Axis("warp", ROW.number - 1, "leaf", algebra.constant(_WARPS), algebra.constant(_WARPS))
_WIDEST = 256
_WORTH_HOLDING = 2  # operations


def column_for(size: int | None) -> Axis:
    if not size or size % SIDE or size > _WIDEST:
        raise Unchainable(f"a side of {size} is too long for the registers")
    return column_axis(size)


def leaves_of(definition: Definition) -> list[Axis]:
    return [axis for axis in definition.axes if axis.kind == "leaf"]


def _is_side(axis: Axis) -> bool:
    return axis.kind in ("leaf", "bound") and (axis.size or 0) >= SIDE


def _factors(part: Expression) -> tuple[Expression, Expression] | None:
    """Those of a sum of products, if it is a product of matrices."""
    if not (found := Contraction.of(part)):
        return None
    own = [{axis for axis in each.axes if axis.kind == "leaf"} for each in (found.left, found.right)]
    return (found.left, found.right) if len(own[0] ^ own[1]) == 2 == len(own[0]) + len(own[1]) else None


def _converted(part: Expression) -> Expression:
    """`part`, less the conversions that change nothing in registers."""
    while part.operation == "cast" and not part.detail and not is_exact(part.dtype):
        if is_exact(part.operands[0].dtype) or max(part.dtype.itemsize, part.operands[0].dtype.itemsize) > 4:
            break
        part = part.operands[0]
    return part


def _is_along_a_side(part: Expression) -> bool:
    return part.operation == "reduce" and part.operands[1].high >= SIDE


def _is_held(value: Expression) -> bool:
    return any(isinstance(step, Held) for step in steps_in(value))


class StagedTranslator(Translator):
    """`unfetched` are reads of global memory for which shared memory has no room."""

    def __init__(self, marked: StagedLoop, members: Sequence[Definition], unfetched: Collection[Expression]) -> None:
        last = marked.axes[-1]
        super().__init__(AxisMap((), (), (ROW,), last if last.kind == "sequential" else marked.inner))
        self.steps: list[Step] = []  # in the order in which they are made, with the states and what is fetched
        self._inner, self._members, self._unfetched = marked.inner, set(members), unfetched
        self._held: dict[Definition, tuple[dict[Axis, Axis], Expression]] = {}  # its axes as the chain's, its value
        self._staged: dict[Expression, Staged] = {}
        self._products: dict[tuple[Any, ...], Expression] = {}
        self._uses = Counter(read.detail for each in members for read in find("read", each.body))

    # Equations

    def add(self, member: Definition, stored: bool) -> None:
        """Compute it now, unless it is better computed where it is read."""
        self._label = member.name, member.location
        body = _converted(member.body)
        if all(map(_factors, self._terms(body))) and self._uses[member] == 1 and not stored:
            return
        is_shared = self._uses[member] > 1 and len(leaves_of(member)) > 1 and self._work(body) >= _WORTH_HOLDING
        if body.operation == "read" or self._is_outside(body):
            return
        if not (is_shared or body.reduces or body.operation == "inverse" or self._anchors(body)):
            return
        axes = self.orientation(member.body, leaves_of(member))
        value = self(algebra.substitute(member.body, {own: algebra.at(axis) for own, axis in axes.items()}))
        inner = _converted(value)
        if inner.operation != "read" and (is_shared or _is_held(value)):
            value = self._step(Held, value, self.axes_of(value))
        self._held[member] = axes, value

    def _work(self, root: Expression) -> int:
        """The operations for each element that computing it again would take."""
        parts = [part for part in subexpressions([root]) if not part.planned]
        inside = (part for part in parts if part.operation == "read" and part.detail in self._members)
        free = [part.detail for part in inside if part.detail not in self._held and not self._is_carried(part)]
        return sum(part.operation == "pointwise" for part in parts) + sum(self._work(each.body) for each in free)

    def close(self) -> None:
        for member, state in self.states.items():
            axes = dict(zip(leaves_of(member), state.axes, strict=True))
            state.update = self.value_of(member, axes)

    def value_of(self, member: Definition, axes: dict[Axis, Axis]) -> Expression:
        self._label = member.name, member.location
        if member not in self._held and self._anchors(member.body):
            # It is rounded where it lies, and only then transposed.
            own = self.orientation(member.body, leaves_of(member))
            body = algebra.substitute(member.body, {axis: algebra.at(other) for axis, other in own.items()})
            return self._moved(self(body), {other: algebra.at(axes[axis]) for axis, other in own.items()})
        return self(algebra.read(member, [algebra.at(axes.get(axis, axis)) for axis in member.axes]))

    def _anchors(self, root: Expression) -> list[Sequence[Axis | None]]:
        """For each held value or product that `root` needs, which of the axes of `root` it has as rows and columns."""
        return list(self._find_anchors(root))

    def _find_anchors(self, root: Expression) -> Iterator[Sequence[Axis | None]]:
        def tile_axis(part: Expression) -> Axis | None:
            return next((axis for axis in part.axes if _is_side(axis) and axis in root.axes), None)

        for part in subexpressions([root]):
            if factors := _factors(part):
                sides = [tile_axis(each) for each in factors]
                yield sides if sides[0] and sides[0].size == SIDE else sides[::-1]
            elif part.operation == "read" and part.detail in self._members:
                indices, member = indices_of(part), part.detail
                if self._is_carried(part):
                    yield [tile_axis(indices[axis]) for axis in leaves_of(member)]
                elif member not in self._held:
                    yield from self._find_anchors(algebra.substitute(member.body, indices))
                elif _is_held(self._held[member][1]):
                    axes = {axis is ROW: tile_axis(indices[own]) for own, axis in self._held[member][0].items()}
                    yield axes.get(True), axes.get(False)

    def orientation(self, body: Expression, axes: Sequence[Axis]) -> dict[Axis, Axis]:
        """The chain's axis for each of `axes`, so that what `body` reads need not be transposed."""
        if len(axes) > 2:
            raise Unchainable("a value has more axes than rows and columns")
        anchors = sorted(self._anchors(body), key=lambda own: own[-1] is None)
        rows = [own[0] for own in anchors if own[0] and own[0] in axes]
        if len(axes) == 1 and _is_along_a_side(_converted(body)) and not _factors(_converted(body)):
            (_, depth), term = _converted(body).detail, _converted(body).operands[0]
            rows = [own for own, axis in self.orientation(term, [*axes, depth]).items() if axis is ROW]
            rows = [own for own in rows if own in axes]
        else:
            rows += [axis for axis in axes if axis.size == SIDE]
        if len(axes) == 2 and not rows:
            raise Unchainable("a matrix has no side of 64")
        return {axis: ROW if rows and axis is rows[0] else column_for(axis.size) for axis in axes}

    def axes_of(self, value: Expression) -> tuple[Axis, ...]:
        return *[ROW] * (ROW in value.axes), *filter(None, [self.column_of(value)])

    def _step(self, kind: type[Step], body: Expression, axes: Sequence[Axis], **parts: Any) -> Expression:
        self.steps.append(step := self.new(kind, body, axes, **parts))
        return algebra.read_in_place(step)

    # Expressions

    def _translate(self, part: Expression) -> Expression:
        if self._is_outside(part) or (len(self.axes_of(part)) == 1 and self._needs_only_outside(part)):
            return self._fetch(part)
        if part.operation == "read":
            return self._read(part)
        if part.operation == "choose" and self._is_carried(part.operands[2]):
            return self._state(*part.operands)
        if part.operation == "inverse":
            return self._inverse(*part.operands)
        terms = self._terms(part)
        if products := [each for each in terms if _factors(each)]:
            return self._product(products, [each for each in terms if not _factors(each)])
        if part.operation == "reduce":
            return self._reduce(part)
        if part.operation == "choose":
            condition, then, otherwise = part.operands
            sides = self._guarded(condition, then), self._guarded(algebra.negate(condition), otherwise)
            return algebra.choose(self(condition), *map(self, sides))
        return algebra.rebuild(part, [self(operand) for operand in part.operands])

    def _guarded(self, condition: Expression, side: Expression) -> Expression:
        """What is fetched is read ahead of any choice, so each read takes the guard along."""

        def rule(part: Expression) -> Expression:
            outside = part.operation == "read" and self._is_outside(part)
            return algebra.choose(condition, part, algebra.constant(0, part.dtype)) if outside else part

        if not follows_from_indices(condition) and any(map(self._is_outside, find("read", side))):
            raise Unchainable("what it reads follows from data")
        return algebra.rewrite(side, rule, {})

    def _opened(self, part: Expression) -> Expression:
        """`part`, seen through conversions and through the equations that are computed where they are read."""
        while True:
            part = _converted(part)
            inside = part.operation == "read" and part.detail in self._members and not self._is_carried(part)
            if not inside or part.detail in self._held:
                return part
            part = algebra.substitute(part.detail.body, indices_of(part))

    def _terms(self, part: Expression) -> list[Expression]:
        opened = self._opened(part)
        if opened.operation == "pointwise" and opened.detail == "add" and opened.dtype.itemsize <= 4:
            return [term for operand in opened.operands for term in self._terms(operand)]
        return [opened]

    def _is_outside(self, part: Expression) -> bool:
        """Whether it is a choice among constants and what lies in global memory."""
        if part.operation == "choose":
            return follows_from_indices(part.operands[0]) and all(
                self._is_outside(x) or x.operation == "constant" for x in part.operands[1:]
            )
        return part.operation == "read" and part.detail not in self._members and not isinstance(part.detail, Step)

    def _needs_only_outside(self, part: Expression) -> bool:
        reads = find("read", part)
        return bool(reads) and not part.reduces and part.dtype == FLOAT32 and all(map(self._is_outside, reads))

    def _is_carried(self, read: Expression) -> bool:
        loop = self.axis_map.loop
        if loop is None or loop is self._inner or read.operation != "read" or read.detail not in self._members:
            return False
        return indices_of(read)[loop] is algebra.subtract(algebra.at(loop), 1)

    def _read(self, read: Expression) -> Expression:
        member, indices = read.detail, indices_of(read)
        if isinstance(member, Held):
            return read
        if any(index is not algebra.at(axis) for axis, index in indices.items() if axis.kind != "leaf"):
            raise Unchainable(f"{member.name} is read by another task, or at another step")
        if member not in self._held:
            return self(algebra.substitute(member.body, indices))
        axes, value = self._held[member]
        return self._moved(value, {axis: indices[own] for own, axis in axes.items()})

    def _moved(self, value: Expression, indices: dict[Axis, Expression]) -> Expression:
        """`value` at other indices. What is held reaches other threads only through shared memory."""
        if all(index is algebra.at(axis) for axis, index in indices.items() if axis in value.axes):
            return value
        if not _is_held(value):
            return algebra.substitute(value, indices)
        axes = self.axes_of(value)
        swaps = len(axes) == 2 and [indices[axis].detail for axis in axes[::-1]] == [ROW, column_for(SIDE)]
        staged = self._stage(value if swaps and is_half(value) else algebra.cast(value, FLOAT32))
        return algebra.read(staged, [indices[axis] for axis in axes])

    def _state(self, condition: Expression, initial: Expression, read: Expression) -> Expression:
        member, indices, loop = read.detail, indices_of(read), self.axis_map.loop
        assert loop is not None
        leaves = leaves_of(member)
        if condition is not algebra.equal(algebra.at(loop), 0) or len(leaves) != 2 or leaves[0].size != SIDE:
            raise Unchainable(f"the state {member.name} is no matrix of 64 rows")
        axes = ROW, column_for(leaves[1].size)
        if member not in self.states:
            moved = {indices[own].detail: algebra.at(axis) for own, axis in zip(leaves, axes, strict=True)}
            start = algebra.substitute(initial, moved)
            if any(each.detail in self._members for each in find("read", start)):
                raise Unchainable(f"the state {member.name} starts from a value of its own loop")
            with self.labelled((member.name, member.location)):
                self.states[member] = self._step(State, start, axes).detail
        value = algebra.read_in_place(self.states[member])
        return self._moved(value, {axis: indices[own] for own, axis in zip(leaves, axes, strict=True)})

    # Shared memory

    def _stage(self, value: Expression) -> Staged:
        if value not in self._staged:
            self._staged[value] = self._at_once(self.new(Staged, value, self.axes_of(value)))
        return self._staged[value]

    def _at_once(self, step: S) -> S:
        """Add a step as soon as what it takes from registers is there, so that those are free again."""
        steps, sources = self.steps, step.needs
        earliest = max((steps.index(each) + 1 for each in sources if not isinstance(each, State | Fetched)), default=0)
        steps.insert(earliest if any(isinstance(each, Held) for each in sources) else len(steps), step)
        return step

    def _fetched(self, part: Expression, axes: Sequence[Axis]) -> tuple[Fetched, Sequence[Axis]] | None:
        """The copy of `part` in shared memory, and `axes` in the order of its own."""
        if part.dtype != FLOAT32 and not is_half(part):
            return None
        for order in (axes, axes[::-1]) if len(axes) > 1 else (axes,):
            *rows, column = order
            if any(axis.size != SIDE for axis in rows):
                continue
            own = [*[ROW] * len(rows), column_for(column.size)]
            body = algebra.substitute(part, {axis: algebra.at(new) for axis, new in zip(order, own, strict=True)})
            boxes = boxes_of(body, column.size or 0)
            copies = all(unbroken_run(each, column_axis(SIDE)) >= COPY_ELEMENTS for each in boxes)
            if not rows:
                copies, body = copies and part.dtype == FLOAT32, algebra.cast(body, FLOAT32)
            if (copies or not rows) and body not in self._unfetched:
                if body not in self._staged:
                    name = next((read.detail.name for read in find("read", body)), "fetched")
                    with self.labelled((name, self._label[1])):
                        self._staged[body] = self._step(Fetched, body, own, asynchronous=copies).detail
                found = self._staged[body]
                return (found, order) if isinstance(found, Fetched) else None
        return None

    def _fetch(self, part: Expression) -> Expression:
        axes, loop = self.axes_of(part), self.axis_map.loop
        if not axes and loop and loop in part.axes:
            return self._carried_ahead(part, loop)
        found = self._fetched(part, axes) if axes else None
        return algebra.read(found[0], map(algebra.at, found[1])) if found else part

    def _carried_ahead(self, number: Expression, loop: Axis) -> Expression:
        """A number that each round loads for the next, so that no round waits for it."""

        def at(index: Expression) -> Expression:
            zero = algebra.constant(0, number.dtype)
            return algebra.choose(algebra.less(index, loop.length), algebra.substitute(number, {loop: index}), zero)

        self.steps.insert(0, following := self.new(Held, at(algebra.add(algebra.at(loop), 1)), ()))
        return self._step(State, at(algebra.ZERO), (), update=algebra.read_in_place(following))

    # Products and reductions

    def _operand(self, factor: Expression, own: Axis, depth: Axis, is_left: bool) -> Expression:
        """The read of a staged matrix along an inner axis; or a left operand that is computed in registers."""

        def read(matrix: Staged, transposed: bool) -> Expression:
            indices = [algebra.at(own), algebra.at(column_axis(depth.size or 0, inner=True))]
            return algebra.read(matrix, indices[::-1] if transposed else indices)

        if not is_half(factor):
            raise Unchainable(f"a product has operands of {factor.dtype.name}")
        opened = self._opened(factor)
        outside = opened.dtype == factor.dtype and self._is_outside(opened)
        if outside and (found := self._fetched(opened, [own, depth])):
            return read(found[0], found[1][0] is depth)
        axes = self.orientation(factor, [own, depth])
        value = self(algebra.substitute(factor, {old: algebra.at(new) for old, new in axes.items()}))
        value = algebra.cast(_converted(value), factor.dtype)
        if is_left and axes[own] is ROW:
            return value
        # An operand that is the same along an axis is still a whole matrix.
        staged = self._stage(value)
        _, staged.column = staged.axes = tuple(sorted(axes.values(), key=lambda axis: axis.number))
        return read(staged, axes[depth] is ROW)

    def _product(self, products: Sequence[Expression], others: Sequence[Expression]) -> Expression:
        column, factors = self.column_of(*products), []
        assert column is not None
        rest = [algebra.cast(self(each), FLOAT32) for each in others]
        for product in products:
            left, right = sorted(_factors(product) or (), key=lambda factor: ROW not in factor.axes)
            depth = product.detail[1]
            left, right = self._operand(left, ROW, depth, True), self._operand(right, column, depth, False)
            inner = column_axis(depth.size or 0, inner=True)
            factors.append(Factors(left, inner if inner in left.axes else column_for(depth.size), right, inner))
        start = functools.reduce(functools.partial(algebra.pointwise, "add"), rest or [algebra.constant(0, FLOAT32)])
        if (key := (start, *factors)) not in self._products:
            self._products[key] = self._step(Product, start, (ROW, column), factors=factors)
        return self._products[key]

    def _reduce(self, part: Expression) -> Expression:
        (kind, depth), (term, count) = part.detail, part.operands
        own, inner = self.axes_of(part), self._inner
        if inner and count is inner.length and kind == "sum":
            return self._sum_over_rounds(algebra.substitute(term, {depth: algebra.at(inner)}), own)
        if kind not in COMBINE or len(own) > 1 or not algebra.is_constant(count):
            raise Unchainable("a reduction is not along a side of a matrix")
        dtype = part.dtype if is_exact(part.dtype) else FLOAT32
        if own and own[0] is not ROW:
            if count.detail != SIDE:
                raise Unchainable("a reduction is not along a side of a matrix")
            body = algebra.cast(self(algebra.substitute(term, {depth: algebra.at(ROW)})), FLOAT32)
            shares = self._step(ColumnReduction, body, [_WARP_AXIS, own[0]], operator=kind)
            reads = (algebra.substitute(shares, {_WARP_AXIS: algebra.constant(warp)}) for warp in range(_WARPS))
            return functools.reduce(functools.partial(algebra.pointwise, COMBINE[kind]), reads)
        along = column_for(count.detail)
        body = algebra.cast(self(algebra.substitute(term, {depth: algebra.at(along)})), dtype)
        return self._step(Reduction, body, own, operator=kind, along=along)

    def _sum_over_rounds(self, term: Expression, axes: Sequence[Axis]) -> Expression:
        self.steps.append(total := self.new(State, algebra.constant(0, FLOAT32), axes))
        value = self(algebra.pointwise("add", algebra.read_in_place(total), algebra.cast(term, FLOAT32)))
        if value.operation != "read":
            value = algebra.read_in_place(self._at_once(self.new(Held, value, axes)))
        total.update = value
        return self.outcome(total)

    def outcome(self, state: State) -> Expression:
        return self._step(Outcome, algebra.read_in_place(state), state.axes)

    def _inverse(self, lower: Expression, row: Expression, column: Expression) -> Expression:
        axes = ROW, column_for(SIDE)
        moved = {row.detail: algebra.at(axes[0]), column.detail: algebra.at(axes[1])}
        source = self._stage(algebra.cast(self(algebra.substitute(lower, moved)), FLOAT32))
        return algebra.read(self._step(Inverse, algebra.read_in_place(source), axes).detail, [row, column])


def boxes_of(value: Expression, width: int) -> list[Expression]:
    """`value` for each 64 of its columns, which may come from a part of their own."""
    places = (algebra.add(algebra.at(column_axis(SIDE)), start) for start in range(0, width, SIDE))
    return [algebra.substitute(value, {column_axis(width): place}) for place in places]
