"""Which block runs next.

A block that has done earlier tasks knows all that they waited for, which can hide a missing wait. A fresh block knows
nothing, but never reuses its shared memory. So the first block draws tickets for as long as it can, while each of the
others stands aside after a few, for one that has not started.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Block, Launch

RESIDENT_BLOCKS = 4
MOST_RESIDENT_BLOCKS = 1024
_TICKETS_IN_A_TURN = (1, 1, 1, 2, 3)


class Scheduler:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        firsts = list(range(0, math.prod(launch.grid), launch.cluster))
        launch.rng.shuffle(firsts)
        self.unstarted = [first + place for first in firsts for place in range(launch.cluster)]
        self.resident: list[Block] = []
        self.aside: deque[Block] = deque()
        self.room = RESIDENT_BLOCKS
        self.tickets_left: dict[int, int] = {}  # for the blocks that will stand aside

    def may_draw(self, block: Block) -> bool:
        """Whether a block may draw a ticket now. If so, it is counted."""
        if block.index not in self.tickets_left or not self.unstarted:
            return True
        self.tickets_left[block.index] = max(self.tickets_left[block.index] - 1, -1)
        return self.tickets_left[block.index] >= 0

    def make_room(self) -> bool:
        """Let one more block in, since the resident ones may be waiting for it."""
        if self.room == MOST_RESIDENT_BLOCKS or not (self.unstarted or self.aside):
            return False
        self.room += 1
        return True

    def run(self, start: Callable[[int], Block]) -> None:
        stuck: set[Block] = set()
        last = None
        while self.resident or self.unstarted or self.aside:
            while len(self.resident) < self.room and (self.unstarted or self.aside):
                self._admit(start)
                stuck.clear()
            ready = [block for block in self.resident if block not in stuck]
            if not ready:
                if not self.make_room():
                    self.resident[0].report_deadlock()
                continue
            last = self.launch.rng.choice([block for block in ready if block is not last] or ready)
            if last.run():
                stuck.clear()
            else:
                stuck.add(last)
            if not last.groups:
                self.resident.remove(last)
                self.tickets_left.pop(last.index, None)
                last.units.clear()
            elif self._stands_aside(last):
                self.resident.remove(last)
                self.aside.append(last)

    def _admit(self, start: Callable[[int], Block]) -> None:
        if self.unstarted:
            block = start(self.unstarted.pop())
            if self.resident:
                self.tickets_left[block.index] = self.launch.rng.choice(_TICKETS_IN_A_TURN)
        else:
            block = self.aside.popleft()
        self.resident.append(block)
        self.launch.signals += 1

    def _stands_aside(self, block: Block) -> bool:
        """Whether the block has nothing left to do but draw a ticket that it was refused."""
        if self.tickets_left.get(block.index, 0) >= 0 or not self.unstarted:
            return False
        asleep = all(group.asleep == self.launch.signals for group in block.groups)
        return asleep and sum(group.node.remote or group.polls for group in block.groups) == 1
