"""How an operand of `mma` lies in shared memory.

Rows are padded by 16 bytes, so the eight that one `load_matrices` reads together lie in different banks.
"""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.specialize.analysis.addresses import VECTOR_BYTES

SLICE_BYTES = 32  # the depth of one instruction
SIDE = 16  # the rows or columns that one `load_matrices` serves


@dataclass(frozen=True)
class Panel:
    """`rows` rows of `row_bytes`, which is a power of two, that a block of `threads` fills."""

    rows: int
    row_bytes: int
    threads: int
    depth_contiguous: bool = True
    padding: int = VECTOR_BYTES

    @property
    def pitch(self) -> int:
        return self.row_bytes + self.padding

    @property
    def rows_at_once(self) -> int:
        return self.threads * VECTOR_BYTES // self.row_bytes

    @property
    def copies(self) -> int:
        """For each thread."""
        return -(-self.rows // self.rows_at_once)

    @property
    def size(self) -> int:
        return self.copies * self.rows_at_once * self.pitch
