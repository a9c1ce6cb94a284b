"""Runs a grid. Threads at the same point of a block form a group; groups part at branches, wait, and meet again."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fractalnb.data.errors import ProgramError
from fractalnb.emulator.barriers import Barriers
from fractalnb.emulator.code import Code, Node
from fractalnb.emulator.lanes import Lanes, describe, lanes_of
from fractalnb.emulator.limits import check_shared
from fractalnb.emulator.memory import Buffer
from fractalnb.emulator.ordering import Knowledge
from fractalnb.emulator.report import NOWHERE, Counters, Halt, Hazard, Kind, Place, Unsupported, Violation
from fractalnb.emulator.scheduler import Scheduler
from fractalnb.emulator.shadow import Shadow
from fractalnb.emulator.values import Array, Binding, meet
from fractalnb.ir.launch import TensorMap

AWAKE = -1

State = TypeVar("State")


class Group:
    """Threads of one block at one node, in the same round of every loop around it."""

    __slots__ = ("asleep", "block", "lanes", "launch", "node", "place", "polls", "rounds", "snapshot", "variables")

    def __init__(self, block: Block, lanes: Lanes, node: Node, variables: dict[str, Binding]) -> None:
        self.block = block
        self.launch = block.launch
        self.lanes: Lanes = lanes
        self.node = node
        self.variables = variables
        self.rounds: tuple[int, ...] = ()  # for each loop around the node: its first node's index, then its round
        self.place = node.place
        self.asleep = AWAKE  # or the launch's count of signals when the group found that it must wait
        self.polls = False  # it waits in a loop of its own making
        self.snapshot: Any = None

    def part(self, lanes: Lanes) -> Group:
        group = Group(self.block, lanes, self.node, self.variables.copy())
        group.rounds, group.place = self.rounds, self.place
        return group

    def position(self) -> tuple[int, ...]:
        """Orders groups by how far they have come."""
        return (*self.rounds, self.node.index)

    def describe(self, thread: int) -> str:
        return self.launch.describe_agent(self.block, self.block.index, thread)

    def report(self, kind: Kind, message: str, other_line: int | None = None) -> None:
        self.launch.report(kind, self.place, message, other_line)

    def refusal(self, message: str) -> ProgramError:
        return ProgramError(f"{self.place.file}:{self.place.line}: {message}")


class Block:
    def __init__(self, launch: Launch, index: int) -> None:
        self.launch = launch
        self.index = index
        self.everyone = lanes_of((1 << launch.threads) - 1)
        self.alive = self.everyone.bits
        self.knowledge = Knowledge(index, launch.threads, launch.asynchronous)
        self.barriers = Barriers(self)
        self.groups = [Group(self, self.everyone, launch.code.entry, launch.variables.copy())]
        self.paused = False  # lets another block run next
        self.restless: list[Group] = []  # asleep only to give the others a turn
        self.units: dict[type, Any] = {}
        self.at_end: dict[Any, Callable[[], None]] = {}  # checks, each made once
        if launch.cluster > 1:
            launch.started[index] = self

    def unit(self, kind: Callable[[Block], State]) -> State:
        """The block's one instance of a piece of hardware, made when it is first used."""
        if kind not in self.units:
            self.units[kind] = kind(self)  # type: ignore[index]
        return self.units[kind]  # type: ignore[index]

    def run(self) -> bool:
        """Run until the block ends, pauses or has to wait for another. Says whether it got anywhere."""
        launch, moved = self.launch, False
        self.paused = False
        while self.groups and not self.paused:
            awake = [group for group in self.groups if group.asleep != launch.signals]
            if awake:
                moved |= self._advance(awake[0] if len(awake) == 1 else min(awake, key=Group.position))
            elif self.restless:
                for group in self.restless:
                    group.asleep = AWAKE
                self.restless = []
                launch.scheduler.make_room()
                return True
            elif launch.cluster > 1 or any(group.polls or group.node.remote for group in self.groups):
                break
            elif not self.barriers.break_up():
                self.report_deadlock()
        return moved

    def _advance(self, group: Group) -> bool:
        node = group.node
        group.asleep, group.polls = AWAKE, False
        try:
            for group.place, step in node.steps:
                step(group)
            group.place = node.place
            passes: Any = True if node.condition is None else node.condition(group)
        except Violation as violation:
            group.report(violation.kind, str(violation))
            raise Halt from None
        except (Unsupported, TypeError, ValueError) as error:
            raise group.refusal(str(error)) from error
        if isinstance(passes, np.ndarray):
            count = np.count_nonzero(passes)
            if 0 < count < group.lanes.count:
                ahead = group.part(group.lanes.where(passes))
                group.lanes = group.lanes.without(ahead.lanes)
                self.groups.append(ahead)
                self._move(ahead, node.target)
                if node.otherwise is not None:
                    self._move(group, node.otherwise)
                return True
            passes = count
        if passes or node.otherwise is not None:
            self._move(group, node.target if passes else node.otherwise)
            return True
        group.asleep = self.launch.signals
        return False

    def _move(self, group: Group, node: Node | None) -> None:
        if node is None:
            self.groups.remove(group)
            self.alive &= ~group.lanes.bits
            self.launch.signals += 1
            while self.at_end and not self.groups:
                self.at_end.popitem()[1]()
            return
        group.node = node
        group.rounds = group.rounds[: node.depth]
        for other in self.groups:
            if other.node is node and other is not group and other.rounds == group.rounds:
                self._merge(group, other)
                return

    def _merge(self, group: Group, other: Group) -> None:
        ours, theirs = group.variables, other.variables
        for name in ours.keys() | theirs.keys():
            one, another = ours.get(name), theirs.get(name)
            if one is not another:
                ours[name] = meet([(one, group.lanes), (another, other.lanes)])
        group.lanes = lanes_of(group.lanes.bits | other.lanes.bits)
        self.groups.remove(other)

    def report_deadlock(self) -> None:
        # Threads at a barrier usually wait for those that are stuck elsewhere, so the others come first.
        groups = sorted(self.groups, key=lambda group: (self.barriers.holds(group.lanes), group.position()))
        waits = [
            f"{describe(group.lanes.bits)} in {'a loop' if group.polls else group.node.waits_in} "
            f"on line {group.place.line}"
            for group in groups[:4]
        ]
        block = self.launch.describe_block(self.index)
        groups[0].report("deadlock", f"{block} waits for something that nothing will do: {'; '.join(waits)}")
        raise Halt


