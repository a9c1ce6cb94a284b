"""The operands of `mma` in shared memory: how a block copies one in, how a warp reads it, and the main loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fractalnb.ir import algebra
from fractalnb.ir.expression import INDEX, Expression
from fractalnb.ir.tile import Tile, Tiling
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.schedule.costs.panels import SIDE, SLICE_BYTES, Panel
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.control import Control
from fractalnb.specialize.tile.dots import dot
from fractalnb.specialize.tile.evaluation import Evaluator, Task, held
from fractalnb.specialize.tile.placement import named, ramp

Copies = tuple[Value, Value]  # where each of a thread's copies reads, and how many bytes


@dataclass(frozen=True)
class Streamed:
    """An operand that passes through the slots, of whose rows or columns a warp takes `count` from `first` on."""

    panel: Panel
    first: Expression
    count: int
    find: Callable[[Expression], Copies]  # for a given step. One beyond the last reads nothing


def await_copies(code: Control) -> None:
    """All those of this thread."""
    code.call("copy_commit")
    code.call("copy_wait", 0)


class Panels:
    """Emits the statements of one task. Places are in bytes from the start of the dynamic shared memory."""

    def __init__(self, task: Task, threads: int) -> None:
        self._task, self._builder, self._plain = task, task.builder, Evaluator(task, {})
        self._code = task.code
        self.thread = held(task.kernel.thread, threads - 1)
        self.base = held(task.kernel.panels)

    def share(self, panel: Panel, itemsize: int) -> tuple[Expression, Expression]:
        """The rows that this thread copies from, and the first element that it takes of each."""
        _, row, chunk = algebra.split_index(self.thread, [1, panel.rows_at_once, panel.row_bytes // VECTOR_BYTES])
        rows = algebra.add(row, ramp(self._task, "down", panel.copies, 1, panel.rows_at_once))
        return rows, algebra.multiply(chunk, VECTOR_BYTES // itemsize)

    def fill(self, panel: Panel, place: Expression, sources: Value, sizes: Value) -> None:
        rows, byte = self.share(panel, 1)
        targets = self._evaluate([(place, 1), (rows, panel.pitch), (byte, 1)])
        self._code.call("copy_async", targets, sources, sizes)

    def read(self, panel: Panel, place: Expression, first: Expression, count: int, right: bool, piece: int) -> Value:
        """Slice number `piece` of `count` rows of a left operand, or columns of a `right` one, from `first` on."""
        _, high, middle, low = algebra.split_index(self.thread, [1, 2, 2, 8])
        later, deeper = (high, middle) if right else (middle, high)
        if panel.depth_contiguous:
            along, start = panel.pitch, piece * SLICE_BYTES
            lanes = [(later, 8 * panel.pitch), (deeper, VECTOR_BYTES)]
        else:
            along, start = 2, piece * SIDE * panel.pitch
            lanes = [(later, VECTOR_BYTES), (deeper, 8 * panel.pitch)]
        own = held(self._evaluate([(first, along), (low, panel.pitch), *lanes]))
        steps = ramp(self._task, "down", count // SIDE, 1, SIDE * along)
        rows = self._plain(algebra.affine([(own, 1), (place, 1), (steps, 1), (start, 1)]))
        words = Tile(INDEX, (count // 8, 2))
        return self._builder.call("load_matrices", [rows], words, int(not panel.depth_contiguous), int(right))

    def multiply(
        self,
        tiling: Tiling,
        slot_bytes: int,
        steps: Expression,
        operands: Sequence[Streamed],
        totals: Sequence[Value],
        dtype: str,
        finds_early: bool = False,
    ) -> list[Value]:
        """The main loop of `mma`: add the products of the first operand and each of the others to `totals`.

        The copies run before the products, by all the slots but one. If finding their rows takes loads of its own, the
        loop `finds_early`, one more step before.
        """
        builder, code, task = self._builder, self._code, self._task
        task.kernel.panel_bytes = max(task.kernel.panel_bytes, tiling.slots * slot_bytes)
        offsets = list(itertools.accumulate((each.panel.size for each in operands[:-1]), initial=0))
        ahead, last_slot = min(tiling.slots - 1, steps.high), (tiling.slots - 1) * slot_bytes
        first = operands[0].panel
        pieces = first.row_bytes // SLICE_BYTES if first.depth_contiguous else first.rows // SIDE
        # With no second block to run, a slice that is kept for after the barrier hides the next step's first reads.
        late, every = list(operands) * tiling.multiplies_late, range(len(operands))

        def find_early(step: Expression) -> list[Value]:
            found = [value for each in operands if finds_early for value in each.find(step)]
            return [builder.effect("full", [x], [Tile(x.type.dtype, x.type.shape or (1, 1))])[0] for x in found]

        def fetch(step: Expression, slot: Expression, numbers: range, found: Sequence[Value] = ()) -> list[Value]:
            """Even a step beyond the last is a group of copies, which keeps the count of those in flight the same."""
            for number in numbers:
                copies = found[2 * number : 2 * number + 2] or operands[number].find(step)
                self.fill(operands[number].panel, algebra.add(slot, offsets[number]), *copies)
            if numbers.stop == len(operands):
                code.call("copy_commit")
            return []

        def dots(sums: Sequence[Value], words: Sequence[Value]) -> list[Value]:
            return [dot(builder, total, words[0], right, dtype) for total, right in zip(sums, words[1:], strict=True)]

        def one_step(index: Value, free: Value, *carried: Value) -> list[Value]:
            sums, rest = carried[: len(totals)], carried[len(totals) :]
            waiting, found = rest[: len(late)], rest[len(late) :]
            before, later = held(free, last_slot), algebra.add(held(index, steps.high), ahead)
            following = algebra.add(before, slot_bytes)
            slot = named(task, algebra.choose(algebra.less(before, last_slot), following, algebra.ZERO), "tiles")
            code.call("copy_wait", ahead - 1)
            code.barrier("this step's slot is full, and the last one's is free")
            copied = [every[:1], every[1:]] if late else [every]
            for piece in range(pieces):
                words = tuple(
                    self.read(each.panel, algebra.add(slot, offset), each.first, each.count, number > 0, piece)
                    for number, each, offset in zip(every, operands, offsets, strict=True)
                )
                if piece < len(copied):
                    fetch(later, before, copied[piece], found)
                sums, waiting = tuple(dots(sums, waiting or words)), words if late else ()
            return [self._plain(slot), *sums, *waiting, *find_early(algebra.add(later, 1))]

        def fill_ahead(index: Value) -> list[Value]:
            step = held(index, ahead)
            return fetch(step, named(task, algebra.multiply(step, slot_bytes), "tiles"), every)

        zero = builder.constant(0)
        builder.loop("step", zero, builder.constant(ahead), 1, [], fill_ahead)
        nothing = [builder.zeros(Tile(INDEX, (each.count // 8, 2))) for each in late]
        initial = [builder.constant(last_slot), *totals, *nothing, *find_early(algebra.constant(ahead))]
        free, *results = builder.loop("step", zero, self._plain(steps), 1, initial, one_step)
        free.name, sums = "free", results[: len(totals)]
        code.call("copy_wait", 0)
        return dots(sums, results[len(totals) :][: len(late)]) if late else sums

    @staticmethod
    def bytes_left(count: Expression, itemsize: int) -> Expression:
        """What one copy reads of a row that has `count` elements from there on."""
        return algebra.multiply(algebra.maximum(algebra.minimum(count, VECTOR_BYTES // itemsize), 0), itemsize)

    def _evaluate(self, terms: list[tuple[Expression, int]]) -> Value:
        return self._plain(algebra.affine([(self.base, 1), *terms]))
