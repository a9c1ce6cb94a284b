"""The nest IR: a program as equations, each giving every element of one buffer over a ragged nest of axes.

Lists, tensors and patterns are gone. An access pattern is an index expression on a read, and a state is a read of
the step before, under a `choose` that sends the first step to the initial value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fractalnb.ir.expression import LARGEST_INDEX, Axis, Expression
from fractalnb.ir.program import Type
from fractalnb.ir.skeleton import Location, Statement

FIRST_ROOM = 16
FIRST_LOOP_ROOM, LOOP_GROWTH = 32, 4  # a loop that stops cannot tell how many more steps it needs


@dataclass(frozen=True)
class Size:
    """A number that the plan knows.

    count     the outer length of input `source`            value     input `source` itself, an int32 number
    total     the points of the nest of axes `source`       widest    the largest capacity of the axis `source`
    largest   the largest entry of the table `source`       room      the capacity being tried for alarm `source`
    leaves    how many leaves input `source` has            bits      how many any index of the axis `source` needs
    step      that of the host loop `source`. It changes from launch to launch, so it alone is not planned.
    chunk     the steps in a chunk of a scan. `source` gives that from the capacities of its `loop` in its `rows`.
    """

    kind: Literal["count", "value", "total", "widest", "largest", "room", "leaves", "bits", "step", "chunk"]
    source: Any
    name: str

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Kept, since a plan asks for it often. The name alone would not do: every layer of a model repeats it."""
        return hash((self.name, self.source))

    @property
    def limits(self) -> tuple[int, int]:
        if self.kind == "bits":
            return 1, LARGEST_INDEX.bit_length()
        return {"value": -LARGEST_INDEX - 1, "chunk": 1}.get(self.kind, 0), LARGEST_INDEX


@dataclass(frozen=True)
class Table:
    """An int32 array that the plan knows.

    offsets, lengths    of one level of an input; `source` is (input, level)
    starts              for each point of the nest `source[:-1]`, its first point in `source`; then the total
    owners              for each point of the nest `source`, the point of `source[:-1]` that it lies in
    """

    kind: Literal["offsets", "lengths", "starts", "owners"]
    source: Any
    name: str

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.name, self.source))


@dataclass(eq=False)
class Input:
    """An argument, or a constant that the program closes over. A list's leaves are one more, outermost, index."""

    name: str
    type: Type
    number: int

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype


@dataclass(eq=False)
class HostLoop:
    """A loop that launches the same kernels `count` times, or until its `signal` shows that every row has stopped."""

    name: str
    count: Expression
    outer: HostLoop | None = None  # each step of which runs this loop
    signal: Definition | None = None  # an alarm: the most steps that a row has run and not been done

    @property
    def nesting(self) -> tuple[HostLoop, ...]:
        """The loops around it, outermost first, and then itself."""
        return (*self.outer.nesting, self) if self.outer else (self,)

    @property
    def step(self) -> Size:
        return Size("step", self, self.name)


@dataclass(eq=False)
class StagedLoop:
    """The equations of one `loop` of the program, which are to become a staged chain. Rewrites leave them alone."""

    loop: Statement[Type]
    axes: tuple[Axis, ...]  # those of the loop and of the patterns around it
    inner: Axis | None = None  # that of a short list inside a map, which the task sums over