@dataclass
class Launch:
    """One run of a kernel over a grid."""

    code: Code
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    counters: Counters
    rng: random.Random
    shared_limit: int
    shared_bytes: int = 0  # dynamic shared memory
    blocks_per_processor: int = 1
    cluster: int = 1  # blocks that reach each other's shared memory
    maps: Sequence[TensorMap] = ()
    find_buffer: Callable[[int], Buffer | None] = lambda address: None
    detailed: bool = True  # count sectors and bank conflicts
    stop_at_hazard: bool = False
    hazards: list[Hazard] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.threads = math.prod(self.block)
        self.asynchronous = any(
            word in name for name in self.code.intrinsics for word in ("copy_", "tma_", "wgmma", "proxy_")
        )
        self.variables: dict[str, Binding] = {}
        self.events: list[tuple[Place, str]] = [(NOWHERE, "")]  # what happened at each time
        self.signals = 0  # counts the events that may end a wait
        self.changes = 0  # counts writes
        self.polled = False
        self.scheduler = Scheduler(self)
        self.releases: dict[tuple[Buffer, int], Any] = {}  # what has been published through each word
        self.patterns: dict[Any, Any] = {}  # accesses to shared arrays that are known to be in bounds
        self.watched: list[Buffer] = []
        self.started: dict[int, Block] = {}  # if they are in clusters
        self._reported: set[tuple[str, Place, int | None]] = set()

    def run(self, arguments: Sequence[Any]) -> None:
        check_shared(self, self.code.shared_bytes)
        everyone = lanes_of((1 << self.threads) - 1)
        for name, value in zip(self.code.parameters, arguments):
            self.variables[name] = Binding(value, everyone)
            if name in self.code.written:
                self._watch_within(value)
        try:
            with np.errstate(all="ignore"):
                self.scheduler.run(lambda index: Block(self, index))
        except Halt:
            pass
        finally:
            for buffer in self.watched:
                buffer.shadow = None
            # Blocks and groups refer to each other, so without this a buffer would outlive its last user.
            self.variables, self.releases, self.watched, self.started = {}, {}, [], {}

    def _watch_within(self, value: Any) -> None:
        if isinstance(value, Array):
            self.watch(value.buffer)
        elif isinstance(value, tuple):
            for item in value:
                self._watch_within(item)

    def watch(self, buffer: Buffer) -> None:
        """Look for races in a buffer. Those that the kernel cannot write need no shadow, and are cheap to read."""
        if buffer.shadow is None:
            buffer.shadow = Shadow(buffer)
            self.watched.append(buffer)

    def tick(self, place: Place, verb: str) -> int:
        """The time of a new access."""
        self.events.append((place, verb))
        return len(self.events) - 1

    @property
    def now(self) -> int:
        return len(self.events) - 1

    def change(self) -> None:
        self.changes += 1
        if self.polled:
            self.polled = False
            self.signals += 1

    def has_reported(self, kind: Kind, place: Place, other_line: int | None) -> bool:
        return (kind, place, other_line) in self._reported

    def report(self, kind: Kind, place: Place, message: str, other_line: int | None = None) -> None:
        if not self.has_reported(kind, place, other_line):
            self._reported.add((kind, place, other_line))
            self.hazards.append(Hazard(kind, place.line, message, place.file, other_line))
        if self.stop_at_hazard:
            raise Halt

    def describe_block(self, index: int) -> str:
        return f"block {_coordinates(index, self.grid)}"

    def describe_agent(self, like: Block, block: int, agent: int) -> str:
        knowledge = like.knowledge
        if agent >= knowledge.first_tma:
            who = "a TMA copy"
        elif agent >= knowledge.first_product:
            who = f"a wgmma of warp group {agent - knowledge.first_product}"
        else:
            who = f"thread {_coordinates(agent % self.threads, self.block)}"
            who = who if agent < self.threads else f"an asynchronous copy of {who}"
        return who if self.grid == (1, 1, 1) else f"{who} of {self.describe_block(block)}"


def _coordinates(index: int, sizes: tuple[int, int, int]) -> str:
    x, y, z = index % sizes[0], index // sizes[0] % sizes[1], index // (sizes[0] * sizes[1])
    return f"({x}, {y}, {z})" if sizes[2] > 1 else f"({x}, {y})" if sizes[1] > 1 else f"{x}"
