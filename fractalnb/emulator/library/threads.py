"""Where a thread is, and what threads do together: barriers, shuffles and votes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator.arithmetic import INT64, truth, unwrap, wrap
from fractalnb.emulator.barriers import Barriers
from fractalnb.emulator.buffer import POISON
from fractalnb.emulator.code import Intrinsic
from fractalnb.emulator.indexing import integer
from fractalnb.emulator.lanes import MOST_THREADS, WARP, Lanes, describe, lanes_of, positions, whole_units
from fractalnb.emulator.library.table import INTRINSICS, REGISTERS, intrinsic
from fractalnb.emulator.report import Unsupported, Violation
from fractalnb.emulator.values import Fragment, distinct, spread

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Block, Group

FULL_MASK = (1 << WARP) - 1
NAMED_BARRIERS = 16


def _coordinate(index: Any, sizes: tuple[int, int, int], axis: int) -> Any:
    return index // (1, sizes[0], sizes[0] * sizes[1])[axis] % sizes[axis]


@lru_cache(maxsize=1024)
def _thread_indices(lanes: Lanes, sizes: tuple[int, int, int], axis: int) -> Any:
    values = _coordinate(lanes.ids, sizes, axis).astype(np.int32)
    return values if (values != values[0]).any() else values[0]


def _thread_index(axis: int, group: Group) -> Any:
    return _thread_indices(group.lanes, group.launch.block, axis)


def _block_index(axis: int, group: Group) -> Any:
    return np.int32(_coordinate(group.block.index, group.launch.grid, axis))


for _axis, _letter in enumerate("xyz"):
    REGISTERS[f"cuda.threadIdx.{_letter}"] = partial(_thread_index, _axis)
    REGISTERS[f"cuda.blockIdx.{_letter}"] = partial(_block_index, _axis)
    REGISTERS[f"cuda.blockDim.{_letter}"] = partial(lambda axis, group: np.int32(group.launch.block[axis]), _axis)
    REGISTERS[f"cuda.gridDim.{_letter}"] = partial(lambda axis, group: np.int32(group.launch.grid[axis]), _axis)
REGISTERS["cuda.laneid"] = lambda group: (group.lanes.ids % WARP).astype(np.int32)
REGISTERS["cuda.warpsize"] = lambda group: np.int32(WARP)


def _on_axes(ndim: Any, value: Callable[[int], Any]) -> Any:
    if ndim not in (1, 2, 3):
        raise Unsupported(f"a grid has 1, 2 or 3 axes, not {ndim}")
    return value(0) if ndim == 1 else tuple(value(axis) for axis in range(ndim))


@intrinsic("cuda.grid")
def grid(group: Group, ndim: Any) -> Any:
    sizes = group.launch.block
    return _on_axes(ndim, lambda axis: np.int64(_block_index(axis, group)) * sizes[axis] + _thread_index(axis, group))


@intrinsic("cuda.gridsize")
def grid_size(group: Group, ndim: Any) -> Any:
    return _on_axes(ndim, lambda axis: np.int64(group.launch.grid[axis] * group.launch.block[axis]))


def _passed(group: Group, *arguments: Any) -> Any:
    return group.block.unit(Barriers).passed(group.lanes)


def _arrive_with_block(group: Group) -> None:
    group.block.unit(Barriers).arrive(group, group.lanes, 0, group.launch.threads, together=True)


def _arrive_by_name(group: Group, name: Any, threads: Any) -> None:
    for lanes, (number, count) in distinct(group.lanes, name, threads):
        if not 0 <= number < NAMED_BARRIERS or count % WARP or not 0 < count <= group.launch.threads:
            raise Violation("barrier", f"there is no barrier {number} for {count} threads in this block")
        group.block.unit(Barriers).arrive(group, lanes, number, count, together=False)


class _Poll:
    """The predicates that threads bring to a barrier, and how many held at the last one."""

    def __init__(self, block: Block) -> None:
        self.votes = np.zeros(block.launch.threads, bool)
        self.count = 0


def _arrive_with_vote(group: Group, predicate: Any) -> None:
    poll = group.block.unit(_Poll)
    poll.votes[group.lanes.ids] = truth(predicate)
    _arrive_with_block(group)
    if not group.block.unit(Barriers).holds(group.lanes):
        poll.count = int(poll.votes.sum())


def _tally(result: Callable[[int, int], int]) -> Intrinsic:
    def run(group: Group, predicate: Any) -> Any:
        return np.int32(result(group.block.unit(_Poll).count, group.launch.threads))

    return Intrinsic(run, _arrive_with_vote, _passed)


def _masked_lanes(group: Group, mask: Any) -> Iterator[tuple[Lanes, int]]:
    """For each warp and mask: the threads that are here, and those that the mask names."""
    for lanes, (bits,) in distinct(group.lanes, integer(mask, "a mask")):
        for first in range(0, lanes.bits.bit_length(), WARP):
            if here := lanes.bits & FULL_MASK << first:
                yield lanes_of(here), (bits & FULL_MASK) << first


def _arrive_in_warp(group: Group, mask: Any = FULL_MASK) -> None:
    for lanes, members in _masked_lanes(group, mask):
        group.block.unit(Barriers).arrive_in_warp(group, lanes, members)


INTRINSICS["cuda.syncthreads"] = Intrinsic(arrive=_arrive_with_block, gate=_passed)
INTRINSICS["cuda.syncthreads_count"] = _tally(lambda count, threads: count)
INTRINSICS["cuda.syncthreads_and"] = _tally(lambda count, threads: count == threads)
INTRINSICS["cuda.syncthreads_or"] = _tally(lambda count, threads: count > 0)
INTRINSICS["cuda.syncwarp"] = Intrinsic(arrive=_arrive_in_warp, gate=_passed)
INTRINSICS["ptx.barrier"] = Intrinsic(arrive=_arrive_by_name, gate=_passed)


def together(unit: int) -> Callable[..., Any]:
    """The gate of an instruction that whole warps, or whole warp groups, execute as one."""

    def gate(group: Group, *arguments: Any) -> bool:
        members = whole_units(group.lanes.bits, unit)
        if absent := members & ~group.block.alive:
            raise Violation("barrier", f"{group.node.waits_in} needs {describe(absent)} too, which cannot come")
        return group.block.unit(Barriers).gathered(group.lanes, members)

    return gate


def _named_threads_are_here(group: Group, mask: Any, *arguments: Any) -> bool:
    named = 0
    for lanes, members in _masked_lanes(group, mask):
        named |= members
        if lanes.bits & ~members:
            group.report(
                "barrier", f"the mask of this call leaves out {describe(lanes.bits & ~members)}, which make it"
            )
    return group.block.unit(Barriers).gathered(group.lanes, named)


def _exchange(group: Group, value: Any, sources: np.ndarray) -> np.ndarray:
    """Each thread gets the value of thread `sources[i]`, or poison if that thread takes no part."""
    values = spread(value, group.lanes)
    everyone = np.full(MOST_THREADS * values.itemsize, POISON, np.uint8).view(values.dtype)
    everyone[group.lanes.ids] = values
    return everyone[sources]


@intrinsic("ptx.shuffle_xor", gate=together(WARP))
def shuffle_xor(group: Group, value: Any, lanes: Any) -> Any:
    return _from_threads(group, value, group.lanes.ids ^ (integer(lanes) & (WARP - 1)))


def _from_threads(group: Group, value: Any, sources: np.ndarray) -> Any:
    if not isinstance(value, Fragment):
        return wrap(_exchange(group, value, sources))
    if sources.ndim > 1:
        raise Unsupported("a fragment is shuffled from one lane, not from a fragment of lanes")
    values = value.read()
    return Fragment(values if values.shape[2] == 1 else values[:, :, group.lanes.ids.searchsorted(sources)])


@intrinsic("ptx.shuffle", gate=together(WARP))
def shuffle(group: Group, value: Any, lanes: Any) -> Any:
    return _from_threads(group, value, group.lanes.ids & -WARP | unwrap(lanes) & (WARP - 1))


def _shuffle(source_lane: Callable[[np.ndarray, Any], np.ndarray]) -> Intrinsic:
    def run(group: Group, mask: Any, value: Any, operand: Any) -> np.ndarray:
        ids = group.lanes.ids
        lane = source_lane(ids % WARP, integer(operand, "a lane") & (WARP - 1))
        sources = np.where((lane >= 0) & (lane < WARP), ids - ids % WARP + lane, ids)
        named = (integer(mask) >> sources % WARP & 1).astype(bool)
        ended = named & ~group.lanes.member[sources] & (sources < group.launch.threads)
        if ended.any():
            first = int(ended.argmax())
            reader = group.describe(int(ids[first]))
            group.report("barrier", f"{reader} shuffles from thread {sources[first]}, which does not take part")
        return _exchange(group, value, sources)

    return Intrinsic(run, gate=_named_threads_are_here)


INTRINSICS["cuda.shfl_sync"] = _shuffle(lambda lane, source: lane * 0 + source)
INTRINSICS["cuda.shfl_up_sync"] = _shuffle(lambda lane, delta: lane - delta)
INTRINSICS["cuda.shfl_down_sync"] = _shuffle(lambda lane, delta: lane + delta)
INTRINSICS["cuda.shfl_xor_sync"] = _shuffle(lambda lane, flips: lane ^ flips)


def _vote(result: Callable[[np.ndarray, np.ndarray], Any], dtype: type) -> Intrinsic:
    """`result` takes the values of the threads that take part, and each one's bit in a mask."""

    def run(group: Group, mask: Any, value: Any) -> np.ndarray:
        values, results = spread(value, group.lanes), np.zeros(group.lanes.count, INT64)
        for lanes, _ in _masked_lanes(group, mask):
            where = positions(group.lanes, lanes)
            results[where] = result(values[where], 1 << lanes.ids % WARP)
        return results.astype(dtype)

    return Intrinsic(run, gate=_named_threads_are_here)


INTRINSICS["cuda.all_sync"] = _vote(lambda values, bits: values.all(), bool)
INTRINSICS["cuda.any_sync"] = _vote(lambda values, bits: values.any(), bool)
INTRINSICS["cuda.eq_sync"] = _vote(lambda values, bits: values.all() == values.any(), bool)
INTRINSICS["cuda.ballot_sync"] = _vote(lambda values, bits: bits[values != 0].sum(), np.int32)
INTRINSICS["cuda.match_any_sync"] = _vote(lambda values, bits: (values[:, None] == values) @ bits, np.int32)


@intrinsic("cuda.activemask")
def active_mask(group: Group) -> np.ndarray:
    return np.packbits(group.lanes.member, bitorder="little").view(np.uint32)[group.lanes.ids // WARP]


@intrinsic("cuda.lanemask_lt")
def lanes_below(group: Group) -> np.ndarray:
    return ((1 << group.lanes.ids % WARP) - 1).astype(np.uint32)


@intrinsic("cuda.nanosleep")
def sleep(group: Group, nanoseconds: Any) -> None:
    group.block.paused = True


@intrinsic("ptx.await_earlier", "ptx.admit_next")
def overlap_kernels(group: Group) -> None:
    """A launch is over here before the next begins."""
