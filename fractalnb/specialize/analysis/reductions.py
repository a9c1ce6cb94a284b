"""How the terms and the results of a reduction lie in memory, which decides how threads should share it."""

from __future__ import annotations

import math

import numpy as np

from fractalnb.ir.expression import Axis, Expression, dtype_range, find, is_exact, subexpressions
from fractalnb.specialize.analysis.addresses import address, stride_along

COMBINE = {"sum": "add", "serial": "add", "max": "maximum", "min": "minimum"}
# Under this many terms, pooling them costs more than it saves.
_FEWEST_POOLED = 8


def identity(kind: str, dtype: np.dtype) -> float:
    if kind in ("sum", "serial"):
        return 0
    low, high = dtype_range(dtype) if is_exact(dtype) else (-math.inf, math.inf)
    return low if kind == "max" else high


def is_plain(body: Expression) -> bool:
    """Whether it has no product, and each of its reductions is evaluated once, by all threads."""
    for part in subexpressions([body]):
        if part.operation == "dot" or (part.operation == "reduce" and part.detail[0] in ("search", "serial")):
            return False
        if part.operation in ("reduce", "choose", "read", "lookup") and any(each.reduces for each in part.operands):
            return False
    return True


def has_contiguous_terms(reduction: Expression, result: Axis) -> bool:
    """Whether neighbouring terms, not neighbouring results along `result`, are neighbours in memory."""
    (_, axis), (body, count) = reduction.detail, reduction.operands
    return count.high >= _FEWEST_POOLED and not has_contiguous_results(reduction, result) and axis in body.axes


def has_contiguous_results(reduction: Expression, result: Axis) -> bool:
    axis = reduction.detail[1]
    for read in find("read", reduction.operands[0]):
        found = stride_along(address(read), result) if axis in read.axes else None
        if found and abs(found[0][0]) == 1:
            return True
    return False
