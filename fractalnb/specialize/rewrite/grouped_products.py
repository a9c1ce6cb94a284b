"""Products in which each row chooses its matrix by data, as the experts of a mixture are chosen."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure
from fractalnb.ir.nest import Definition, Nest, Size
from fractalnb.specialize.analysis.axes import bound_axis, leaf_axes, new_axis, point_count, point_indices, point_number
from fractalnb.specialize.analysis.contractions import SMALLEST_SIDE, Contraction, body_at
from fractalnb.specialize.analysis.dependence import indices_of, reads, recurrences
from fractalnb.specialize.rewrite.fuse import drop_dead
from fractalnb.specialize.rewrite.reindex import substituted
from fractalnb.specialize.sorting import Sorter

_BLOCK = 128  # rows
_FULL_ROW = 16  # lines, which fill a tile by themselves
_SMALLEST_MATRIX = 1024  # A row reads a smaller one sooner than the rows are sorted.


@dataclass(frozen=True)
class _Choice:
    """A row takes matrix number `key`, of `count`. For the key `count` it takes zeros."""

    key: Expression
    count: Expression
    matrix: Callable[[Expression], Expression]
    terms: frozenset[Expression]  # of the indices that follow from data


def group_products(nest: Nest) -> None:
    """Sort the rows by the matrix that they choose, and multiply them in blocks that each have one matrix.

    The pointwise work that follows such a product moves into its blocks, where it can be the product's epilogue.

    Before:
        dot[x_index, column] = sum(k < 32: xs[x_index, k] * (ws[where(...), k, column] if ... else 0))

    After:
        dot_blocks[block, slot, column] = sum(k < 32: xs[row[block, slot], k] * (ws[owner[block], k, column] if ...))
        dot[x_index, column] = dot_blocks[floor_divide(seat[x_index], 128), remainder(seat[x_index], 128), column]
    """
    cycles, blocks = recurrences(nest.definitions), None
    layouts: dict[object, _Blocks] = {}
    blocked: dict[Definition, tuple[_Blocks, Definition]] = {}
    for definition in list(nest.definitions):
        if definition.kind not in ("plain", "materialized") or definition.staged or definition.scatters:
            continue
        if found := _chosen_product(nest, definition, definition in cycles):
            product, choice, rows, outer = found
            if (key := (choice.key, choice.count, rows)) not in layouts:
                layouts[key] = _Blocks(nest, definition, choice, rows, outer)
            blocks = layouts[key]
            matrix = choice.matrix(blocks.owner)
            term = algebra.pointwise("multiply", blocks.moved(product.left, blocked), matrix)
            body = algebra.reduce("sum", product.depth, algebra.cast(term, definition.dtype), product.count)
        elif blocks := _followed(definition, _loops_of(definition, definition in cycles), blocked):
            body = blocks.moved(definition.body, blocked)
        else:
            continue
        blocked[definition] = blocks, blocks.take_over(definition, body)
    if blocked:
        drop_dead(nest)


def _chosen_product(
    nest: Nest, definition: Definition, in_a_loop: bool
) -> tuple[Contraction, _Choice, tuple[Axis, ...], tuple[Axis, ...]] | None:
    """The product, its choice of a matrix, the axes of its rows, and the loops whose steps each sort them."""
    if not definition.axes or (column := definition.axes[-1]).kind != "leaf" or (column.size or 0) < SMALLEST_SIDE:
        return None
    found = Contraction.of(definition.body, body_at)
    if not (found := found and found.toward(column)) or not algebra.is_constant(found.count):
        return None
    choice = _choice(found.right, {found.depth, column})
    if choice is None or found.count.detail * (column.size or 0) < _SMALLEST_MATRIX:
        return None
    outer = _loops_of(definition, in_a_loop)
    rows = tuple(x for x in definition.axes if x not in outer and (x.kind != "leaf" or x in choice.key.axes))
    if not any(axis.kind != "leaf" and axis in closure(choice.key.axes) for axis in rows):
        return None
    lines = math.prod(x.size or 0 for x in definition.axes[:-1] if x.kind == "leaf" and x not in rows)
    if lines >= _FULL_ROW or any(algebra.at(axis) in choice.terms for axis in rows):
        return None  # it has tiles already, or each row has the next matrix of a list
    are_few = math.prod(axis.capacity.high for axis in rows) < _FULL_ROW
    if are_few and all(axis.kind == "sequential" for axis in outer):
        return None
    if are_few or closure(rows) != rows:
        nest.refuse(definition.location, "each row reads its own matrix here: rows are not sorted inside a row's loop")
        return None
    return found, choice, rows, outer


def _loops_of(definition: Definition, in_a_loop: bool) -> tuple[Axis, ...]:
    """The axes along which its points cannot be taken all at once, with those that their lengths depend on."""
    return closure(axis for axis in definition.axes if axis.stop or (in_a_loop and axis.kind == "sequential"))


def _choice(right: Expression, inner: set[Axis]) -> _Choice | None:
    """`right` as an element of a stored matrix, perhaps converted, that data chooses. `inner` has its two axes."""
    conditions, casts = list[Expression](), list[Expression]()
    while True:
        if right.operation == "choose" and inner.isdisjoint(right.operands[0].axes):
            if right.operands[2] is not algebra.constant(0, right.dtype):
                return None
            conditions, right = [*conditions, right.operands[0]], right.operands[1]
        elif right.operation == "cast":
            casts, right = [right, *casts], right.operands[0]
        elif (opened := body_at(right)) is not right and opened.operation in ("cast", "choose"):
            right = opened
        else:
            break
    if right.operation != "read":
        return None
    chosen = [place for place, index in enumerate(right.operands) if index.axes and inner.isdisjoint(index.axes)]
    sizes = [_sizes(right)[place] for place in chosen]
    others = (index for place, index in enumerate(right.operands) if place not in chosen)
    if all(right.operands[place].planned for place in chosen) or any(x.axes - inner for x in others):
        return None
    if any(size.axes or not size.planned for size in sizes) or math.prod(size.low for size in sizes) >= 1 << 30:
        return None
    key, count = algebra.ZERO, algebra.lift(1)
    for place, size in zip(chosen, sizes, strict=True):
        key, count = algebra.add(algebra.multiply(key, size), right.operands[place]), algebra.multiply(count, size)
    for condition in reversed(conditions):
        key = algebra.choose(condition, key, count)

    def matrix(number: Expression) -> Expression:
        indices = dict(enumerate(right.operands))
        indices |= zip(chosen, algebra.split_index(number, [algebra.maximum(size, 1) for size in sizes]), strict=True)
        found = algebra.read(right.detail, indices.values())
        found = algebra.choose(algebra.less(number, count), found, algebra.constant(0, found.dtype))
        for cast in casts:
            found = algebra.cast(found, cast.dtype, cast.detail)
        return found

    computed = (right.operands[place] for place in chosen if not right.operands[place].planned)
    return _Choice(key, count, matrix, frozenset(term for each in computed for term in algebra.linear_form(each)[0]))


def _sizes(read: Expression) -> list[Expression]:
    source = read.detail
    if isinstance(source, Definition):
        return [axis.length for axis in source.axes]
    leaves = algebra.size(Size("leaves", source.number, f"{source.name}_leaves"))
    return [leaves] * bool(source.type.depth) + [algebra.lift(size) for size in source.type.shape]


def _followed(
    definition: Definition, loops: Sequence[Axis], blocked: Mapping[Definition, tuple[_Blocks, Definition]]
) -> _Blocks | None:
    """The blocks of what it reads row for row, if it is pointwise, has just those rows, and none of them is a loop."""
    if definition.kind != "plain" or definition.body.reduces or definition.body.operation in ("read", "choose"):
        return None
    lists = {axis for axis in definition.axes if axis.kind != "leaf"}
    for read in (read for read in reads(definition) if read.detail in blocked):
        blocks = blocked[read.detail][0]
        if blocks.is_row_of(read) and lists <= {*blocks.rows, *blocks.outer} and set(loops) <= set(blocks.outer):
            return blocks
    return None


class _Blocks:
    """The points of `rows`, sorted by their keys into blocks. Each key's rows start a new block."""

    def __init__(
        self, nest: Nest, reader: Definition, choice: _Choice, rows: tuple[Axis, ...], outer: tuple[Axis, ...]
    ) -> None:
        self._nest, self.rows, self.outer = nest, rows, outer
        sorter, total, keys = Sorter(nest, reader.location), point_count(rows), algebra.add(choice.count, 1)
        item, key = new_axis(nest, "row", "parallel", total), new_axis(nest, "matrix", "parallel", keys)
        indices = dict(zip(rows, point_indices(rows, algebra.at(item)), strict=True))
        own = algebra.substitute(choice.key, indices)
        for axis in reversed(rows):  # a row that a list has only room for is in no block
            live = algebra.less(indices[axis], algebra.substitute(axis.length, indices))
            own = own if axis.length is axis.capacity else algebra.choose(live, own, algebra.lift(-1))
        groups = sorter.groups(item, own, key)

        def stored(name: str, body: Expression, *axes: Axis) -> Expression:
            return algebra.read_in_place(sorter.define(name, body, *axes))

        step = new_axis(nest, "matrix", "sequential", keys)
        needed = algebra.quotient(algebra.add(groups.count(algebra.at(step)), _BLOCK - 1), _BLOCK)
        ends = sorter.define("block_ends", needed)

        def start(number: Expression) -> Expression:
            """How many blocks the matrices before that one have."""
            found = algebra.substitute(algebra.read_in_place(ends), {step: algebra.subtract(number, 1)})
            return algebra.choose(algebra.equal(number, 0), algebra.ZERO, found)

        ends.body = algebra.pointwise("add", start(algebra.at(step)), needed)
        most = algebra.add(algebra.quotient(total, _BLOCK), algebra.minimum(keys, total))
        self._block, probe = new_axis(nest, "block", "parallel", most), bound_axis(nest, keys)
        passed = algebra.less_equal(start(algebra.add(algebra.at(probe), 1)), algebra.at(self._block))
        self.owner = stored("owner", algebra.minimum(algebra.reduce("search", probe, passed, keys), choice.count))
        before = algebra.multiply(algebra.subtract(algebra.at(self._block), start(self.owner)), _BLOCK)
        filled = algebra.maximum(algebra.minimum(algebra.subtract(groups.count(self.owner), before), _BLOCK), 0)
        length = stored("filled", filled)
        length.detail.limits = 0, _BLOCK
        self._slot = new_axis(
            nest, "slot", "parallel", algebra.read_in_place(length.detail), algebra.minimum(total, _BLOCK)
        )
        row = stored("row", groups.position(algebra.add(groups.first(self.owner), before, algebra.at(self._slot))))
        self._indices = dict(zip(rows, point_indices(rows, row), strict=True))

        place = new_axis(nest, "place", "parallel", total)
        number = algebra.minimum(groups.key(algebra.at(place)), choice.count)
        seat = algebra.affine([(start(number), _BLOCK), (algebra.at(place), 1), (groups.first(number), -1)])
        seats = stored("seat", algebra.permute(seat, groups.position(algebra.at(place))))
        self._seat = algebra.substitute(seats, {place: point_number(rows, {axis: algebra.at(axis) for axis in rows})})
        at = nest.definitions.index(reader)
        nest.definitions[at:at] = sorter.definitions

    def is_row_of(self, read: Expression) -> bool:
        indices = indices_of(read)
        return all(indices.get(axis) is algebra.at(axis) for axis in self.rows)

    def moved(self, body: Expression, blocked: Mapping[Definition, tuple[_Blocks, Definition]]) -> Expression:
        """`body` at the row that a slot of a block holds. What is in these blocks already is read there."""

        def nearby(part: Expression) -> Expression:
            if part.operation != "read" or blocked.get(part.detail, (None,))[0] is not self or not self.is_row_of(part):
                return part
            return self._read(blocked[part.detail][1], part, algebra.at(self._block), algebra.at(self._slot))

        return substituted(self._nest, algebra.rewrite(body, nearby, self._nest.labels), self._indices)

    def take_over(self, definition: Definition, body: Expression) -> Definition:
        """Compute it as `body`, in an equation over these blocks. It becomes a read of that."""
        kept = self._leaves(definition.axes)
        own = leaf_axes(self._nest, [axis.size or 0 for axis in kept])
        body = substituted(self._nest, body, dict(zip(kept, map(algebra.at, own), strict=True)))
        axes = closure([*(axis for axis in definition.axes if axis in self.outer), self._slot, *own])
        blocks = Definition(f"{definition.name}_blocks", axes, body, definition.location, definition.kind)
        self._nest.definitions.insert(self._nest.definitions.index(definition), blocks)
        place = algebra.split_index(self._seat, [1, _BLOCK])
        definition.body, definition.kind = self._read(blocks, algebra.read_in_place(definition), *place), "plain"
        return blocks

    def _leaves(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis.kind == "leaf" and axis not in self.rows]

    def _read(self, blocks: Definition, original: Expression, block: Expression, slot: Expression) -> Expression:
        indices = indices_of(original) | {self._block: block, self._slot: slot}
        lists = [indices[axis] for axis in blocks.axes if axis.kind != "leaf"]
        return algebra.read(blocks, [*lists, *(indices[axis] for axis in self._leaves(original.detail.axes))])
