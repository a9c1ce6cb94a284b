"""A warp's tensor-core products, with the layouts of the PTX manual's chapters on `ldmatrix` and `mma`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator import memory, traffic
from fractalnb.emulator.arithmetic import FLOAT32, INT64, convert, unwrap
from fractalnb.emulator.buffer import READ, VECTOR, Access
from fractalnb.emulator.lanes import WARP, repeated
from fractalnb.emulator.library.arrays import SharedMemory
from fractalnb.emulator.library.table import intrinsic
from fractalnb.emulator.library.threads import together
from fractalnb.emulator.library.tile import operand_values
from fractalnb.emulator.report import Unsupported, Violation
from fractalnb.emulator.values import Fragment

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Group

_whole_warps = together(WARP)


@intrinsic("ptx.load_matrices", gate=_whole_warps)
def load_matrices(group: Group, rows: Any, transpose: Any, right: Any) -> Fragment:
    given, lanes = convert(unwrap(rows), INT64), group.lanes
    count = given.shape[0] if given.ndim == 3 else 1
    addresses = np.broadcast_to(given, (count, 1, lanes.count)).ravel()
    if np.bitwise_or.reduce(addresses) % VECTOR:
        raise Violation("bounds", "the rows of load_matrices are not aligned to 16 bytes")
    buffer = group.block.unit(SharedMemory).find(
        int(addresses.min()), int(addresses.max()) + VECTOR, VECTOR, "a matrix"
    )
    access = Access(READ, VECTOR, (addresses - buffer.address) // VECTOR, repeated(lanes, count))
    slots = traffic.slots_of(lanes.ids, count) if group.launch.detailed else None
    # By address, warp, the two bits of the matrix's number, row and column.
    matrices = memory.read(group, buffer, access, slots).view(np.uint16).reshape(count, -1, 2, 2, 8, 8)
    words = np.ascontiguousarray(matrices.swapaxes(4, 5) if transpose else matrices).view(np.int32)
    return Fragment(words.transpose(0, *((2, 3) if right else (3, 2)), 1, 4, 5).reshape(2 * count, 2, lanes.count))


def _matrices(group: Group, words: Any, rows: int, name: Any) -> np.ndarray:
    """Each warp's operand, with the depth last. A row of words stands for eight rows, one in each quad of lanes."""
    dtypes = (np.int32, FLOAT32) if name == "tf32" else (np.int32,)
    if not isinstance(words, Fragment) or words.data.shape[:2] != (rows, 2) or words.data.dtype not in dtypes:
        raise Unsupported(f"this operand of mma must be a fragment of {rows} x 2 words")
    parts = np.broadcast_to(words.read(), (rows, 2, group.lanes.count)).reshape(rows, 2, -1, 8, 4)
    ordered = np.ascontiguousarray(parts.transpose(2, 0, 3, 1, 4))
    return operand_values(ordered, name).reshape(len(ordered), 8 * rows, -1)


@intrinsic("ptx.mma", gate=_whole_warps)
def mma(group: Group, total: Any, a: Any, b: Any, name: Any) -> Fragment:
    if not isinstance(total, Fragment) or total.data.dtype != FLOAT32 or any(np.remainder(total.data.shape[:2], 2)):
        raise Unsupported("the accumulator of mma must be a float32 fragment with even sides")
    rows, columns = total.data.shape[:2]
    left = _matrices(group, a, rows, name)
    product = left @ _matrices(group, b, columns // 2, name).swapaxes(1, 2)
    group.launch.counters.flops += 2 * product.size * left.shape[2]
    # By warp, row of the fragment, quad, pair of its columns, lane of the quad and element of the pair.
    parts = product.reshape(-1, rows, 8, columns // 2, 4, 2).transpose(1, 3, 5, 0, 2, 4)
    return Fragment(total.read() + parts.reshape(rows, columns, -1))
