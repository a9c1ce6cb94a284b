"""Python's operators and NumPy's methods on traced values, and clear errors for those that need a concrete value.

They are attached here because they are built from operations, which are in turn built on the classes.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fractalnb.data.fractal import FractalTensor
from fractalnb.ir.pointwise import POINTWISE
from fractalnb.lang import complex_numbers, cumulative, elementwise, indexing, padding, reductions, shapes, updates
from fractalnb.lang.context import program_error
from fractalnb.lang.elementwise import pointwise
from fractalnb.lang.parallel import forall
from fractalnb.lang.values import TracedList, TracedTensor, Tracer, known_integer, lift, type_name

_ARITHMETIC = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "and": ("and", "&"),
    "or": ("or", "|"),
    "xor": ("xor", "^"),
    "lshift": ("left_shift", "<<"),
    "rshift": ("right_shift", ">>"),
}
_COMPARISONS = {
    "eq": ("equal", "=="),
    "ne": ("not_equal", "!="),
    "lt": ("less", "<"),
    "le": ("less_equal", "<="),
    "gt": ("greater", ">"),
    "ge": ("greater_equal", ">="),
}
_UNARY = {"neg": ("negative", "-"), "abs": ("abs", "abs"), "invert": ("invert", "~")}
_REDUCTIONS = ("sum", "prod", "mean", "var", "max", "min", "argmax", "argmin", "any", "all")
_UFUNC_NAMES = {"absolute": "abs", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_TORCH_OPERATORS = {"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"}
_UFUNCS: dict[str, Callable[..., Any]] = {
    "matmul": elementwise.matmul,
    "power": elementwise.power,
    "floor": elementwise.floor,
    "conjugate": complex_numbers.conj,
    "ceil": elementwise.ceil,
    "isfinite": elementwise.isfinite,
}


def _operator(name: str, symbol: str) -> Callable[..., Any]:
    return lambda *operands: pointwise(name, *operands, what=symbol)


def _reflected(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


def _ufunc(self: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
    """NumPy comes here for `array * value` and `np.tanh(value)`."""
    name = _UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__)
    if "out" in keywords:
        raise program_error("a NumPy array cannot be updated in place with a traced value; write a = a + x for a += x")
    if method != "__call__" or keywords or (name not in POINTWISE and name not in _UFUNCS):
        raise program_error(f"np.{ufunc.__name__} cannot take a traced value; use the operations of fractalnb")
    return _UFUNCS[name](*inputs) if name in _UFUNCS else pointwise(name, *inputs, what=f"np.{ufunc.__name__}")


def _numpy_function(self: Tracer, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    if function in (np.shape, np.ndim) and isinstance(self, TracedTensor):
        return getattr(self, function.__name__)
    raise program_error(f"np.{function.__name__} cannot take a traced value; use the operations of fractalnb")


def _torch_function(kind: type, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
    """PyTorch comes here for `tensor * value`, `tensor[value]` and `torch.tanh(value)`."""
    name = getattr(function, "__name__", "function").strip("_")
    method = getattr(TracedTensor, f"__{_TORCH_OPERATORS.get(name, name)}__", None)
    if method is None or keywords or len(arguments) != 2:
        raise program_error(f"PyTorch's {name} cannot take a traced value; use the operations of fractalnb")
    return method(lift(arguments[0]), arguments[1])


def _truth(self: Tracer) -> bool:
    if self.constant is not None and self.constant.size == 1:
        return bool(self.constant)
    if self.type.depth and self.type.lengths[0] is not None:
        return self.type.lengths[0] > 0
    raise program_error(
        f"Python cannot branch on a computed value ({type_name(self)})",
        "Choose with ft.where(condition, a, b). For and, or, not, max and min, use &, |, ~, ft.maximum and ft.minimum.",
    )


def _number(kind: Callable[[Any], Any]) -> Callable[[Tracer], Any]:
    def concrete(self: Tracer) -> Any:
        if self.constant is not None and not self.constant.shape:
            return kind(self.constant.item())
        raise program_error(
            f"Python needs a concrete number here, but this {type_name(self)} is computed when the program runs",
            "Use ft.range for range, .astype for int and float, and the operations of fractalnb for those of math.",
            "To index a NumPy array, write ft.asarray(array)[i]. A keyword-only parameter is a compile-time constant.",
        )

    return concrete


def _index(self: Tracer) -> int:
    number = known_integer(self)
    return _number(int)(self) if self.constant is None else number if number is not None else _not_an_integer(self)


def _not_an_integer(self: Tracer) -> NoReturn:
    # NumPy tries an index as an integer first, and as an array after a TypeError.
    raise TypeError(f"{type_name(self)} is not an integer")


def _array(self: Tracer, dtype: Any = None, copy: Any = None) -> np.ndarray:
    if self.constant is not None:
        return np.array(self.constant, dtype or self.dtype)
    raise program_error(
        f"NumPy cannot read this {type_name(self)}, which is computed when the program runs",
        "To index a NumPy array with it, write ft.asarray(array)[i]. To make a list of a tensor, use ft.unstack.",
    )


def _length(self: Tracer) -> int:
    sizes = self.type.lengths + self.type.shape
    if not sizes:
        raise program_error(f"a number ({type_name(self)}) has no length, and cannot be unpacked or looped over")
    if sizes[0] is None:
        raise program_error(
            f"Python cannot take the len of this {type_name(self)} or loop over it: lengths are not compiled in",
            "Use ft.length(xs) for len, and ft.map, ft.scan or ft.fold for a loop.",
        )
    return sizes[0]


def _iterate(self: Any) -> Iterator[Any]:
    return (self[index] for index in range(_length(self)))


def _assign(self: Tracer, key: Any, value: Any) -> NoReturn:
    raise program_error(
        "a value of a program cannot be changed in place",
        "Build a new one with x.at[i].set(value), ft.where or ft.concat.",
    )


def _list_attribute(self: TracedList, name: str) -> NoReturn:
    if name in ("values", "offsets", "_array", "_view", "_library"):
        raise program_error(
            "a list has no buffer or offsets inside a program",
            "Use the patterns: ft.length, ft.map, ft.flatten, ft.stack.",
        )
    raise AttributeError(f"a traced list has no attribute {name!r}; it has .depth, .leaf_shape and .dtype")


def _tensor_attribute(self: TracedTensor, name: str) -> NoReturn:
    public = importlib.import_module("fractalnb").__all__
    advice = f"Write ft.{name}(x)" if name in public else "docs/tensors.md lists the operations that it has"
    raise AttributeError(f"a tensor in a program has no attribute {name!r}. {advice}.")


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def _squeeze(self: TracedTensor, axis: Any = None) -> Any:
    axes = [at for at, size in enumerate(self.shape) if size == 1] if axis is None else shapes.as_axes(axis, self)
    return shapes.reshape(self, [size for at, size in enumerate(self.shape) if at not in axes])


def _swap_axes(self: TracedTensor, first: int, second: int) -> Any:
    first, second = shapes.as_axis(first, self.ndim, self), shapes.as_axis(second, self.ndim, self)
    return shapes.permute(self, [{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])


def install() -> None:
    # Lists get the operators too, so that `xs + 1` is answered by an error that points to ft.map.
    shared: dict[str, Any] = {
        "__array_ufunc__": _ufunc,
        "__array_function__": _numpy_function,
        "__torch_function__": classmethod(_torch_function),
        "__array__": _array,
        "__bool__": _truth,
        "__int__": _number(int),
        "__float__": _number(float),
        "__index__": _index,
        "__len__": _length,
        "__iter__": _iterate,
        "__setitem__": _assign,
        "__round__": elementwise.round,
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "_to_pairs": complex_numbers.to_pairs,
        "_from_pairs": complex_numbers.from_pairs,
        "__pos__": lambda self: shapes.as_tensor(self, "+"),
    }
    binary = {name: _operator(*entry) for name, entry in _ARITHMETIC.items()}
    for name, function in {**binary, "pow": elementwise.power, "matmul": elementwise.matmul}.items():
        shared[f"__{name}__"], shared[f"__r{name}__"] = function, _reflected(function)
    for name, entry in {**_COMPARISONS, **_UNARY}.items():
        shared[f"__{name}__"] = _operator(*entry)
    tensors: dict[str, Any] = {
        "__getitem__": indexing.index_tensor,
        "__getattr__": _tensor_attribute,
        "T": property(shapes.permute),
        "mT": property(lambda self: _swap_axes(self, -1, -2)),
        "size": property(lambda self: math.prod(self.shape)),
        "item": _number(lambda number: number),
        "astype": shapes.astype,
        "reshape": lambda self, *shape: shapes.reshape(self, _one_or_many(shape)),
        "transpose": lambda self, *axes: shapes.permute(self, _one_or_many(axes) if axes else None),
        "swapaxes": _swap_axes,
        "squeeze": _squeeze,
        "ravel": lambda self: shapes.reshape(self, -1),
        "flatten": lambda self: shapes.reshape(self, -1),
        "clip": elementwise.clip,
        "cumsum": cumulative.cumsum,
        "cumprod": cumulative.cumprod,
        "real": property(complex_numbers.real),
        "imag": property(complex_numbers.imag),
        "conj": complex_numbers.conj,
        "conjugate": complex_numbers.conj,
        "round": elementwise.round,
        **{name: getattr(reductions, name) for name in _REDUCTIONS},
    }
    lists: dict[str, Any] = {
        "__getitem__": indexing.index_list,
        "__getattr__": _list_attribute,
        "get": padding.get,
        "astype": lambda self, dtype: forall(lambda leaf: shapes.astype(leaf, dtype), self),
    }
    FractalTensor.at = TracedTensor.at = property(updates.At)  # type: ignore[attr-defined]
    for owner, members in ((Tracer, shared), (TracedTensor, tensors), (TracedList, lists)):
        for name, member in members.items():
            setattr(owner, name, member)
