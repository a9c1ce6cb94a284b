"""Sharing a ragged batch among processes."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np

from fractalnb.data.eager import eager
from fractalnb.data.errors import DataError
from fractalnb.data.fractal import FractalTensor


@eager
def deal_rows(rows: Any, ranks: int) -> list[np.ndarray]:
    """Shares out a batch among `ranks` processes, about equally by leaves, and gives the indices of the rows of each.

    `rows` is a FractalTensor, or the length of each row. Every process that asks gets the same answer.
    """
    if not isinstance(ranks, int | np.integer) or ranks < 1:
        raise DataError(f"ranks must be a positive integer, not {ranks!r}")
    if isinstance(rows, FractalTensor):
        ends = np.arange(len(rows) + 1)
        for level in rows.offsets:
            ends = level[ends]
        rows = np.diff(ends)
    lengths = np.asarray(rows)
    if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
        raise DataError("rows must be a FractalTensor, or a list of lengths that are integers and not negative")
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, 0, rank) for rank in range(ranks)]
    # The longest row that is left goes to the rank with the least so far.
    for row in np.argsort(-lengths.astype(np.int64), kind="stable").tolist():
        leaves, count, rank = loads[0]
        heapq.heapreplace(loads, (leaves + int(lengths[row]), count + 1, rank))
        hands[rank].append(row)
    return [np.array(sorted(hand), np.int64) for hand in hands]
