"""What Numba offers beyond CUDA's own: methods of small arrays, `cmath`, and the familiar names of `libdevice`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator.arithmetic import FLOAT32, FLOAT64, INT64, binary, convert, power
from fractalnb.emulator.code import Intrinsic
from fractalnb.emulator.indexing import Slice, as_indices, by_shape, get_item, integer, is_tuple, set_item
from fractalnb.emulator.library import numeric
from fractalnb.emulator.library.table import INTRINSICS, METHODS, intrinsic
from fractalnb.emulator.report import Unsupported
from fractalnb.emulator.values import combine, narrow

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Group


def _sum(elements: list[Any], dtype: np.dtype) -> Any:
    return reduce(binary(ast.Add), elements, (dtype if dtype.kind in "fc" else INT64).type(0))


def _mean(elements: list[Any], dtype: np.dtype) -> Any:
    total = _sum(elements, dtype)
    return convert(total / np.float64(len(elements)), dtype if dtype.kind in "fc" else FLOAT64)


def _extreme(function: Callable[..., Any], elements: list[Any], dtype: np.dtype) -> Any:
    if not elements:
        raise Unsupported("an empty array has no least or greatest element")
    return function(np.broadcast_arrays(*elements), axis=0)


def _reduce(function: Callable[..., Any], group: Group, items: Any) -> Any:
    if is_tuple(items):
        return function(numeric.unified(*items), INT64)
    parts, values = [], []
    for part, where, shape in by_shape(group, items):
        array = narrow(items, where)
        parts.append(part.lanes)
        values.append(function([get_item(part, array, index) for index in np.ndindex(*shape)], items.dtype))
    return combine(group.lanes, parts, values)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    **{name: partial(_extreme, getattr(np, name)) for name in ("min", "max", "argmin", "argmax")},
}
for _name, _reduction in _REDUCTIONS.items():
    METHODS[_name] = INTRINSICS[f"numpy.{_name}"] = Intrinsic(partial(_reduce, _reduction))
INTRINSICS["sum"] = INTRINSICS["numpy.sum"]
METHODS["conjugate"] = Intrinsic(lambda group, x: np.conjugate(*numeric.unified(x)))
METHODS["fill"] = Intrinsic(lambda group, array, x: set_item(group, array, Slice(None, None, None), x), writes=True)


@intrinsic("numpy.ndindex")
def index_tuples(group: Group, first: Any, *rest: Any) -> tuple[Any, ...]:
    sizes = [integer(size, "a size") for size in (*as_indices(first), *rest)]
    if any(np.ptp(size) for size in sizes):
        raise Unsupported("the sizes of numpy.ndindex must be the same in all threads")
    return tuple(tuple(map(np.int64, index)) for index in np.ndindex(*(int(np.max(size)) for size in sizes)))


def _declare(name: str, function: Callable[..., Any], dtype: np.dtype) -> None:
    @intrinsic(name)
    def run(group: Group, *operands: Any) -> Any:
        group.launch.counters.flops += group.lanes.count
        return function(*(convert(operand, dtype) for operand in numeric.unified(*operands)))


for _name in ("exp", "log", "sqrt", "sin", "cos", "tanh"):
    _declare(f"cmath.{_name}", getattr(np, _name), np.dtype(np.complex128))
_declare("cmath.phase", np.angle, np.dtype(np.complex128))

_APPROXIMATED = ("exp", "log", "log2", "log10", "sin", "cos", "tan")  # by the GPU. Here they are exact.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_APPROXIMATED, "exp2", "sqrt", "tanh", "fabs", "fmin", "fmax")},
    **{name: getattr(np, name) for name in ("floor", "ceil")},
    "pow": power,
    "erf": numeric.erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
for _name, _function in _LIBDEVICE.items():
    _declare(f"cuda.libdevice.{_name}", _function, FLOAT64)
    _declare(f"cuda.libdevice.{_name}f", _function, FLOAT32)
for _name in (*_APPROXIMATED, "pow"):
    _declare(f"cuda.libdevice.fast_{_name}f", _LIBDEVICE[_name], FLOAT32)