@dataclass(eq=False)
class Definition:
    """One equation: `name[axes] = body`.

    Its `kind` says what becomes of it. A `result` is handed to the caller. A `materialized` equation is stored whatever
    fusion would prefer. An `alarm` has no buffer: the largest value of its body comes back to the host. An `outer`
    equation is a sum of outer products. A `stacked` one is stored by each step of a host loop, in that step's slice.
    No kernel computes an `external` one: it is the whole of such a stack, or a cotangent that the caller gives later.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Expression
    location: Location | None
    kind: Literal["plain", "materialized", "outer", "result", "alarm", "stacked", "external"] = "plain"
    limits: tuple[int, int] | None = None  # of an integer body
    bound: Expression | None = None  # at least the body, where that is a length
    rolling_axis: Axis | None = None  # only the last two steps along it are kept
    overwrites: Expression | None = None  # the read of another equation in whose place each element is stored
    wavefront: Axis | None = None  # equations with the same one are scheduled as a single recurrence
    loop: HostLoop | None = None  # of a stacked equation
    holds: Definition | None = None  # the stacked equation whose slices a stack consists of
    staged: StagedLoop | None = None
    is_compared: bool = False  # it is materialized only so that all its readers see the very same numbers
    why_stored: str = ""  # from the last pass that refused to keep it on the chip
    follows: tuple[Definition, ...] = ()  # they run first: the steps that fill a stack, or what starts a scan's chunks

    @property
    def dtype(self) -> np.dtype:
        return self.body.dtype

    @property
    def scatters(self) -> bool:
        """Whether its body says where each element goes. No pass moves, fuses or wraps such a body."""
        return self.body.operation in ("permute", "put")

    def __repr__(self) -> str:
        return self.name


Buffer = Input | Definition


@dataclass(frozen=True)
class Groups:
    """The `item`s of a list, sorted by their keys. Those of key `j`, an index of `place`, are `count(j)` in a row."""

    item: Axis
    place: Axis
    position: Callable[[Expression], Expression]  # the item at each place of that order
    key: Callable[[Expression], Expression]  # its key
    first: Callable[[Expression], Expression]  # where a key's items start
    count: Callable[[Expression], Expression]


@dataclass(eq=False)
class Check:
    """A fault to raise if `failed` holds at any point of `axes`.

    The plan evaluates it, unless it depends on data; then it has an `alarm`. `order` has the place in the program's
    text of the pattern around it for each of `axes`, and then its own.
    """

    kind: str
    statement: Statement[Type]
    operands: tuple[int, int]
    axes: tuple[Axis, ...]
    failed: Expression
    numbers: tuple[Expression, Expression]
    position: tuple[Expression, ...]
    alarm: Definition | None
    order: tuple[int, ...]

    def moment(self, point: Sequence[int]) -> tuple[int, ...]:
        """When the reference gets here, given an index for each of `axes`. Of several faults the first is raised."""
        return *(number for pair in zip(self.order, point, strict=False) for number in pair), self.order[-1]


@dataclass(eq=False)
class Result:
    """`levels` has an axis for each list level, and `lengths` those that follow from data.

    The points of `values` are the result's numbers in order, though its axes may group them otherwise.
    """

    type: Type
    levels: tuple[Axis, ...]
    values: Definition
    lengths: dict[int, Definition]


@dataclass(frozen=True)
class Note:
    """What a pass says about the user's `line` of `file`. If it is `slow`, that place has missed a fast form."""

    location: Location | None
    reason: str
    slow: bool = True
    derived: bool = False  # it tells of a fast form that was derived there

    @property
    def file(self) -> str:
        return self.location.file if self.location else ""

    @property
    def line(self) -> int:
        return self.location.line if self.location else 0

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}" if self.location else self.reason


@dataclass(frozen=True)
class PairTiles:
    """The tiles of a reduction over pairs, for a trace to draw. The last two `axes` number them down and across."""

    location: Location | None
    axes: tuple[Axis, ...]
    rows: int
    columns: int
    kind: Expression | None  # 0 if a tile is skipped, 1 if the mask cuts it, 2 if not. None if the host cannot tell.


@dataclass(eq=False)
class Nest:
    name: str
    inputs: list[Input] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)  # the values of the inputs that follow the arguments
    definitions: list[Definition] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    rooms: list[Definition] = field(default_factory=list)  # alarms that tell how long an unbounded list wanted to be
    # For the room of each loop that stops, how many of the first checks do not depend on whether that room suffices.
    loop_rooms: dict[int, int] = field(default_factory=dict)
    signals: list[Definition] = field(default_factory=list)  # of host loops. Each is 0 again once its loop is over.
    groups: dict[Definition, Groups] = field(default_factory=dict)  # by the equation of their counts
    labels: dict[Expression, tuple[str, Location | None]] = field(default_factory=dict)  # of fused equations
    notes: list[Note] = field(default_factory=list)
    cotangents: list[Definition] = field(default_factory=list)  # external, and laid out as results are
    early_results: int = 0  # with cotangents, how many results come before those are given
    lists: int | None = None  # see `Function.lists`
    measured: bool = False  # see `Function.measured`
    host_axes: list[Axis] = field(default_factory=list)  # of the scans that are marked `on_host`
    # The derived loops over pairs that need not be held back, since a chain or the host takes them a step at a time.
    pair_loops: dict[Axis, Statement[Type]] = field(default_factory=dict)
    pair_tiles: list[PairTiles] = field(default_factory=list)
    axis_count: int = 0
    tensor_axes: dict[tuple[int, int], Axis] = field(default_factory=dict)

    @property
    def alarms(self) -> list[Definition]:
        return self.rooms + [check.alarm for check in self.checks if check.alarm is not None] + self.signals

    @property
    def first_rooms(self) -> tuple[int, ...]:
        return tuple(FIRST_LOOP_ROOM if number in self.loop_rooms else FIRST_ROOM for number in range(len(self.rooms)))

    def locations(self, definitions: Sequence[Definition]) -> dict[Expression, Location | None]:
        """The user's line of each part of their bodies: that of the nearest fused equation around it."""
        found: dict[Expression, Location | None] = {}
        pending = [(definition.body, definition.location) for definition in reversed(definitions)]
        while pending:
            part, location = pending.pop()
            if part not in found:
                found[part] = location = self.labels.get(part, ("", None))[1] or location
                pending += [(operand, location) for operand in reversed(part.operands)]
        return found

    def refuse(self, location: Location | None, reason: str) -> None:
        """Tell the user, in the program's terms, what is slow at that line and why. `explain` lists it under `slow`."""
        self.notes.append(Note(location, reason))

    def remark(self, location: Location | None, text: str) -> None:
        """Tell of a choice that costs little, or that no other form would avoid. Only the schedule's text has it."""
        self.notes.append(Note(location, text, slow=False))
