"""Chains: products, and the work between them, that one task takes from memory to memory without leaving the chip.

A chain is a list of *steps*, and expressions read a step as they would an equation. A value has the task's rows, or a
*column* axis, or both, or neither. It is *held* in registers, as the tensor cores leave their results, or *staged* in
shared memory. A chain may have one loop, whose states are held, and which it goes through in one or more *passes*.

There are two kinds of chain, which differ in how operands reach the tensor cores. In a *streamed* chain, every right
operand lies in global memory, and passes through a slot or a panel. In a *staged* chain, operands lie whole in shared
memory, so a right operand may be the chain's own result, and any value can be read transposed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Definition, Input

_INNERMOST = 1 << 31  # the number of an axis that is inside all those of a program
SIDE = 64  # the rows of a warp group, and so of a staged chain
ROW = Axis("row", _INNERMOST, "leaf", algebra.constant(SIDE), algebra.constant(SIDE))


class Column(Axis):
    """An axis of a chain's own, along the columns of a tile or the depth of a product."""


_columns: dict[int, Column] = {}  # by number


def column_axis(size: int, inner: bool = False) -> Axis:
    """All columns of one size are one axis, so a value is the same expression wherever it is read.

    An `inner` axis is for the depth of an operand in memory, whose columns may have the same size.
    """
    length, number = algebra.constant(size), _INNERMOST * (1 + inner) + size
    return _columns.setdefault(number, Column("k" if inner else "column", number, "leaf", length, length))


@dataclass(frozen=True)
class AxisMap:
    """A task is at one value of each of `points`, and holds a tile of `rows` by `lines`.

    The `loop` takes one element at a time, unless it is `cut`: then it is a column, taken a piece at a time.
    """

    points: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    lines: tuple[Axis, ...]
    loop: Axis | None = None
    cut: bool = False

    @property
    def packed(self) -> tuple[Axis, ...]:
        """The axes that make up the rows of a tile."""
        return *self.rows, *self.lines

    @property
    def fixed(self) -> tuple[Axis, ...]:
        return *self.points, *self.packed

    def has_rows(self, axes: Iterable[Axis]) -> bool:
        return not set(axes).isdisjoint(self.packed)

    def columns(self, axes: Iterable[Axis]) -> set[Axis]:
        return {axis for axis in axes if isinstance(axis, Column) or (self.cut and axis is self.loop)}

    def column_of(self, expression: Expression) -> Axis | None:
        return next(iter(self.columns(expression.axes)), None)


@dataclass(eq=False, repr=False)
class Step(Definition):
    """Its `body` is the expression that it works on."""

    column: Axis | None = None
    inside: bool = False  # it changes from one round of the loop to the next

    @property
    def operands(self) -> list[Expression]:
        """What a thread evaluates for it."""
        return [self.body]

    @property
    def expressions(self) -> list[Expression]:
        """Those, and all the others that its value follows from."""
        return self.operands

    @property
    def needs(self) -> list[Step]:
        return steps_in(*self.expressions)


def steps_in(*roots: Expression) -> list[Step]:
    return list(dict.fromkeys(read.detail for read in find("read", *roots) if isinstance(read.detail, Step)))


@dataclass(eq=False, repr=False, kw_only=True)
class Store(Step):
    """`target` reads the place in an equation's buffer where `body` goes, if `condition` holds."""

    target: Expression
    condition: Expression


# Values in registers


class Held(Step):
    """The simplest one only computes its `body`."""


@dataclass(frozen=True)
class Factors:
    """`left[row, depth] * right[inner, column]`. The two axes are the same unless `left` has its depth as columns."""

    left: Expression
    depth: Axis
    right: Expression
    inner: Axis


@dataclass(eq=False, repr=False, kw_only=True)
class Product(Held):
    """`body` plus the products of `factors`, each summed over its depth."""

    column: Axis
    factors: list[Factors]

    @property
    def operands(self) -> list[Expression]:
        return [*(each.left for each in self.factors), self.body]

    @property
    def expressions(self) -> list[Expression]:
        return [*self.operands, *(each.right for each in self.factors)]


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Held):
    """The sum, max or min of `body` over the columns `along`."""

    operator: str
    along: Axis

    @property
    def expressions(self) -> list[Expression]:
        return [self.body, algebra.at(self.along)]


@dataclass(eq=False, repr=False, kw_only=True)
class Masking(Held):
    """`where(condition, body, fill)`, for a condition on indices that most tiles meet throughout."""

    column: Axis
    condition: Expression
    fill: Expression

    @property
    def operands(self) -> list[Expression]:
        return [self.body, self.condition, self.fill]


