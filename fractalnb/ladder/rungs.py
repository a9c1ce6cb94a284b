"""The ladder: one program, and a schedule for each rung that differs from the last in one choice."""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.failures import UsageError
from fractalnb.ir.schedule import Schedule


@dataclass(frozen=True)
class Rung:
    number: int
    name: str
    title: str
    schedule: Schedule
    idea: str  # what it changes, and why that helps. The fields of `ladder.figures` fill its gaps.
    limit: str  # what holds it back
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.number}. {self.title}"

    @property
    def row(self) -> str:
        """The benchmark that records its time."""
        return f"lesson_{self.name.replace('-', '_')}" if self.dtype == "float32" else "matmul"


RUNGS = (
    Rung(
        1,
        "naive",
        "Naive",
        Schedule(coalesce=False),
        "Each thread computes one element of c, from a row of a and a column of b. The first index of the thread, tx, "
        "goes with the first index of the matrix, the row, as one would write it without a second thought.",
        "Threads run in warps of 32 neighbours in tx, and memory serves a warp in sectors of 32 bytes. Here the 32 "
        "threads read 32 different rows of a, so each load fetches 32 sectors and uses 4 bytes of each.",
    ),
    Rung(
        2,
        "coalesced",
        "Coalesced",
        Schedule(shared_tiles=False),
        "Swap tx and ty. Now a warp reads one element of a, and 32 neighbours in a row of b, which lie in 4 sectors. "
        "The kernel makes exactly as many loads as before, but they touch 5 sectors a step, not 33.",
        "Every multiply-add still costs two loads from global memory. The {rows} threads in a column of the block all "
        "load the same elements of b, and none of them knows of the others.",
    ),
    Rung(
        3,
        "shared",
        "Shared-memory tiles",
        Schedule(register_tiles=False),
        "The block goes along k in steps of {depth}. In each, every thread loads one element of a and one of b into "
        "shared memory, and then all of them multiply from there. An element that is loaded once is used {rows} times, "
        "so tiles of T cut the global loads T-fold. Threads now read what others wrote, which takes two barriers.",
        "The loads have only moved: every multiply-add now costs two from shared memory, which is quick, but much "
        "slower than arithmetic.",
    ),
    Rung(
        4,
        "registers",
        "A register tile for each thread",
        Schedule(rows=128, vectors=False, double_buffer=False),
        "Each thread computes {own_rows} x {own_columns} elements of c, in registers. It reads {own_rows} numbers of a "
        "and {own_columns} of b, and makes {own} multiply-adds of them. It is the idea of the last rung again, one "
        "level down. {threads} threads now cover a tile of {rows} x {columns}, which also saves more global loads.",
        "Shared memory has 32 banks, and a word's bank is its index modulo 32. Threads that read different words of "
        "one bank take turns. Here neighbours start {own_columns} words apart, so many of them meet in one bank.",
    ),
    Rung(
        5,
        "vectors",
        "Vector loads, no bank conflicts",
        Schedule(rows=128, double_buffer=False),
        "Operands move four floats at a time, which takes a quarter of the instructions. A thread's columns are dealt "
        "out in runs of four, so that neighbouring threads read neighbouring vectors, and those lie in different "
        "banks. copy4 is CUDA's float4, for which Numba has no word. A block whose tiles lie inside the matrices "
        "skips the tests for their edges.",
        "Loading and multiplying take turns. From the first load to the barrier, the block only waits for memory.",
    ),
    Rung(
        6,
        "double-buffer",
        "Double buffering",
        Schedule(rows=128, instruction="fma"),
        "Shared memory holds two copies of each tile. A thread starts the next step's loads, multiplies this step's "
        "tiles while they travel, and only then stores them in the other half. Nobody is reading that half, so one "
        "barrier a step is enough.",
        "Most instructions are now multiply-adds, and a warp issues one at a time. To go much faster takes an "
        "instruction that does many of them.",
    ),
    Rung(
        7,
        "tensor-cores",
        "Tensor cores",
        Schedule(),
        "The same program on float16 numbers. One instruction multiplies whole tiles, with sums in float32. It eats "
        "operands so fast that they are copied straight into shared memory, several steps ahead, and never pass "
        "through a thread. This is the compiler's own kernel, so it is harder to read than the others.",
        "Everything that the earlier rungs taught still holds. Tensor cores make the arithmetic faster, so feeding "
        "them matters all the more.",
        "float16",
    ),
)
STARTERS = 4  # the first rungs have one
TIMED_SIZE = 4096  # m, k and n of the recorded times


def find_rung(word: str) -> Rung:
    for rung in RUNGS:
        if word in (str(rung.number), rung.name):
            return rung
    names = ", ".join(rung.name for rung in RUNGS)
    raise UsageError(f"there is no rung {word!r}. Give a number from 1 to {len(RUNGS)}, or one of {names}.")
