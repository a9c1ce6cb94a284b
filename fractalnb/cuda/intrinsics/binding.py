"""All that touches numba-cuda: the types of fragments and pointers, registering intrinsics, and compiling."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import lower_builtin, lower_cast, models, register_model
from numba.cuda.typing.templates import AbstractTemplate, infer_global, signature

from fractalnb.cuda.intrinsics.emitter import LONG, WORD, Emitter, grid, llvm_type
from fractalnb.cuda.intrinsics.kinds import BOOL, HALF_TYPES, Expansion, Kind, Misuse, require
from fractalnb.cuda.intrinsics.memory import SharedArray
from fractalnb.ir.launch import Kernel
from fractalnb.isa.targets import Target, find_target

if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped it, and numba-cuda looks it up on its first compile
    np.row_stack = np.vstack  # type: ignore[attr-defined]  # noqa: NPY201

MISUSE_MARK = "misuse of "
_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target")

Definition = Callable[..., Expansion]


class Fragment(types.Type):
    """A small array in registers. One that is `packed` stays so until it is used, in half as many of them."""

    def __init__(self, kind: Kind) -> None:
        self.kind, self.packed, self.per_word = replace(kind, packed=None, per_word=2), kind.packed, kind.per_word
        steps = "" if kind.steps == (None, None) else f", steps={kind.steps}"
        held = f"{kind.per_word} {kind.packed}" if kind.packed else kind.dtype.name
        super().__init__(f"Fragment({held}, {kind.shape}{steps})")

    def unify(self, context: Any, other: Any) -> Fragment | None:
        """Where control flow joins, a variable keeps the steps that both sides agree on."""
        mine = self.kind
        if not isinstance(other, Fragment) or (other.kind.dtype, other.kind.shape) != (mine.dtype, mine.shape):
            return None
        down, across = (a if a == b else None for a, b in zip(mine.steps, other.kind.steps, strict=True))
        return Fragment(Kind(mine.dtype, mine.shape, (down, across)))


class Pointer(types.Type):
    """The address of a buffer in global memory."""

    def __init__(self, dtype: np.dtype) -> None:
        self.kind = Kind(dtype, category="global")
        super().__init__(f"Pointer({dtype.name})")


@register_model(Fragment)
class _FragmentModel(models.PrimitiveModel):
    def __init__(self, manager: Any, fragment: Fragment) -> None:
        rows, columns = fragment.kind.shape
        element = WORD if fragment.packed else llvm_type(fragment.kind.dtype)
        count = rows * columns // (fragment.per_word if fragment.packed else 1)
        super().__init__(manager, fragment, ir.ArrayType(element, count))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, LONG)


@lower_cast(Fragment, Fragment)
def _forget(context: Any, builder: Any, old: Fragment, new: Fragment, value: ir.Value) -> ir.Value:
    if old.packed == new.packed:
        return value
    return _pack(builder, new.kind, _unpack(context, _emitter(builder), old, value))


def _scalar_type(dtype: np.dtype) -> Any:
    return types.boolean if dtype == BOOL else getattr(types, dtype.name)


def _dtype(scalar: Any) -> np.dtype:
    known = isinstance(scalar, types.Boolean | types.Integer | types.Float) and scalar.name not in HALF_TYPES
    require(known, f"{scalar} is not a type that it takes")
    return np.dtype(scalar.name)


def _kind(given: Any) -> Kind:
    if isinstance(given, Fragment | Pointer):
        return given.kind
    if isinstance(given, types.StringLiteral):
        return Kind(BOOL, category="text", literal=given.literal_value)
    if isinstance(given, types.IntegerLiteral | types.BooleanLiteral):
        return Kind(_dtype(given.literal_type), literal=given.literal_value)
    if isinstance(given, types.NumberClass):
        return Kind(_dtype(given.instance_type), category="dtype")
    if isinstance(given, types.Array):
        require(given.layout == "C", "a shared array must be contiguous")
        return Kind(_dtype(given.dtype), category="shared", axes=given.ndim)
    return Kind(_dtype(given))


def _unpack(context: Any, emit: Emitter, given: Any, value: ir.Value) -> Any:
    builder = emit.builder
    if isinstance(given, types.Array):
        array = context.make_array(given)(context, builder, value)
        return SharedArray(array.data, builder.extract_value(array.strides, 0))
    if not isinstance(given, Fragment):
        return grid([value])
    if hasattr(value, "fragment_grid") and not given.packed:
        return value.fragment_grid
    elements = [builder.extract_value(value, index) for index in range(value.type.count)]
    if given.packed:
        elements = [each for word in elements for each in emit.widen_pair(word, given.packed)[: given.per_word]]
    return grid(elements, given.kind.shape)


def _emitter(builder: ir.IRBuilder) -> Emitter:
    return Emitter(builder, _target.get(find_target("sm_75")))


def _pack(builder: ir.IRBuilder, kind: Kind, values: np.ndarray) -> ir.Value:
    if not kind.shape:
        return values[0, 0]
    values = values if kind.packed else np.broadcast_to(values, kind.shape)
    array = ir.ArrayType(WORD if kind.packed else llvm_type(kind.dtype), values.size)(ir.Undefined)
    for index, element in enumerate(values.flat):
        array = builder.insert_value(array, element, index)
    array.fragment_grid = values  # spares the next intrinsic from taking it apart again
    return array


class _ScalarOperator:
    """Numba's own typing of an operator on numbers, remembered. It tries dozens of overloads, several times a use."""

    def __init__(self, key: Any) -> None:
        self._key = key
        self._calls: dict[tuple[Any, ...], Any] = {}
        self._asking = False  # Numba compiles in one thread at a time
        self.implementations: dict[tuple[Any, ...], Any] = {}

    def call(self, context: Any, arguments: tuple[Any, ...]) -> Any:
        scalars = all(isinstance(given, types.Number | types.Boolean) for given in arguments)
        if self._asking or not scalars or _target.get(None) is None:
            return None
        if arguments not in self._calls:
            function, self._asking = context.resolve_value_type(self._key), True
            try:
                call = self._calls[arguments] = function.get_call_type(context, arguments, {})
            finally:
                self._asking = False
            self.implementations[call.args] = function.get_impl_key(call)
        return self._calls[arguments]


