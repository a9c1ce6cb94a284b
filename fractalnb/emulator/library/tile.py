"""The functions of `tile` that compute on values."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator.arithmetic import BOOL, FLOAT32, FLOAT64, INT64, convert, operands, power, unwrap, wrap
from fractalnb.emulator.library.numeric import erf, erfc
from fractalnb.emulator.library.table import intrinsic
from fractalnb.emulator.report import Unsupported
from fractalnb.emulator.values import Fragment, kind_of
from fractalnb.ir.pointwise import multiply_high

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Group


def half_type(name: Any) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if name != "float16":
        raise Unsupported(f'a half type is "float16" or "bfloat16", not {name!r}')
    return np.dtype(np.float16)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


@lru_cache(maxsize=2)
def _widened(dtype: np.dtype) -> np.ndarray:
    return np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(FLOAT32)


def widen(halves: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The float32 values of bytes that hold a half type. A table is several times quicker than NumPy's cast."""
    return _widened(dtype).take(halves.view(np.uint16))


def operand_values(data: np.ndarray, name: Any) -> np.ndarray:
    """What the tensor cores make of these bytes. Of a float32 they ignore the last 13 bits."""
    if name == "tf32":
        return (data.view(np.int32) & np.int32(-1 << 13)).view(FLOAT32)
    return widen(data, half_type(name))


def round_to_half(values: Any, dtype: np.dtype) -> Any:
    if values.dtype == FLOAT64:
        # Round to odd on the way through float32, so that the two roundings equal one.
        near = values.astype(FLOAT32)
        bits = near.view(np.uint32) - (np.abs(near) > np.abs(values)).astype(np.uint32)
        values = (bits | ((near != values) & ~np.isnan(values)).astype(np.uint32)).view(FLOAT32)
    return convert(values, FLOAT32).astype(dtype)


@lru_cache(maxsize=256)
def _pattern(count: int, run: int, stride: int) -> np.ndarray:
    index = np.arange(count, dtype=np.int32)
    return index // run * stride + index % run


@intrinsic("tile.down")
def down(group: Group, count: Any, run: Any, stride: Any) -> Fragment:
    return Fragment(_pattern(int(count), int(run), int(stride)).reshape(-1, 1, 1))


@intrinsic("tile.across")
def across(group: Group, count: Any, run: Any, stride: Any) -> Fragment:
    return Fragment(_pattern(int(count), int(run), int(stride)).reshape(1, -1, 1), None, int(run))


@intrinsic("tile.full")
def full(group: Group, rows: Any, columns: Any, x: Any) -> Fragment:
    (values,) = operands(x)
    data = np.empty((rows, columns, values.shape[-1] if values.ndim else 1), values.dtype)
    data[...] = values
    return Fragment(data)


@intrinsic("tile.bits")
def bits(group: Group, word: Any, rows: Any, columns: Any) -> Fragment:
    places = np.arange(int(rows) * int(columns)).reshape(int(rows), int(columns), 1)
    return Fragment(np.atleast_1d(unwrap(word)) >> places & 1 == 1)


@intrinsic("tile.part")
def part(group: Group, x: Any, first: Any, count: Any) -> Fragment:
    if not isinstance(x, Fragment) or not 0 <= first < first + count <= x.data.shape[1]:
        raise Unsupported(f"{kind_of(x)} has no columns {first} to {first + count - 1} here")
    return Fragment(x.read()[:, first : first + count])


@intrinsic("tile.row")
def row(group: Group, x: Any, number: Any) -> Any:
    if not isinstance(x, Fragment) or not 0 <= number < x.data.shape[0]:
        raise Unsupported(f"{kind_of(x)} has no row {number} here")
    values = x.read()[number : number + 1]
    if values.shape[1] > 1:
        return Fragment(values)
    return values[0, 0] if values.shape[2] > 1 else values[0, 0, 0]


