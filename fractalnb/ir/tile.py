"""The tile IR: what one block does, on values that live in registers or shared memory.

The work of a stage:

    constant, iota, name, affine, pointwise, cast, round, full, part, row, transpose, bits     values in registers
    load(buffer, index, mask), store(buffer, index, x, mask)             width: of a vector
    fetch(buffer, index, mask)          a load that is not needed until the next turn of its loop
    address(buffer, index), alarm(alarms, x, mask)
    shuffle(x), shuffle_from(x, lane)   lanes: the xor of the two lanes
    reduce(x)                           axis, name; within a fragment
    loop(start, stop, carry, ...)       step; region (index, carry, ...) -> (carry, ...)
    when(condition)                     a region, and perhaps another for otherwise
    amend(condition, x, ...)            the region's results where the condition holds, and elsewhere the operands
    barrier, warp_barrier               reason; threads, if not all of the block take part
    half(tile, start)                   of a double buffer: number (start // step + shift) % 2
    instruction(x, ...)                 a function of `ptx`: name, literals; barriers, if it uses an mbarrier
    gate                                until the early or all of the task's waits are over; its task loop says how

Products, whose result takes the registers of `total`:

    fma(total, a_tile, b_tile, rows, columns)                            depth, width
    dot(total, left, right)             dtype, piece; adds that slice's product on the tensor cores
    descriptor(address, beyond)         an operand in shared memory, whose type has its layout
    pack(x), regroup(x)                 dtype; an accumulator in the layout of a left operand, or in that of a store
    accumulate(total)                   a function of `ptx` that orders the products into `total`: name, literals

A `dot` is by `wgmma` if its right operand is a descriptor, and may then lack `total`. Otherwise it is by `mma`.

Task loops and pipelines:

    assign(variable, x)                 also to an element
    operator(x, y), either(c, x, y)     Python's, with Numba's types: symbol
    shared_array, element(array, i, ...), special                        name: such as threadIdx
    repeat, leave                       a region that runs until it is left

A `nested` statement is part of the next one that is not, and so sees variables as that one does.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fractalnb.ir.expression import INDEX, Axis, Expression
from fractalnb.ir.nest import Buffer, Note, Size, Table
from fractalnb.ir.skeleton import Block, Variable
from fractalnb.ir.stage import Group, Stage
from fractalnb.isa.descriptors import OperandLayout

WARP, WARP_GROUP = 32, 128
COMPUTE_THREADS = 256
PANEL_ALIGNMENT = 128  # of dynamic shared memory, in bytes
BOX = 64  # the 16-bit elements in the widest swizzled row
BOX_ROW_BYTES = 2 * BOX
SLICE = 16  # the depth of one product instruction, in 16-bit elements
SLAB = 64  # the rows of one wgmma
WIDEST_INSTRUCTION = 256  # columns
# ptxas must fit a wgmma in the registers that a block starts with, which are 128 if it has four warp groups.
WIDEST_IN_FOUR_GROUPS = 192


@dataclass(frozen=True)
class Tile:
    """In registers, `shape` is that of one thread's fragment, and () for a scalar."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    place: Literal["registers", "shared", "global"] = "registers"
    layout: OperandLayout | None = None  # of the operand that it is the descriptor of

    @property
    def transposed(self) -> bool:
        return self.layout is not None and self.layout.transposed

    def __str__(self) -> str:
        if self.layout:
            return f"descriptor({self.layout})"
        shape = f"[{', '.join(map(str, self.shape))}]" if self.shape else ""
        return ("" if self.place == "registers" else f"{self.place} ") + self.dtype.name + shape


@dataclass(frozen=True)
class ThreadLayout:
    """How the threads of a block share the tile of a product. They stand in `down` rows of `across`."""

    down: int
    across: int
    buffers: int  # copies of the operands' tiles in shared memory; with none, threads read global memory
    run: int = 1  # elements that move as one vector
    coalesced: bool = True
    resident: int = 1  # blocks that one processor should have registers for

    @property
    def threads(self) -> int:
        return self.down * self.across


@dataclass(frozen=True)
class Tiling:
    """How a stage is cut into tasks. A *cell* is the tasks that share a point and `cell_rows` of the plan's rows."""

    instruction: Literal["element", "fma", "mma", "wgmma"]
    rows: int  # of a tile; in an element stage each thread has one, or a few
    row_size: int  # how many of those one of the plan's rows takes
    cell_rows: int
    column_tiles: int = 1
    width: int = 1  # columns of each accumulator; in an element stage, of each thread
    depth: int = 0  # of one step of a product
    slots: int = 0  # steps of an "mma" product, or of an outer sum, that shared memory holds
    multiplies_late: bool = False  # an "mma" product holds each step's last slice until it has begun to read the next
    lanes: int = 1  # threads that share a reduction
    layout: ThreadLayout | None = None
    shared_bytes: int = 0  # of static shared memory that a formed stage adds to the kernel
    description: str = ""  # of a formed stage
    resident: int = 1  # with no `layout`: the blocks on a processor that the compiler must leave registers for
    variant: int = 0  # of a loop stage
    multiplies: bool = False  # a loop stage has products, which each thread does its share of by FMA
    batched_cells: int = 1  # the most cells in one tile; they run at the same time and have the same weights
    blocks: int = 1  # that share a task. Each has `rows` of its own, and fetches its part of the right operands for all
    note: Note | None = None  # why its products are not on the tensor cores

    @property
    def task_rows(self) -> int:
        return self.rows * self.blocks


