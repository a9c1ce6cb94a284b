"""Python's built-in functions, `math`, and the scalar functions of `numba.cuda`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.emulator.arithmetic import FLOAT64, INT64, convert, power, truth
from fractalnb.emulator.library.table import intrinsic
from fractalnb.emulator.loops import Range, Zip, length_of, make_range
from fractalnb.emulator.report import Unsupported
from fractalnb.emulator.values import NUMBERS, kind_of, spread

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Group


def elementwise(function: Callable[[float], float], fallback: Callable[[float], float]) -> Callable[[Any], Any]:
    """A function of `math` that NumPy lacks. `fallback` gives the IEEE result where Python would raise."""

    def one(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return fallback(x)

    def apply(values: Any) -> Any:
        results = np.fromiter(map(one, np.ravel(values).tolist()), FLOAT64, np.size(values))
        return results.reshape(np.shape(values)).astype(values.dtype)[()]

    return apply


erf = elementwise(math.erf, lambda x: math.nan)
erfc = elementwise(math.erfc, lambda x: math.nan)

_SAME_NAME = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt fabs floor ceil trunc degrees radians"
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_SAME_NAME.split(), "isnan", "isinf", "isfinite")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": erf,
    "erfc": erfc,
    "gamma": elementwise(math.gamma, lambda x: math.nan if x < 0 else math.copysign(math.inf, x)),
    "lgamma": elementwise(math.lgamma, lambda x: math.inf),
}
_BINARY: dict[str, Callable[..., Any]] = {
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "copysign": np.copysign,
    "fmod": np.fmod,
    "nextafter": np.nextafter,
    "pow": power,
}


def unified(*values: Any, floating: bool = False) -> list[Any]:
    for value in values:
        if not isinstance(value, NUMBERS):
            raise Unsupported(f"a number is needed here, not {kind_of(value)}")
    dtype = np.result_type(*values)
    return [convert(value, FLOAT64 if floating and dtype.kind in "biu" else dtype) for value in values]


def _counted(group: Group, result: Any, operations: int = 1) -> Any:
    if result.dtype.kind == "f":
        group.launch.counters.flops += operations * group.lanes.count
    return result


def _declare_math(name: str, function: Callable[..., Any], operands: int) -> None:
    def of_one(group: Group, x: Any) -> Any:
        return _counted(group, function(*unified(x, floating=True)))

    def of_two(group: Group, x: Any, y: Any) -> Any:
        if name == "pow" and getattr(y, "dtype", None) == np.int32:
            y = convert(y, unified(x, floating=True)[0].dtype)
        return _counted(group, function(*unified(x, y, floating=True)))

    aliases = [f"numpy.{function.__name__}"] if isinstance(function, np.ufunc) and name != "pow" else []
    intrinsic(f"math.{name}", *aliases)(of_one if operands == 1 else of_two)


for _name, _function in _UNARY.items():
    _declare_math(_name, _function, 1)
for _name, _function in _BINARY.items():
    _declare_math(_name, _function, 2)


@intrinsic("math.ldexp")
def load_exponent(group: Group, x: Any, exponent: Any) -> Any:
    return _counted(group, np.ldexp(unified(x, floating=True)[0], exponent))


@intrinsic("math.frexp")
def split_exponent(group: Group, x: Any) -> Any:
    return np.frexp(unified(x, floating=True)[0])


@intrinsic("math.modf")
def split_fraction(group: Group, x: Any) -> Any:
    return np.modf(unified(x, floating=True)[0])


def _candidates(values: tuple[Any, ...]) -> list[Any]:
    return unified(*(values[0] if len(values) == 1 and type(values[0]) is tuple else values))


# The GPU's minimum and maximum ignore NaN.
@intrinsic("min")
def smallest(group: Group, *values: Any) -> Any:
    return reduce(np.fmin, _candidates(values))


@intrinsic("max")
def largest(group: Group, *values: Any) -> Any:
    return reduce(np.fmax, _candidates(values))


@intrinsic("numpy.minimum")
def minimum(group: Group, x: Any, y: Any) -> Any:
    return np.minimum(*unified(x, y))


@intrinsic("numpy.maximum")
def maximum(group: Group, x: Any, y: Any) -> Any:
    return np.maximum(*unified(x, y))


@intrinsic("abs", "numpy.abs", "numpy.absolute")
def absolute(group: Group, x: Any) -> Any:
    return np.abs(*unified(x))


@intrinsic("round")
def rounded(group: Group, x: Any, digits: Any = None) -> Any:
    (x,) = unified(x)
    return convert(np.rint(x), INT64) if digits is None else np.round(x, int(digits))


@intrinsic("pow")
def raised(group: Group, x: Any, y: Any) -> Any:
    base, exponent = unified(x, y)
    dtype = x.dtype if x.dtype.kind == "f" and y.dtype.kind != "f" else base.dtype
    dtype = INT64 if dtype.kind in "bi" else dtype
    return _counted(group, power(convert(base, dtype), convert(exponent, dtype)))


@intrinsic("divmod")
def quotient_and_remainder(group: Group, x: Any, y: Any) -> Any:
    return np.divmod(*unified(x, y))


@intrinsic("complex")
def complex_number(group: Group, real: Any, imaginary: Any = 0.0) -> Any:
    real, imaginary = unified(real, imaginary, floating=True)
    return real + imaginary * 1j


@intrinsic("cuda.fma")
def fused(group: Group, a: Any, b: Any, c: Any) -> Any:
    a, b, c = unified(a, b, c, floating=True)
    return _counted(group, convert(a.astype(np.longdouble) * b + c, a.dtype), 2)


@intrinsic("cuda.cbrt")
def cube_root(group: Group, x: Any) -> Any:
    return _counted(group, np.cbrt(*unified(x, floating=True)))


@intrinsic("cuda.selp")
def select(group: Group, predicate: Any, a: Any, b: Any) -> Any:
    return np.where(truth(predicate), *unified(a, b))[()]


def _declare_bits(name: str, function: Callable[[str], int]) -> None:
    """`function` takes an integer's binary digits."""

    @intrinsic(name)
    def run(group: Group, x: Any) -> Any:
        values = np.ascontiguousarray(spread(x, group.lanes))
        if values.dtype.kind not in "iu":
            raise Unsupported(f"{name} takes an integer, not {kind_of(x)}")
        unsigned = values.view(f"u{values.itemsize}")
        results = [function(f"{value:0{8 * values.itemsize}b}") for value in unsigned.tolist()]
        return np.array(results, unsigned.dtype).view(values.dtype)


