"""mbarriers: counters in shared memory whose phases end when all arrivals, and all expected bytes, have come."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator.code import Intrinsic
from fractalnb.emulator.indexing import integer
from fractalnb.emulator.lanes import Lanes, describe, positions
from fractalnb.emulator.library.arrays import SharedMemory
from fractalnb.emulator.library.table import INTRINSICS, intrinsic
from fractalnb.emulator.ordering import BLOCK_SHIFT, TIME_SHIFT, TMA_AGENTS, Clock, join
from fractalnb.emulator.report import Place, Unsupported, Violation
from fractalnb.emulator.values import distinct

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Block, Group

_LIMIT = (1 << 20) - 1  # of a count of arrivals or of bytes
_SEAL = 0x7FF57FA57FA57FA5  # fills an mbarrier's bytes, to show whether data has been written over them


@dataclass
class MBarrier:
    count: int
    agent: int  # stands for the TMA copies that report here
    cell: np.ndarray
    place: Place
    stamp: int  # of its initialization
    pending: int
    informed: int = 0  # the threads that are known to come after its initialization
    phase: int = 0
    bytes_due: int = 0
    awaited: bool = True  # some thread has seen the last phase end
    gathering: Clock = field(default_factory=dict)
    finished: Clock = field(default_factory=dict)

    def signal(self, group: Group, arrivals: int, bytes_due: int, clock: Clock) -> None:
        if arrivals > self.pending:
            raise Violation("barrier", f"{arrivals} threads arrive at an mbarrier that awaits {self.pending} more")
        if arrivals and not self.awaited:
            raise Violation("barrier", "this arrives at an mbarrier before any thread has waited for its last phase")
        self.pending -= arrivals
        self.bytes_due += bytes_due
        if abs(self.bytes_due) > _LIMIT:
            raise Violation("barrier", f"an mbarrier cannot count {abs(self.bytes_due)} bytes; {_LIMIT} is the most")
        self.gathering = join(clock, self.gathering)
        if self.pending == 0 and self.bytes_due == 0:
            self.phase, self.pending, self.awaited = self.phase + 1, self.count, False
            self.finished = self.gathering
            group.launch.signals += 1


class MBarriers:
    def __init__(self, block: Block) -> None:
        self.by_address: dict[int, MBarrier] = {}


def find(group: Group, lanes: Lanes, address: int, owner: Block | None = None) -> MBarrier:
    """In the group's own block, unless another is its `owner`."""
    barrier = (owner or group.block).unit(MBarriers).by_address.get(address)
    if barrier is None:
        raise Violation("uninitialized", f"no mbarrier_init has made an mbarrier at shared address {address}")
    if barrier.cell[0] != _SEAL:
        raise Violation("bounds", f"data has been written over the mbarrier at shared address {address}")
    if owner or lanes.bits & ~barrier.informed:
        found = group.block.knowledge.unordered(lanes, lanes.ids, np.full(lanes.count, barrier.stamp))
        if found is not None:
            group.report(
                "race",
                f"{group.describe(int(lanes.ids[found]))} uses an mbarrier, "
                f"but no barrier orders that after its mbarrier_init on line {barrier.place.line}",
                other_line=barrier.place.line,
            )
        barrier.informed |= 0 if owner else lanes.bits
    return barrier


def each(group: Group, address: Any, operand: Any = 0) -> Iterator[tuple[Lanes, MBarrier, int]]:
    for lanes, (at, number) in distinct(group.lanes, integer(address, "an address"), integer(operand)):
        yield lanes, find(group, lanes, at), number


@intrinsic("ptx.mbarrier_init")
def initialize(group: Group, address: Any, count: Any) -> None:
    barriers, knowledge = group.block.unit(MBarriers).by_address, group.block.knowledge
    for lanes, (at, arrivals) in distinct(group.lanes, integer(address, "an address"), integer(count)):
        buffer = group.block.unit(SharedMemory).find(at, at + 8, 8, "an mbarrier")
        if at % 8:
            raise Violation("bounds", f"an mbarrier must be aligned to 8 bytes, which shared address {at} is not")
        if not 1 <= arrivals <= _LIMIT:
            raise Violation("barrier", f"an mbarrier counts from 1 to {_LIMIT} arrivals, not {arrivals}")
        if lanes.count > 1:
            group.report("race", f"{describe(lanes.bits)} all initialize the mbarrier at shared address {at}")
        agent = barriers[at].agent if at in barriers else knowledge.first_tma + len(barriers)
        if agent >= knowledge.first_tma + TMA_AGENTS:
            raise Unsupported(f"a block can have {TMA_AGENTS} mbarriers at most in the emulator")
        cell = buffer.data.view(np.int64)[(at - buffer.address) // 8 :][:1]
        cell[0] = _SEAL
        time = group.launch.tick(group.place, "initializes")
        stamp = time << TIME_SHIFT | knowledge.block << BLOCK_SHIFT | int(lanes.ids[0])
        barriers[at] = MBarrier(arrivals, agent, cell, group.place, stamp, pending=arrivals)


@intrinsic("ptx.mbarrier_expect")
def expect(group: Group, address: Any, size: Any) -> None:
    for lanes, barrier, due in each(group, address, size):
        barrier.signal(group, lanes.count, due * lanes.count, group.block.knowledge.release(lanes, group.launch.now))


@intrinsic("ptx.mbarrier_arrive")
def arrive(group: Group, address: Any) -> None:
    expect(group, address, 0)


@intrinsic("ptx.copy_arrive")
def arrive_with_copies(group: Group, address: Any) -> None:
    for lanes, barrier, _ in each(group, address):
        barrier.signal(group, lanes.count, 0, group.block.knowledge.release(lanes, group.launch.now, copies=True))


def _phase_is_over(group: Group, address: Any, parity: Any) -> Any:
    over = np.zeros(group.lanes.count, bool)
    for lanes, barrier, awaited in each(group, address, parity):
        if awaited not in (0, 1):
            raise Violation("barrier", f"the parity of a phase is 0 or 1, not {awaited}")
        if barrier.phase & 1 != awaited:
            barrier.awaited = True
            group.block.knowledge.acquire(lanes, barrier.finished)
            over[positions(group.lanes, lanes)] = True
    return over


INTRINSICS["ptx.mbarrier_wait"] = Intrinsic(gate=_phase_is_over)
