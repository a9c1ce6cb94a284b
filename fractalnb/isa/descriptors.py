"""The descriptors by which `wgmma` finds its operands in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

# An address is cut to its field before it is added, so that the compiler sees that the layout's word is a constant.
ADDRESS_MASK = 0x3FFF
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class OperandLayout:
    """16-bit elements in swizzled rows, from an address aligned to eight rows. Distances are in bytes.

    The descriptor of the `k`-th slice of depth 16 is `bits | (address >> 4) + k * advance`.
    """

    leading: int  # between boxes, which hold neighbouring columns; ignored if K-major
    slice_bytes: int  # between slices of depth 16
    row_bytes: int = 128

    @property
    def bits(self) -> int:
        return _SWIZZLE_MODES[self.row_bytes] << 62 | (8 * self.row_bytes >> 4) << 32 | (self.leading >> 4) << 16

    @property
    def signed_bits(self) -> int:
        """`bits` as an int64."""
        return self.bits - (self.bits >> 63 << 64)

    @property
    def advance(self) -> int:
        return self.slice_bytes >> 4


def n_major(columns: int, depth: int) -> OperandLayout:
    """Boxes side by side, each with `depth` rows of 16, 32 or 64 columns."""
    return OperandLayout(leading=2 * columns * depth, slice_bytes=2 * columns * 16, row_bytes=2 * columns)


K_MAJOR = OperandLayout(leading=16, slice_bytes=32)  # a row holds 64 k of one row of A or column of B
N_MAJOR = n_major(64, 64)