def _register(
    key: Any, name: str, definition: Definition, applies: Callable[[Sequence[Any]], bool], arity: int | None = None
) -> None:
    arity = len(inspect.signature(definition).parameters) if arity is None else arity
    scalar = _ScalarOperator(key)

    @functools.cache
    def expand(arguments: tuple[Any, ...]) -> Expansion:
        require(len(arguments) == arity, f"it takes {arity} arguments, but got {len(arguments)}")
        return definition(*map(_kind, arguments))

    def generic(self: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not applies(arguments):
            return scalar.call(self.context, tuple(arguments))
        try:
            require(not keywords, "its arguments are positional")
            kind, _ = expand(tuple(arguments))
        except Misuse as error:
            raise TypingError(f"{MISUSE_MARK}{name}: {error}") from None
        result = types.none if kind is None else Fragment(kind) if kind.shape else _scalar_type(kind.dtype)
        return signature(result, *arguments)

    def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Sequence[ir.Value]) -> ir.Value:
        (kind, body), emit = expand(tuple(call.args)), _emitter(builder)
        grids = [_unpack(context, emit, given, value) for given, value in zip(call.args, values, strict=True)]
        try:
            result = body(emit, *grids)
        except Misuse as error:
            raise TypingError(f"{MISUSE_MARK}{name}: {error}") from None
        return context.get_dummy_value() if kind is None else _pack(builder, kind, result)

    members = {
        "key": key,
        "generic": generic,
        "get_impl_key": lambda self, call: scalar.implementations.get(call.args, lower),
        "prefer_literal": True,
        "metadata": {"target": "cuda"},  # so that it is tried before Numba's many generic overloads of an operator
    }
    infer_global(key, types.Function(type("Intrinsic", (AbstractTemplate,), members)))
    lower_builtin(lower, types.VarArg(types.Any))(lower)


def intrinsic(definition: Definition, arity: int | None = None) -> Definition:
    """Make `definition` callable in kernels. It needs an `arity` if its signature does not say how many it takes."""
    name = f"{definition.__module__.rpartition('.')[2]}.{definition.__name__}"
    _register(definition, name, definition, lambda arguments: True, arity)
    return definition


def implement(function: Callable[..., Any], definition: Definition) -> None:
    """Make a function that also has a meaning in Python callable in kernels."""
    _register(function, function.__name__, definition, lambda arguments: True)


def fragment_operator(function: Callable[..., Any], definition: Definition) -> None:
    """Give a function of the module `operator` a meaning wherever an operand is a fragment."""
    name = f"the operator {function.__name__}"
    _register(function, name, definition, lambda arguments: any(isinstance(given, Fragment) for given in arguments))


def compile_function(function: Callable[..., None], kernel: Kernel) -> str:
    """The PTX that Numba makes of `function`, which is the one that `kernel` defines."""
    target = find_target(kernel.target)
    parameters = tuple(
        Pointer(np.dtype(parameter.dtype)) if parameter.pointer else _scalar_type(np.dtype(parameter.dtype))
        for parameter in kernel.parameters
    )
    token = _target.set(target)
    try:
        bounds = kernel.threads, kernel.blocks_per_processor
        text, _ = cuda.compile_ptx(function, parameters, cc=target.capability, launch_bounds=bounds, debug=False)
    finally:
        _target.reset(token)
    return str(text)