@dataclass(eq=False, repr=False)
class Exponential(Held):
    """`exp(body * scale - shift)`, where `shift`, if there is one, is a number for each row or column."""

    scale: float = 1.0
    shift: Expression | None = None

    @property
    def operands(self) -> list[Expression]:
        return [self.body, self.shift] if self.shift else [self.body]


@dataclass(eq=False, repr=False)
class State(Held):
    """What the loop carries, as a round finds it. It starts as `body`, and each round makes it `update`."""

    update: Expression | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [self.body, self.update] if self.update else [self.body]


class Outcome(Held):
    """A state after the loop. `body` reads it."""

    @property
    def state(self) -> State:
        state: State = self.body.detail
        return state


# Values in shared memory


class Staged(Step):
    """The simplest one only computes its `body`, and writes it there."""

    @property
    def width(self) -> int:
        return self.axes[-1].size or 0


@dataclass(eq=False, repr=False)
class Fetched(Staged):
    """Its `body` lies in global memory. It is fetched ahead, so it has no place among the chain's work."""

    asynchronous: bool = True  # otherwise it passes through registers


@dataclass(eq=False, repr=False, kw_only=True)
class ColumnReduction(Staged):
    """The sum, max or min of `body` over the rows. It has a row for each warp's share, which its readers combine."""

    operator: str


class Inverse(Staged):
    """That of the identity less the strictly lower triangular matrix that `body` reads."""


# Chains


@dataclass(eq=False)
class LoopPass:
    """Once through the loop. What it needs of an earlier pass, other than outcomes, it computes again."""

    states: list[State]
    steps: list[Step]


@dataclass(eq=False)
class Chain:
    axis_map: AxisMap
    work: list[Step | LoopPass]  # in order
    fetched: list[Fetched] = field(default_factory=list)
    masks: dict[Expression, Expression] = field(default_factory=dict)  # the line of `mask_table` that has each as bits
    mask_table: Input | None = None

    @property
    def passes(self) -> list[LoopPass]:
        return [item for item in self.work if isinstance(item, LoopPass)]

    @property
    def states(self) -> list[State]:
        return list(dict.fromkeys(state for own in self.passes for state in own.states))

    @property
    def steps(self) -> list[Step]:
        nested = (item.steps if isinstance(item, LoopPass) else [item] for item in self.work)
        return list(dict.fromkeys(step for steps in nested for step in steps))

    @property
    def products(self) -> list[Product]:
        return [step for step in self.steps if isinstance(step, Product)]


@dataclass(frozen=True, eq=False, repr=False)
class OperandPipeline:
    """The slots in shared memory that one streamed operand passes through.

    A slot holds `chunks` chunks, each of `rows` rows of 64 elements.
    """

    name: str
    rows: int
    chunks: int
    slots: int = 1
    shares: OperandPipeline | None = None  # whose slots hold the same tile, which is then fetched only once

    @property
    def box_rows(self) -> int:
        """Those of one copy, which takes 256 at most."""
        return self.rows if self.rows <= 256 else math.gcd(self.rows, 256)

    @property
    def chunk_bytes(self) -> int:
        return 128 * self.rows

    @property
    def slot_bytes(self) -> int:
        return self.chunk_bytes * self.chunks

    def __repr__(self) -> str:
        return self.name


# A left operand is fetched once for all the products that have it, and a right one for each.
PipelineKey = Expression | tuple[Product, int]


@dataclass(frozen=True)
class Placement:
    """Where a staged value lies, in bytes. With two `slots`, the rounds of the loop take them in turn."""

    offset: int
    size: int
    slots: int = 1

    @property
    def end(self) -> int:
        return self.offset + self.size * self.slots


Instruction = Literal["fma", "mma", "wgmma"]


@dataclass(frozen=True)
class ChainShape:
    """How a block holds a chain. Its warp groups stand `down` by `across`, and each has 64 rows."""

    instruction: Instruction
    down: int = 1
    across: int = 1
    widths: dict[Axis, int] = field(default_factory=dict)  # of the columns that may be padded or cut
    split: Axis | None = None  # the column that is shared out among warp groups, and then among tasks
    column_tiles: int = 1
    overlapped: bool = False  # a round's last products run during the next round
    together: bool = False  # otherwise, and unless `overlapped`, each product ends before the next step starts
    resident: int = 1  # blocks on one processor
    pipelines: dict[PipelineKey, OperandPipeline] = field(default_factory=dict)
    places: dict[Staged, Placement] = field(default_factory=dict)

    @property
    def groups(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return SIDE * self.down

    def width(self, column: Axis) -> int:
        """How many of a column one warp group holds at a time."""
        return self.widths.get(column, column.size or 0)

    def span(self, column: Axis) -> int:
        """Likewise for the whole block."""
        return self.width(column) * (self.across if column is self.split else 1)
