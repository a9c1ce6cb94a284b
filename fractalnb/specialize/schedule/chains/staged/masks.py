"""Masks that follow from a tile's indices alone, worked out at compile time.

A thread holds 32 elements of a square tile, so one word of a table tells it a whole mask.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fractalnb.ir import algebra
from fractalnb.ir.chain import ROW, SIDE, Chain, column_axis
from fractalnb.ir.expression import BOOL, INDEX, Axis, Expression, find
from fractalnb.ir.nest import Input, Nest
from fractalnb.ir.program import Type
from fractalnb.ir.tile import WARP_GROUP
from fractalnb.specialize.analysis.numbers import apply

_FEWEST_OPERATIONS = 2  # a single comparison costs no more than a bit does


def tabulate_masks(nest: Nest, chain: Chain) -> None:
    loop, column = chain.axis_map.loop, column_axis(SIDE)
    short = loop if loop and loop.size else None
    lines: list[np.ndarray] = []
    pending, seen = [root for step in chain.steps for root in step.operands], set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if part.dtype != BOOL or not part.planned or part.axes - {short} != {ROW, column} or find("size", part):
            pending += part.operands
        elif len(find("pointwise", part)) >= _FEWEST_OPERATIONS:
            rounds = [{short: np.array(n)} for n in range(short.size or 0)] if short and short in part.axes else [{}]
            chain.masks[part] = algebra.add(len(lines), *map(algebra.at, rounds[0]))
            lines += [_words(part, each) for each in rounds]
    if lines:
        words = np.stack(lines)
        chain.mask_table = Input("masks", Type(INDEX, words.shape), len(nest.inputs))
        nest.inputs.append(chain.mask_table)
        nest.constants.append(words)


def _words(mask: Expression, others: dict[Axis, np.ndarray]) -> np.ndarray:
    thread, own_row, place = np.ogrid[:WARP_GROUP, :2, : SIDE // 4]
    rows = thread // 32 * 16 + thread % 32 // 4 + 8 * own_row
    columns = place // 2 * 8 + thread % 4 * 2 + place % 2
    indices = {ROW: rows, column_axis(SIDE): columns, **others}
    holds = np.broadcast_to(_evaluate(mask, indices), (WARP_GROUP, 2, SIDE // 4))
    return np.packbits(holds.reshape(WARP_GROUP, -1), axis=1, bitorder="little").view("<i4").reshape(WARP_GROUP)


def _evaluate(part: Expression, indices: dict[Axis, np.ndarray]) -> Any:
    if part.operation in ("axis", "constant"):
        return indices[part.detail] if part.operation == "axis" else part.detail
    return apply(part, *(_evaluate(operand, indices) for operand in part.operands))
