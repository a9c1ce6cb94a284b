"""Arithmetic that the compiler does itself: powers of two, and one operation of an index on NumPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from fractalnb.ir.expression import Expression
from fractalnb.ir.pointwise import POINTWISE


def power_below(number: int) -> int:
    """The largest power of two that is at most `number`, or else 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def apply(part: Expression, *operands: Any) -> Any:
    """The value of `part`, given those of its operands."""
    match part.operation:
        case "affine":
            terms = zip(operands, part.detail[0], strict=True)
            return sum((np.multiply(term, factor, dtype=np.int64) for term, factor in terms), part.detail[1])
        case "choose":
            return np.where(*operands)
        case "cast":
            return np.asarray(operands[0]).astype(part.dtype)
    typed = [
        np.asarray(value).astype(own.dtype, copy=False) for value, own in zip(operands, part.operands, strict=True)
    ]
    with np.errstate(all="ignore"):
        return POINTWISE[part.detail].numpy(*typed)
