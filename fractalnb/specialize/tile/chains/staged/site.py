"""The staged values of a chain: how threads fill and read them, and the barriers in between.

A matrix of a half type lies in boxes of 64 columns, with the swizzle that `wgmma` expects: the 16-byte pieces of a row
are permuted by the row's number. Anything else is float32, in padded rows.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import ROW, SIDE, Factors, Staged, Step, Store, column_axis
from fractalnb.ir.expression import BOOL, INDEX, Axis, Expression
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.tile import PANEL_ALIGNMENT, Tile
from fractalnb.isa.descriptors import k_major, n_major
from fractalnb.specialize.analysis.addresses import aligned_run
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.schedule.chains.stage import ChainStage
from fractalnb.specialize.schedule.chains.staged.memory import ALIGNMENT, pitch_of, total_size
from fractalnb.specialize.tile import placement
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.chains.site import ChainSite, StepEvaluator
from fractalnb.specialize.tile.dots import Factor, describe
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Guard, Task, held
from fractalnb.specialize.tile.placement import agreed, bind_rows, named, ramp

ROW_BYTES = 2 * SIDE
BOX_BYTES = SIDE * ROW_BYTES
PIECE = 16  # the rows or columns that one `load_matrices` serves, and the depth of one product instruction


@dataclass
class _StagedEvaluator(StepEvaluator):
    site: StagedSite = field(kw_only=True)

    def _read(self, expression: Expression, guard: Guard | None) -> Value:
        source, site = expression.detail, self.site
        if not isinstance(source, Staged):
            return super()._read(expression, guard)
        if is_half(expression):
            return site.read_matrix(source, expression.operands[0] is not algebra.at(ROW))
        column = site.axis_map.column_of(expression)
        own = algebra.flat_index(expression.operands, [1, pitch_of(source)][-len(expression.operands) :])
        width = aligned_run(own, column, min(self.bindings[column].run, 4)) if column and guard is None else 1
        place = self(site.word(source, *expression.operands)), guard.taken if guard else self(algebra.TRUE)
        return site.builder.effect("load", [site.floats, *place], [broadcast(FLOAT32, *place)], width=width)[0]

    def _pointwise(self, expression: Expression, guard: Guard | None) -> Value:
        site, chain, column = self.site, self.site.chain, column_axis(SIDE)
        if chain.mask_table and expression in chain.masks and self.bindings[column].run == 2:
            line = algebra.read(chain.mask_table, [chain.masks[expression], site.thread])
            return site.builder.value("bits", [self(line)], Tile(BOOL, site.shape_of(column)))
        # Operands are rounded to a half type, which loses far more than the hardware's approximation does.
        if expression.detail == "exp" and expression.dtype == FLOAT32:
            return site.builder.pointwise("exp", FLOAT32, self(expression.operands[0], guard), half=True)
        return super()._pointwise(expression, guard)


class StagedSite(ChainSite):
    def __init__(self, task: Task, stage: ChainStage) -> None:
        super().__init__(task, stage)
        self._places = self.shape.places
        self._fences = self.shape.instruction == "wgmma"  # the tensor cores then read shared memory by themselves
        task.kernel.panel_bytes = total_size(self._places) - PANEL_ALIGNMENT  # it has room for a stricter alignment
        self._words, self.floats = (
            Variable(Tile(x, (0,), "shared"), name) for x, name in ((INDEX, "words"), (FLOAT32, "floats"))
        )
        task.kernel.shared += [self._words, self.floats]
        start = held(task.builder.call("shared_address", [self._words], Tile(INDEX)))
        aligned = algebra.multiply(algebra.quotient(algebra.add(start, ALIGNMENT - 1), ALIGNMENT), ALIGNMENT)
        self._base = named(task, aligned, "tiles")
        self._first_word = named(task, algebra.quotient(algebra.subtract(self._base, start), 4), "first_word")
        self.warp, self._high, self._middle, self._low = algebra.split_index(self.thread, [1, 2, 2, 8])
        self._written: set[Staged] = set()
        self._read: set[Staged] = set()
        self._point, _ = bind_rows(task, placement.field(task, "part"), [])
        self.bindings = {axis: Binding(each.index) for axis, each in self._point.bindings.items()}
        self.bindings[ROW] = Binding(self.own_rows())

    def tabulate(self, expression: Expression) -> Value | None:
        return self._point.tabulate(expression)

    def is_in_registers(self, factors: Factors) -> bool:
        return factors.depth is not factors.inner

    def store_conditions(self, store: Store) -> list[Expression]:
        return [self.is_first(store), store.condition]

    def evaluator(self, more: dict[Axis, Binding]) -> Evaluator:
        return _StagedEvaluator(self.task, super().evaluator(more).bindings, self.tabulate, site=self)

    # The loop

    @functools.cached_property
    def round_count(self) -> Expression:
        count = super().round_count
        return count if algebra.is_constant(count) else agreed(self.task, held(self(count), count.high))

    def _round_number(self, index: Value) -> Value:
        return self.builder.value("cast", [index], index.type)  # Numba's `range` may be 64-bit

    def in_round(self, number: Expression, action: Callable[[], object]) -> None:
        outside, self.round = self.round, number
        action()
        self.round = outside

    # Barriers

    def will_read(self, steps: Iterable[Step]) -> None:
        values = [each for each in steps if isinstance(each, Staged)]
        if fresh := [each for each in values if each in self._written]:
            self.barrier(f"{', '.join(dict.fromkeys(each.name for each in fresh))}: written above, read below")
        self._read.update(values)

    def will_write(self, value: Staged) -> None:
        if spent := sorted({each.name for each in self._read | self._written if self._overlap(each, value)}):
            self.barrier(f"{', '.join(spent)}: read above, overwritten below")
        self._written.add(value)

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        """For steps that may not run, such as a loop's. Their barriers do not count afterwards."""
        written, read = set(self._written), set(self._read)
        yield
        self._written, self._read = self._written | written, self._read | read

    def _overlap(self, first: Staged, second: Staged) -> bool:
        ours, theirs = sorted((self._places[first], self._places[second]), key=lambda place: place.offset)
        return theirs.offset < ours.end

    def barrier(self, reason: str, fetched: bool = False) -> None:
        if self._fences and (fetched or self._written):
            self.task.code.call("shared_proxy_fence")
        self.task.code.barrier(reason)
        self._written, self._read = set(), set()

    # Places

    def _offset(self, staged: Staged, unit: int) -> list[tuple[algebra.Index, int]]:
        place = self._places[staged]
        return [(place.offset // unit, 1), (algebra.remainder(self.round, place.slots), place.size // unit)]

    def address(self, staged: Staged, *more: tuple[algebra.Index, int]) -> Expression:
        return algebra.affine([(self._base, 1), *self._offset(staged, 1), *more])

    def word(self, staged: Staged, *indices: Expression) -> Expression:
        """The index among `floats` of an element."""
        inside = algebra.flat_index(indices, [1, pitch_of(staged)][-len(indices) :])
        return algebra.affine([(self._first_word, 1), *self._offset(staged, 4), (inside, 1)])

    def swizzled(self, row: Expression, piece: Expression, further: Expression = algebra.ZERO) -> Expression:
        """The bytes up to 16-byte piece number `piece` of a row. The bits of `further` are those of no such number."""
        own = algebra.pointwise("xor", piece, algebra.remainder(row, 8))
        start = held(self.plain(algebra.affine([(row, ROW_BYTES), (own, 16)])))
        return start if further is algebra.ZERO else held(self.plain(algebra.pointwise("xor", start, further)))

    def _along_a_row(self, columns: int) -> Expression:
        return algebra.multiply(ramp(self.task, "down", columns // PIECE, 4, BOX_BYTES // 32), 32)

    def _down_the_rows(self) -> Expression:
        return ramp(self.task, "down", SIDE // PIECE, 1, PIECE * ROW_BYTES)

    # Matrices of a half type

    def factor(self, operand: Expression, inner: Axis, is_right: bool) -> Factor:
        """The read of a staged matrix, as the tensor cores take it."""
        matrix, transposed = operand.detail, operand.operands[0].detail is inner
        if not self._fences:
            return functools.partial(self.right if is_right else self.left, matrix, transposed)
        layout = n_major(SIDE, SIDE) if transposed else k_major(SIDE)
        return describe(self.builder, f"{matrix.name}_descriptor", layout, self.plain(self.address(matrix)))

    def _load(self, staged: Staged, within: Expression, transpose: bool, right: bool) -> Value:
        rows = self.plain(self.address(staged, (within, 1)))
        words = Tile(INDEX, (2 * (rows.type.shape or (1,))[0], 2))
        return self.builder.call("load_matrices", [rows], words, int(transpose), int(right))

    def left(self, staged: Staged, transposed: bool, piece: int | None = None) -> Value:
        """The warp's 16 rows of it or of its transpose, as words: one `piece` of their columns, or all."""
        if transposed:
            own = self.swizzled(self._row(self._high), algebra.affine([(self.warp, 2), (self._middle, 1)]))
            later = self._down_the_rows() if piece is None else piece * PIECE * ROW_BYTES
            return self._load(staged, algebra.add(own, later), True, False)
        row = algebra.affine([(self.warp, PIECE), (self._row(self._middle), 1)])
        later = self._along_a_row(staged.width) if piece is None else _piece_bytes(piece)
        return self._load(staged, self.swizzled(row, self._high, later), False, False)

    def right(self, staged: Staged, transposed: bool, piece: int) -> Value:
        """One `piece` of the depth of a right operand of `mma`, whose rows are that depth if it is `transposed`."""
        if transposed:
            own = self.swizzled(self._row(self._middle), self._high, self._along_a_row(staged.width))
            return self._load(staged, algebra.add(own, piece * PIECE * ROW_BYTES), True, True)
        own = self.swizzled(self._row(self._high), self._middle, _piece_bytes(piece))
        return self._load(staged, algebra.add(own, self._down_the_rows()), False, True)

    def _row(self, half: Expression) -> Expression:
        return algebra.affine([(half, 8), (self._low, 1)])

    def read_matrix(self, staged: Staged, transposed: bool) -> Value:
        words = self.left(staged, transposed)
        type = Tile(FLOAT32, (2, 2 * words.type.shape[0]))
        return self.builder.call("unpack", [words], type, staged.dtype.name)

    def write_matrix(self, staged: Staged, words: Value) -> None:
        first = algebra.affine([(self.warp, PIECE * SIDE // 2), (self.quad, SIDE // 2 + 4), (self.lane, 1)])
        pieces = algebra.multiply(ramp(self.task, "across", 8, 1, 1), 4)
        own = held(self.plain(algebra.pointwise("xor", held(self.plain(first)), pieces)))
        rows = ramp(self.task, "down", 2, 1, 8 * SIDE // 2)
        for box in range(staged.width // SIDE):
            terms = [(self._first_word, 1), *self._offset(staged, 4), (own, 1), (rows, 1), (box * BOX_BYTES // 4, 1)]
            part = self.builder.value("part", [words], Tile(INDEX, (2, 8)), first=8 * box)
            operands = [self._words, self.plain(algebra.affine(terms)), part, self.plain(algebra.TRUE)]
            self.builder.effect("store", operands, width=1)


def _piece_bytes(piece: int) -> Expression:
    return algebra.constant(piece // 4 * BOX_BYTES + piece % 4 * 32)
