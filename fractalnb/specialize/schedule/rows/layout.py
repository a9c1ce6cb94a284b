"""The cost model of a row stage: the size of its teams, how they share each axis, and where each value lives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.expression import BOOL, Axis, Expression, find
from fractalnb.ir.nest import Definition
from fractalnb.ir.stage import Stage
from fractalnb.ir.tile import COMPUTE_THREADS, WARP, Tiling, in_registers
from fractalnb.specialize.analysis.addresses import VECTOR_BYTES
from fractalnb.specialize.analysis.numbers import power_above
from fractalnb.specialize.schedule.forming import FormedStage
from fractalnb.specialize.schedule.rows.work import RowWork, find_work

_REGISTERS = 64  # that one value may take in a thread
_RAGGED_RUNS = 8  # loads in flight along an axis of unknown length
_RAGGED_KEPT = 2  # elements of a ragged value that shared memory has for each thread; the rest go to its buffer
_STREAMED_KEPT = 4  # the same where a row streams tensors
_STREAMED_RUNS = 8  # vectors that each of its threads loads at once
_STREAMING_BLOCKS = 3  # on a processor, so that some load while others compute

Direction = Literal["across", "down"]
_LARGEST_CELL = 1 << 30


@dataclass(frozen=True)
class Spread:
    """An axis dealt to `threads` threads, `apart` from each other. Each holds `count` indices, in runs of `run`."""

    direction: Direction  # of the fragment that they make
    threads: int = 1
    apart: int = 1
    run: int = 1
    count: int = 1
    whole: bool = False  # one pass covers the axis

    @property
    def span(self) -> int:
        return self.threads * self.count


Spreads = Mapping[Axis, Spread]


def stage_works(stage: Stage, longest: int | None = None) -> dict[Definition, RowWork]:
    """`longest` bounds the lists that the equations are, and so the reductions along such lists."""
    works = {each: work for each in stage.definitions if (work := find_work(each, len(stage.axes)))}
    lists = {axis.length for work in works.values() for axis in work.inner}

    def is_bounded(work: RowWork) -> bool:
        return all(algebra.is_constant(extent) or extent in lists for extent in work.extents.values())

    return {each: replace(work, longest=longest) if is_bounded(work) else work for each, work in works.items()}


def team_size(stage: Stage, many_rows: bool, waits: bool) -> int:
    """Part of a warp, which needs no barrier, or the whole block. Where rows are few or awaited, latency decides."""
    sizes, works = [], stage_works(stage).values()
    # A block that only reduces its row, and that several times, would spend most of its time at barriers.
    only_reduces = len(works) > 1 and not any(work.inner for work in works)
    for work in works:
        if not work.ragged:
            most = 512 if not many_rows else 2048 if waits else 4096 if only_reduces else 1024
            each = 16 if many_rows else 4
            sizes.append(COMPUTE_THREADS if work.amount > most else min(power_above(-(-work.amount // each)), WARP))
        elif waits:
            sizes.append(COMPUTE_THREADS if work.amount >= WARP else WARP)
        elif many_rows and work.amount == 1 and _share_gathered_lists(stage, work):
            sizes.append(1)
        elif many_rows:
            sizes.append(COMPUTE_THREADS if work.amount > 4 * WARP else WARP if work.amount > 1 else 8)
        else:
            sizes.append(COMPUTE_THREADS)
    return max(sizes)


def _share_gathered_lists(stage: Stage, work: RowWork) -> bool:
    """Whether many rows go through each group of a sort, as every step does in the gradient of a lookup.

    Most groups are then too short for a team, and a long one already has a thread for each of its rows.
    """
    counts = [work.extents[axis] for axis in work.bound]
    if not counts or not stage.axes or work.inner:
        return False
    return all(not each.planned and stage.axes[-1] in each.axes and set(stage.axes) - each.axes for each in counts)


def _is_list(work: RowWork) -> bool:
    return any(axis.kind != "leaf" for axis in work.inner)


def stored_as(dtype: np.dtype) -> np.dtype:
    """The dtype of a shared array for such values."""
    return np.dtype(np.uint8) if dtype == BOOL else in_registers(dtype)


def place_in(held: Sequence[tuple[Spread, int]], indices: Sequence[Expression], spreads: Spreads) -> slice | None:
    """The columns of a fragment that are a thread's own elements at `indices`; None if other threads have those.

    `held` has the spread and the size of each of the fragment's axes.
    """
    columns = slice(0, None)
    for (source, size), index in zip(held, indices, strict=True):
        terms, offset = algebra.linear_form(index)
        own = next((spreads[axis] for axis in spreads if terms == {algebra.at(axis): 1}), None)
        if own is None or not (source.whole and own.whole) or not 0 <= offset < size:
            return None
        if own == source and offset == 0:
            continue
        if own.direction != "across" or source.direction != "across" or own.threads != source.threads:
            return None
        first = offset // own.threads
        if (own.run != source.run and own.threads > 1) or offset % (own.threads * own.run):
            return None
        if first + own.count > source.count:
            return None
        columns = slice(first, first + own.count)
    return columns


class RowLayout:
    def __init__(
        self,
        stage: FormedStage,
        team: int,
        shared_budget: int,
        threads: int = COMPUTE_THREADS,
        longest: int | None = None,
    ) -> None:
        self.stage, self.team, self._budget, self.threads = stage, team, shared_budget, threads
        self.works = stage_works(stage, longest)
        self.shared_bytes = 0
        # Whether the row has lists of its own, and also loads a tensor for each element of a list.
        self.streams = bool(stage.lines) and any(_is_list(work) for work in self.works.values())
        self.resident = _STREAMING_BLOCKS if self.streams else 1
        self._choose_runs()
        self.spreads = {definition: self._spread(definition, work) for definition, work in self.works.items()}
        self.shared: dict[Definition, int] = {}  # the elements that each team has, for each step that is kept
        self.carried: list[Definition] = []  # from step to step, in registers
        self.exchanged: set[Definition] = set()  # between threads, through shared memory or the buffer
        self.buffered = set(stage.definitions) - stage.private  # in full
        for reader in stage.definitions:
            for read in filter(stage.serves, find("read", reader.body)):
                self._route(reader, read)

    def _reserve(self, elements: int, dtype: np.dtype, always: bool = False) -> bool:
        size = -(-elements * stored_as(dtype).itemsize // VECTOR_BYTES) * VECTOR_BYTES
        fits = always or self.shared_bytes + size <= self._budget
        self.shared_bytes += size * fits
        return fits

    # Sharing axes

    def _choose_runs(self) -> None:
        """Axes that a whole team shares have one run, so that a thread finds its own elements in its registers."""
        bodies = [definition.body for definition in self.works]
        ranged = [read for read in find("read", *bodies) if not read.axes <= set(self.stage.axes)]
        self._vector = VECTOR_BYTES // max(2, min((read.dtype.itemsize for read in ranged), default=4))
        widest = max(part.dtype.itemsize for part in (*bodies, *ranged))
        self._elements = _REGISTERS * 4 // max(widest, 4)
        if self.streams:
            self._elements = min(self._elements, _STREAMED_RUNS * self._vector)
        sizes = [work.amount for work in self.works.values() if work.is_flat and work.amount >= self.team]
        self._run = min([self._vector, *(power_above(-(-size // self.team)) for size in sizes)])

    def _across(self, work: RowWork, axis: Axis, threads: int, run: int, most: int) -> Spread:
        if (size := work.size(axis)) is None:
            return Spread("across", threads, count=_RAGGED_KEPT if self.stage.points or self.streams else _RAGGED_RUNS)
        run = math.gcd(run, size) if algebra.is_constant(work.extents[axis]) else 1
        count = -(-size // (threads * run)) * run
        return Spread("across", threads, 1, run, count if count <= most else max(most // 2, run), count <= most)

    def _down(self, size: int | None, across: Spread) -> Spread:
        threads, most = self.team // across.threads, max(self._elements // across.count, 1)
        count = min(most, _RAGGED_RUNS) if size is None else -(-size // threads)
        whole = size is not None and count <= most
        return Spread("down", threads, across.threads, 1, count if whole else min(count, most, _RAGGED_RUNS), whole)

    def _spread(self, definition: Definition, work: RowWork) -> dict[Axis, Spread]:
        """One axis goes across the threads and one down them. Each thread loops over any other."""
        spreads = {axis: Spread("down") for axis in work.extents}
        first, second = (work.bound, work.inner[-1:]) if work.pools_across else (work.inner[-1:], work.inner[-2:-1])
        second = second or (() if work.pools_across else work.bound)
        if not second:
            spreads |= {axis: self._across(work, axis, self.team, self._run, self._elements) for axis in first}
        else:
            threads = self._threads_across(definition, work, first, pools_down=second == work.bound)
            across = {axis: self._across(work, axis, threads, self._vector, self._elements // 2) for axis in first}
            widest = max(across.values(), key=lambda spread: spread.count)
            spreads |= across | {axis: self._down(work.size(axis), widest) for axis in second}
        if self.team > WARP and work.pools_across and not work.inner:
            for reduction in find("reduce", definition.body):
                self._reserve(self.team // WARP, reduction.dtype, always=True)
        return spreads

    def _threads_across(self, definition: Definition, work: RowWork, axes: Sequence[Axis], pools_down: bool) -> int:
        size = work.size(axes[0])
        run = math.gcd(self._vector, size or 1) if algebra.is_constant(work.extents[axes[0]]) else 1
        if work.pools_across:
            return min(self.team, WARP, power_above(-(-size // max(run, 8))) if size else WARP)
        threads = min(self.team, power_above(size // run) if size else self.team)
        if pools_down and WARP < self.team > threads:
            # The warps pool their totals in shared memory. With no room for that, each thread takes all the terms.
            reductions = find("reduce", definition.body)
            widest = max((each.dtype for each in reductions), key=lambda dtype: stored_as(dtype).itemsize)
            if not self._reserve(self.team // max(threads, WARP) * threads * run * len(reductions), widest):
                return self.team
        return threads

    # Placing values

    def in_registers(self, reader: Definition, read: Expression) -> slice | None:
        if self.stage.steps_back(read) is None:
            return None
        work, spreads = self.works[read.detail], self.spreads[read.detail]
        held = [(spreads[axis], work.size(axis) or 0) for axis in work.inner]
        return place_in(held, read.operands[len(self.stage.axes) :], self.spreads[reader])

    def _route(self, reader: Definition, read: Expression) -> None:
        source, back = read.detail, self.stage.steps_back(read)
        if self.in_registers(reader, read) is not None:
            self.carried += [source] * (back == 1 and source not in self.carried)
            return
        self.exchanged.add(source)
        sizes = [self.works[source].size(axis) for axis in self.works[source].inner]
        if back is not None and source not in self.shared and (sizes == [None] or None not in sizes):
            each = _STREAMED_KEPT if self.streams else _RAGGED_KEPT
            kept = math.prod(size or each * self.team for size in sizes)
            if self._reserve(kept * self.copies, source.dtype):
                self.shared[source] = kept
        if back is None or source not in self.shared:
            self.buffered.add(source)

    @property
    def copies(self) -> int:
        """Of a value in shared memory: one for each team, or in a loop two, for this step and the last."""
        return self.threads // self.team * (2 if self.stage.loops else 1)


def team_tiling(lines: int, size: int, description: str, shared_bytes: int = 0) -> Tiling:
    row_size = max(lines, 1) * size
    cell_rows = max(_LARGEST_CELL // row_size, 1)
    return Tiling(
        "element", COMPUTE_THREADS, row_size, cell_rows, lanes=size, shared_bytes=shared_bytes, description=description
    )
