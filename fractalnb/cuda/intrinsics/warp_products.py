"""The part of `ptx` that multiplies on the tensor cores: `mma` from sm_80 on, and `wgmma` on sm_90."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from llvmlite import ir

from fractalnb.cuda.intrinsics.binding import intrinsic
from fractalnb.cuda.intrinsics.emitter import WORD, Emitter, each, grid
from fractalnb.cuda.intrinsics.kinds import FLOAT32, INT32, Expansion, Kind, literal, operand_type, require
from fractalnb.isa import instructions, warp_products
from fractalnb.isa.instructions import Instruction

__all__ = ["load_matrices", "mma", "wgmma", "wgmma_close", "wgmma_drain", "wgmma_fence", "wgmma_settle"]


@intrinsic
def load_matrices(rows: Kind, transpose: Kind, right: Kind) -> Expansion:
    require(rows.category == "value" and rows.grid[1] == 1, f"expected one column of shared addresses, but got {rows}")
    instruction, count = warp_products.load_matrices(bool(literal(transpose, "TRANSPOSE"))), rows.grid[0]
    # Either way, the words that one `mma` takes together are in neighbouring registers.
    order = (0, 1, 2) if literal(right, "RIGHT") else (0, 2, 1)

    def expand(emit: Emitter, addresses: np.ndarray, *_: Any) -> np.ndarray:
        words = [word for address in emit.read(rows, addresses, INT32).flat for word in emit.run(instruction, address)]
        return grid(words, (count, 2, 2)).transpose(order).reshape(-1, 2)

    return Kind(INT32, (2 * count, 2)), expand


@intrinsic
def mma(total: Kind, a: Kind, b: Kind, dtype: Kind) -> Expansion:
    (rows, columns), instruction = total.grid, warp_products.mma(operand_type(dtype))
    words = {INT32, FLOAT32} if operand_type(dtype) == "tf32" else {INT32}
    fits = total.dtype == FLOAT32 and {a.dtype, b.dtype} <= words and rows % 2 == columns % 2 == 0
    require(fits and a.shape == (rows, 2) and b.shape == (columns // 2, 2), f"cannot add {a} times {b} to {total}")

    def expand(emit: Emitter, sums: np.ndarray, left: np.ndarray, right: np.ndarray, _: Any) -> np.ndarray:
        sums, as_word = sums.copy(), functools.partial(emit.builder.bitcast, typ=WORD)
        left, right = each(as_word, left), each(as_word, right)
        for column, row in itertools.product(range(0, columns, 2), range(0, rows, 2)):
            own = sums[row : row + 2, column : column + 2]
            own[:] = grid(emit.run(instruction, *left[row : row + 2].T.flat, *right[column // 2], *own.flat), (2, 2))
        return sums

    return total, expand


def _columns(total: Kind) -> int:
    """The N of the product that `total` accumulates."""
    rows, columns = total.grid
    fits = total.dtype == FLOAT32 and rows == 2 and columns % 2 == 0 and columns <= 64
    require(fits, f"an accumulator is a float32 fragment of 2 x N/4 for N of 8, 16 ... 256, but got {total}")
    return 4 * columns


def _run(emit: Emitter, instruction: Instruction, sums: np.ndarray, *operands: ir.Value) -> np.ndarray:
    # The hardware numbers its registers by pair of columns, then row, then column of the pair.
    old: Any = sums.reshape(2, -1, 2).transpose(1, 0, 2).flat if instruction.in_place else []
    results = emit.run(instruction, *operands, *old)
    return grid(results, (len(results) // 4, 2, 2)).transpose(1, 0, 2).reshape(2, -1)


@intrinsic
def wgmma(total: Kind, a: Kind, b: Kind, dtype: Kind, transpose: Kind) -> Expansion:
    name, transposes, first, held = (
        operand_type(dtype),
        literal(transpose, "TRANSPOSES"),
        not total.shape,
        bool(a.shape),
    )
    columns = literal(total, "N") if first else _columns(total)
    require(columns in range(8, 257, 8), "N must be a multiple of 8 from 8 to 256")
    require(name != "tf32" or not transposes, "tf32 operands must be K-major")
    require(
        not held or ((a.dtype, a.shape) == (INT32, (2, 2)) and transposes < 2), f"expected 2 x 2 words, but got {a}"
    )
    for descriptor in (b,) if held else (a, b):
        require(descriptor.dtype.kind in "iu" and not descriptor.shape, f"expected a descriptor, but got {descriptor}")
    instruction = instructions.wgmma(columns, name, transposes, held, first)

    def expand(emit: Emitter, sums: np.ndarray, left: np.ndarray, right: np.ndarray, *_: Any) -> np.ndarray:
        return _run(
            emit, instruction, sums, *(left.T.flat if held else emit.words_of(a, left)), *emit.words_of(b, right)
        )

    return Kind(FLOAT32, (2, columns // 4)), expand


def _ordering(name: str, total: Kind, pending: int = 0) -> Expansion:
    instruction = instructions.on_accumulators(name, _columns(total), pending)
    return total, lambda emit, sums, *_: _run(emit, instruction, sums)


@intrinsic
def wgmma_fence(total: Kind) -> Expansion:
    return _ordering("wgmma_fence", total)


@intrinsic
def wgmma_close(total: Kind) -> Expansion:
    return _ordering("wgmma_close", total)


@intrinsic
def wgmma_settle(total: Kind, pending: Kind) -> Expansion:
    return _ordering("wgmma_settle", total, literal(pending, "PENDING"))


@intrinsic
def wgmma_drain(total: Kind) -> Expansion:
    return _ordering("wgmma_drain", total)