@intrinsic("tile.transpose")
def transpose(group: Group, x: Any) -> Fragment:
    if not isinstance(x, Fragment):
        raise Unsupported(f"a fragment is needed here, not {kind_of(x)}")
    return Fragment(x.read().swapaxes(0, 1))


@intrinsic("tile.cast")
def cast(group: Group, x: Any, dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        raise Unsupported(f"a type such as int64 is needed here, not {kind_of(dtype)}")
    if isinstance(x, Fragment) and dtype == INT64:
        return Fragment(convert(x.read(), dtype), None, x.run)
    return wrap(convert(unwrap(x), dtype))


@intrinsic("tile.round_to")
def round_to(group: Group, x: Any, name: Any) -> Any:
    return wrap(round_to_half(operands(x)[0], half_type(name)).astype(FLOAT32))


@intrinsic("tile.where")
def where(group: Group, condition: Any, x: Any, y: Any) -> Any:
    return wrap(np.where(convert(unwrap(condition), BOOL), *operands(x, y)))


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind != "f":
        raise Unsupported(f"tile.divide takes floats, not {x.dtype}")
    return x / y


def _multiply_high(x: Any, y: Any) -> Any:
    if x.dtype != np.uint32:
        raise Unsupported(f"tile.multiply_high takes uint32, not {x.dtype}")
    return multiply_high(x, y)


def _counted(group: Group, result: Any) -> Any:
    if result.dtype.kind == "f":
        elements = result.shape[0] * result.shape[1] if result.ndim == 3 else 1
        group.launch.counters.flops += elements * group.lanes.count
    return wrap(result)


@intrinsic("tile.reduce")
def reduce(group: Group, x: Any, axis: Any, name: Any) -> Any:
    if not isinstance(x, Fragment) or axis not in (0, 1) or name not in ("add", "maximum", "minimum"):
        raise Unsupported(f"{kind_of(x)} cannot be reduced by {name!r} along axis {axis}")
    values = x.read()
    totals = getattr(np, name).reduce(values, int(axis), values.dtype, keepdims=True)
    if totals.shape[:2] != (1, 1):
        return Fragment(totals)
    return totals[0, 0] if totals.shape[2] > 1 else totals[0, 0, 0]


def _declare_unary(name: str, function: Callable[[Any], Any], dtypes: tuple[np.dtype, ...]) -> None:
    @intrinsic(f"tile.{name}")
    def run(group: Group, x: Any) -> Any:
        (values,) = operands(x)
        if dtypes and values.dtype not in dtypes:
            raise Unsupported(f"tile.{name} takes {' or '.join(map(str, dtypes))}, not {values.dtype}")
        return _counted(group, function(values))


def _declare_binary(name: str, function: Callable[[Any, Any], Any]) -> None:
    @intrinsic(f"tile.{name}")
    def run(group: Group, x: Any, y: Any) -> Any:
        return _counted(group, function(*operands(x, y)))


for _name in ("exp", "expm1", "log", "log1p", "sqrt", "floor", "rint", "sin", "cos", "tanh"):
    _declare_unary(_name, getattr(np, _name), (FLOAT32, FLOAT64))
_declare_unary("erf", erf, (FLOAT32, FLOAT64))
_declare_unary("erfc", erfc, (FLOAT32, FLOAT64))
_declare_unary("abs", np.abs, ())
_declare_unary("bits_of", lambda x: x.view(f"i{x.itemsize}"), (FLOAT32, FLOAT64))
_declare_unary("count_bits", lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype), ())
# The hardware's approximations lie within a few units of float32 of these, or 2^-11 for tanh.
for _name in ("exp", "reciprocal", "tanh"):
    _declare_unary(f"quick_{_name}", getattr(np, _name), (FLOAT32,))
_declare_unary("log1p_of_fraction", np.log1p, (FLOAT32,))
for _name in ("maximum", "minimum", "floor_divide", "remainder", "left_shift", "right_shift", "arctan2"):
    _declare_binary(_name, getattr(np, _name))
_declare_binary("multiply_high", _multiply_high)
_declare_binary("divide", _divide)
_declare_binary("power", power)