_declare_bits("cuda.popc", lambda digits: digits.count("1"))
_declare_bits("cuda.clz", lambda digits: len(digits) - len(digits.lstrip("0")))
_declare_bits("cuda.ffs", lambda digits: digits[::-1].find("1") + 1)
_declare_bits("cuda.brev", lambda digits: int(digits[::-1], 2))


@intrinsic("range")
def counted_range(group: Group, *bounds: Any) -> Range:
    return make_range(*bounds)


@intrinsic("len")
def length(group: Group, source: Any) -> Any:
    return convert(np.maximum(length_of(source), 0), INT64)


@intrinsic("zip")
def zipped(group: Group, first: Any, *rest: Any) -> Zip:
    return Zip((first, *rest))


@intrinsic("enumerate")
def enumerated(group: Group, source: Any, start: Any = 0) -> Zip:
    return Zip((Range(start, 1, length_of(source), INT64), source))


@intrinsic("numba.literal_unroll")
def unrolled(group: Group, items: Any) -> Any:
    return items


@intrinsic("print")
def printed(group: Group, *values: Any) -> None:
    columns = [
        [value] * group.lanes.count if isinstance(value, str) else spread(value, group.lanes).tolist()
        for value in values
    ]
    for thread in range(group.lanes.count):
        print(*(f"{column[thread]:f}" if isinstance(column[thread], float) else column[thread] for column in columns))