@dataclass(frozen=True)
class PipelineShape:
    """The slots in shared memory that feed a kernel's tensor cores, one step of a product in each."""

    slots: int
    slot_bytes: int
    consumer_groups: int  # with two, the warp groups take turns, each with a task of its own
    steps: int  # slots for each task, or 0 if that varies
    holds_weights: bool  # a task takes one lap, so a slot keeps its weights for the next task that has the same
    compact: bool  # the block has three warp groups, which leaves registers for the widest instruction

    @property
    def copiers(self) -> int:
        """The threads that gather rows."""
        return 64 if self.compact else 128


@dataclass(frozen=True)
class RowColumn:
    """A column of a stage's table of rows: `value` at each row."""

    stage: Stage
    value: Expression


@dataclass(frozen=True)
class MapSource:
    """A stack of matrices for TMA. Distances are in 16-bit words; a `sheet_stride` of 0 means a single matrix.

    That one has all the rows of its buffer if its size says none. TMA may touch any part of a view, even what no box
    covers, so a view never leaves its buffer.
    """

    buffer: Buffer
    offset: int
    sizes: tuple[int, int]  # contiguous axis first
    stride: int
    sheet_stride: int
    box: tuple[int, int] = (BOX, BOX)  # contiguous axis first


TaskLoopParameter = Literal[
    "cells", "tasks", "successors", "counters", "alarms", "parts", "crew", "first_task", "stop_task"
]
ParameterSource = Buffer | Table | Size | RowColumn | TaskLoopParameter


@dataclass(eq=False)
class TileStage:
    """On Hopper, one role gathers a product's rows, one streams its right operands, and one computes."""

    stage: Stage
    tiling: Tiling
    compute: Block[Tile]
    gather: Block[Tile] | None = None
    stream: Block[Tile] | None = None
    early: tuple[int, ...] = ()  # which of the stage's waits come before the early gate

    @property
    def blocks(self) -> dict[str, Block[Tile]]:
        roles = {"gather": self.gather, "stream": self.stream, "compute": self.compute}
        return {role: block for role, block in roles.items() if block}


@dataclass(eq=False)
class TileKernel:
    """The stages of one group. The `body` is a task loop around them, which reads each task's `fields`."""

    name: str
    group: Group
    target: str
    persistent: bool = False  # tasks are drawn by ticket and wait for each other
    fields: dict[str, Variable[Tile]] = field(default_factory=dict)
    tabled: dict[Expression, str] = field(default_factory=dict)  # the fields that follow from a cell's points
    thread: Variable[Tile] = field(default_factory=lambda: Variable(Tile(INDEX), "thread"))
    cell: Variable[Tile] = field(default_factory=lambda: Variable(Tile(INDEX), "cell"))  # its row in the table
    rank: Variable[Tile] = field(default_factory=lambda: Variable(Tile(INDEX), "rank"))  # of a block in its cluster
    panels: Variable[Tile] = field(default_factory=lambda: Variable(Tile(INDEX), "panels"))  # where they start
    body: Block[Tile] = field(default_factory=Block)
    stages: list[TileStage] = field(default_factory=list)
    parameters: dict[ParameterSource, Variable[Tile]] = field(default_factory=dict)
    shared: list[Variable[Tile]] = field(default_factory=list)
    maps: list[MapSource] = field(default_factory=list)
    pipeline: PipelineShape | None = None
    weight_stationary: bool = False  # each block has a fixed list of tasks, in place of tickets
    cluster: int = 1  # the blocks that share each task. Clusters take the tasks in turn, in place of tickets
    weight_fields: tuple[str, ...] = ()  # tasks that agree in these have the same right operands
    batched_cells: int = 1
    batched_cell_rows: int = 0  # of each of those cells
    uneven: Axis | None = None  # in a grid, the row axis along which each cell has a length of its own
    grain: int = 1  # divides the tasks of every cell
    blocks_per_processor: int = 1
    starts_early: bool = False  # see `Kernel`
    panel_bytes: int = 0  # of dynamic shared memory, for the operands of "mma"
    threads: int = COMPUTE_THREADS  # that compute
    other_threads: int = 0  # that fetch operands, and find and publish tasks
    dynamic_bytes: int = 0  # of shared memory

    @property
    def lists_tasks(self) -> bool:
        """Whether a table names the cell of each task. Otherwise all the cells have equally many."""
        return self.group.has_waits or self.uneven is not None

    @property
    def calls_roll(self) -> bool:
        """Whether each block has fixed tasks. That takes all blocks at once, so they first count who is there."""
        return self.weight_stationary or (self.persistent and self.cluster > 1)

    def map_number(self, source: MapSource) -> int:
        """Among the launch's tensor maps, to which it is added if it is new."""
        if source not in self.maps:
            self.maps.append(source)
        return self.maps.index(source)

    def blocks_for(self, tasks: int, resident: int) -> int:
        """The grid of a launch whose blocks loop over its tasks, if that many blocks fit the GPU at once."""
        return min(tasks, max(resident // self.cluster, 1)) * self.cluster


def record_fields(group: Group, batched: bool = False) -> list[str]:
    """The columns of a group's table of cells. In `part` stands the cell's first task, which a task is counted from.

    Batched cells follow each other and share their tasks. The first of them says how many `members` there are.
    """
    stages = group.stages
    names = ["stage"] * (len(stages) > 1) + ["part", "first_row", "row_count"] + ["members"] * batched
    names += [f"point_{number}" for number in range(max(len(stage.points) for stage in stages))]
    names += [f"signal_{number}" for number in range(max(len(group.signals(stage)) for stage in stages))]
    for number in range(max(len(stage.distinct_waits) for stage in stages)):
        names += [f"wait_{number}", f"need_{number}"]
    return names


def in_registers(dtype: np.dtype) -> np.dtype:
    """Half types exist only in memory."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype
