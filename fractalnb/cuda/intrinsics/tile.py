"""Operations on whole register fragments. Each function here types a call and says how to expand it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fractalnb.cuda.intrinsics import memory
from fractalnb.cuda.intrinsics.arithmetic import OPERATIONS
from fractalnb.cuda.intrinsics.binding import Definition, fragment_operator, intrinsic
from fractalnb.cuda.intrinsics.emitter import WORD, Emitter, each, grid
from fractalnb.cuda.intrinsics.kinds import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALF_TYPES,
    INT32,
    INT64,
    Expansion,
    Kind,
    common_dtype,
    common_shape,
    derived,
    half_type,
    literal,
    number,
    require,
)
from fractalnb.isa import instructions

# Shapes


def _positions(axis: int, count: Kind, run: Kind, stride: Kind) -> Expansion:
    length, period = literal(count, "COUNT", 1), literal(run, "RUN", 1)
    values = tuple(index // period * literal(stride, "STRIDE", -(1 << 31)) + index % period for index in range(length))
    shape = (length, 1) if axis == 0 else (1, length)
    exact = Kind(INT32, shape, (values, None) if axis == 0 else (None, values))
    return derived(INT32, shape, [exact], [1]), lambda emit, *_: grid([WORD(value) for value in values], shape)


@intrinsic
def down(count: Kind, run: Kind, stride: Kind) -> Expansion:
    return _positions(0, count, run, stride)


@intrinsic
def across(count: Kind, run: Kind, stride: Kind) -> Expansion:
    return _positions(1, count, run, stride)


@intrinsic
def full(rows: Kind, columns: Kind, x: Kind) -> Expansion:
    x, shape = number(x), (literal(rows, "ROWS", 1), literal(columns, "COLUMNS", 1))
    require(common_shape([x, Kind(x.dtype, shape)]) == shape, f"{x} does not broadcast to {list(shape)}")
    return derived(x.dtype, shape, [x], [1]), lambda emit, _rows, _columns, values: emit.read(x, values, x.dtype)


@intrinsic
def bits(word: Kind, rows: Kind, columns: Kind) -> Expansion:
    shape = literal(rows, "ROWS", 1), literal(columns, "COLUMNS", 1)
    require((word.dtype, word.shape) == (INT32, ()) and shape[0] * shape[1] <= 32, f"{word} has no {shape} bits")

    def expand(emit: Emitter, words: np.ndarray, *_: Any) -> np.ndarray:
        masked = (emit.builder.and_(words[0, 0], WORD(1 << bit)) for bit in range(shape[0] * shape[1]))
        return grid([emit.builder.icmp_unsigned("!=", each, WORD(0)) for each in masked], shape)

    return Kind(BOOL, shape), expand


@intrinsic
def part(x: Kind, first: Kind, count: Kind) -> Expansion:
    start = literal(first, "FIRST")
    stop = start + literal(count, "COUNT", 1)
    require(x.shape and stop <= x.shape[1], f"{x} has no columns {start} to {stop - 1}")
    rows, columns = x.steps
    if columns is not None:
        columns = tuple(step - columns[start] for step in columns[start:stop])
    return Kind(x.dtype, (x.shape[0], stop - start), (rows, columns)), lambda emit, values, *_: values[:, start:stop]


@intrinsic
def row(x: Kind, number: Kind) -> Expansion:
    place = literal(number, "NUMBER")
    require(x.shape and place < x.shape[0], f"{x} has no row {place}")
    return Kind(x.dtype, (1, x.shape[1]) if x.shape[1] > 1 else ()), lambda emit, values, _: values[place : place + 1]


@intrinsic
def transpose(x: Kind) -> Expansion:
    require(x.shape, f"expected a fragment, but got {x}")
    return Kind(x.dtype, x.shape[::-1]), lambda emit, values: values.T


# Values


@intrinsic
def cast(x: Kind, dtype: Kind) -> Expansion:
    x = number(x)
    require(dtype.category == "dtype", f"expected a type such as int64, but got {dtype}")
    return derived(dtype.dtype, x.shape, [x], [1]), lambda emit, values, _: emit.read(x, values, dtype.dtype)


@intrinsic
def round_to(x: Kind, half: Kind) -> Expansion:
    x, name = number(x), half_type(half)
    require(x.dtype.kind == "f", f"it takes floats, but got {x}")

    def expand(emit: Emitter, values: np.ndarray, _: Any) -> np.ndarray:
        floats = emit.read(x, values, x.dtype)
        if x.dtype != FLOAT32 or x.grid[1] % 2 or not emit.has(instructions.ROUND_PAIR[name]):
            return each(lambda value: emit.widen_pair(emit.round_half(value, name), name)[0], floats)
        # The instruction that rounds two is several times quicker than that for one.
        words = (emit.round_pair(low, high, name) for low, high in floats.reshape(-1, 2))
        return grid([half for word in words for half in emit.widen_pair(word, name)], x.grid)

    return Kind(FLOAT32, x.shape), expand


@intrinsic
def bits_of(x: Kind) -> Expansion:
    x = number(x)
    require(x.dtype in (FLOAT32, FLOAT64), f"it takes floats, but got {x}")

    def expand(emit: Emitter, values: np.ndarray) -> np.ndarray:
        word = ir.IntType(8 * x.dtype.itemsize)
        return each(lambda value: emit.builder.bitcast(value, word), emit.read(x, values, x.dtype))

    return Kind(INT32 if x.dtype == FLOAT32 else INT64, x.shape), expand


@intrinsic
def where(condition: Kind, x: Kind, y: Kind) -> Expansion:
    kinds = [number(condition), number(x), number(y)]
    dtype = common_dtype(kinds[1:])

    def expand(emit: Emitter, *grids: np.ndarray) -> np.ndarray:
        return each(emit.builder.select, *map(emit.read, kinds, grids, (BOOL, dtype, dtype)))

    return derived(dtype, common_shape(kinds), kinds), expand


def _weights(name: str, kinds: Sequence[Kind]) -> Sequence[int]:
    """The weight of each operand, if the operation is linear in them."""
    factors = [kind.literal if isinstance(kind.literal, int) else None for kind in kinds]
    if name == "multiply" and factors[0] is not None:
        return 0, factors[0]
    if name == "multiply" and factors[1] is not None:
        return factors[1], 0
    if name == "left_shift" and factors[1] is not None and 0 <= factors[1] < 32:
        return 1 << factors[1], 0
    return {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}.get(name, ())


def _apply(name: str, *given: Kind) -> Expansion:
    operation, kinds = OPERATIONS[name], [number(kind) for kind in given]
    dtype = common_dtype(kinds)
    require(dtype == FLOAT32 if operation.takes == "F" else dtype.kind in operation.takes, f"it does not take {dtype}")

    def expand(emit: Emitter, *grids: np.ndarray) -> np.ndarray:
        operands = [emit.read(kind, values, dtype) for kind, values in zip(kinds, grids, strict=True)]
        return each(functools.partial(operation.emit, emit, dtype), *operands)

    return derived(BOOL if operation.predicate else dtype, common_shape(kinds), kinds, _weights(name, kinds)), expand


@intrinsic
def reduce(x: Kind, axis: Kind, name: Kind) -> Expansion:
    along = literal(axis, "AXIS")
    require(x.shape and along < 2, f"{x} has no axis {along}")
    require(name.literal in ("add", "maximum", "minimum"), f"expected 'add', 'maximum' or 'minimum', but got {name}")
    lines = x.shape[1 - along]

    def expand(emit: Emitter, values: np.ndarray, *_: Any) -> np.ndarray:
        combine = functools.partial(OPERATIONS[name.literal].emit, emit, x.dtype)

        def total(terms: Sequence[Any]) -> Any:
            # A chain fuses with the products that feed it, and several short ones overlap.
            if len(terms) <= 8:
                return functools.reduce(combine, terms)
            return combine(total(terms[: len(terms) // 2]), total(terms[len(terms) // 2 :]))

        totals = [total(list(line)) for line in (values if along else values.T)]
        return grid(totals, (lines, 1) if along else (1, lines))

    return Kind(x.dtype, () if lines == 1 else (lines, 1) if along else (1, lines)), expand


def _definition(name: str, strict: bool = False) -> Definition:
    def unary(x: Kind) -> Expansion:
        return _apply(name, x)

    def binary(x: Kind, y: Kind) -> Expansion:
        require(not (strict and x.shape and y.shape and x.dtype != y.dtype), f"{x} and {y} differ in dtype")
        return _apply(name, x, y)

    definition: Definition = unary if OPERATIONS[name].arity == 1 else binary
    definition.__name__ = definition.__qualname__ = name
    return definition


def _function(name: str) -> Definition:
    return intrinsic(_definition(name))


maximum, minimum, abs, divide, power = map(_function, ("maximum", "minimum", "abs", "divide", "power"))
left_shift, right_shift, multiply_high = map(_function, ("left_shift", "right_shift", "multiply_high"))
expm1, rint, arctan2 = map(_function, ("expm1", "rint", "arctan2"))
floor_divide, remainder, floor, sqrt = map(_function, ("floor_divide", "remainder", "floor", "sqrt"))
exp, log, log1p, sin, cos, tanh, erf, erfc = map(
    _function, ("exp", "log", "log1p", "sin", "cos", "tanh", "erf", "erfc")
)
count_bits = _function("count_bits")
quick_exp, quick_reciprocal, quick_tanh = map(_function, ("quick_exp", "quick_reciprocal", "quick_tanh"))
log1p_of_fraction = _function("log1p_of_fraction")

_OPERATORS: dict[str, tuple[Any, ...]] = {
    "add": (operator.add, operator.iadd),
    "subtract": (operator.sub, operator.isub),
    "multiply": (operator.mul, operator.imul),
    "floor_divide": (operator.floordiv, operator.ifloordiv),
    "remainder": (operator.mod, operator.imod),
    "and": (operator.and_, operator.iand),
    "or": (operator.or_, operator.ior),
    "xor": (operator.xor, operator.ixor),
    "left_shift": (operator.lshift, operator.ilshift),
    "right_shift": (operator.rshift, operator.irshift),
    "invert": (operator.invert,),
    "negative": (operator.neg,),
    "==": (operator.eq,),
    "!=": (operator.ne,),
    "<": (operator.lt,),
    "<=": (operator.le,),
    ">": (operator.gt,),
    ">=": (operator.ge,),
}
for _name, _functions in _OPERATORS.items():
    for _operator in _functions:
        fragment_operator(_operator, _definition(_name, strict=True))

# Memory


def _check_access(buffer: Kind, index: Kind, shape: tuple[int, ...], width: Kind) -> int:
    require(buffer.category in ("global", "shared"), f"expected a pointer or a shared array, but got {buffer}")
    require(index.category == "value" and index.dtype.kind in "iu", f"an index must be an integer, but got {index}")
    count, columns = literal(width, "WIDTH", 1), shape[1] if shape else 1
    fits = count.bit_count() == 1 and count * buffer.dtype.itemsize <= 16
    require(fits, f"a run of {count} {buffer.dtype.name} is not a vector of 1, 2, 4, 8 or 16 bytes")
    require(columns % count == 0, f"{columns} columns do not divide into runs of {count}")
    return count


@intrinsic
def load(buffer: Kind, index: Kind, mask: Kind, width: Kind) -> Expansion:
    return _load(buffer, index, mask, width, ahead=False)


@intrinsic
def fetch(buffer: Kind, index: Kind, mask: Kind, width: Kind) -> Expansion:
    return _load(buffer, index, mask, width, ahead=True)


def _load(buffer: Kind, index: Kind, mask: Kind, width: Kind, ahead: bool) -> Expansion:
    mask = number(mask)
    shape = common_shape([index, mask])
    count = _check_access(buffer, index, shape, width)
    packed = buffer.dtype.name if buffer.dtype.name in HALF_TYPES and (count > 1 or (ahead and shape)) else None
    result = Kind(memory.value_dtype(buffer.dtype), shape, packed=packed, per_word=min(count, 2) if packed else 2)

    def expand(emit: Emitter, start: Any, indices: np.ndarray, masks: np.ndarray, _: Any) -> np.ndarray:
        addresses = memory.Addresses(emit, buffer, start, index, indices)
        masks = np.broadcast_to(emit.read(mask, masks, BOOL), result.grid)
        runs: dict[tuple[int, int, int], list[Any]] = {}  # a broadcast index is read once
        values = []
        for row, column in _runs(result, count):
            register, offset = addresses.split(row, column)
            key = id(register), offset.constant, id(masks[row, column])
            if key not in runs:
                runs[key] = memory.load_run(emit, buffer, (register, offset), masks[row, column], count, bool(packed))
            values += runs[key]
        return grid(values, (result.grid[0], -1))

    return result, expand


@intrinsic
def store(buffer: Kind, index: Kind, x: Kind, mask: Kind, width: Kind) -> Expansion:
    x, mask = number(x), number(mask)
    count = _check_access(buffer, index, index.shape, width)
    require(
        (common_shape([index, x, mask]) or (1, 1)) == index.grid, f"{x} or {mask} is larger than the index, {index}"
    )
    # Going through float32 would round a float64 twice.
    dtype = FLOAT64 if buffer.dtype.name in HALF_TYPES and x.dtype == FLOAT64 else memory.value_dtype(buffer.dtype)

    def expand(emit: Emitter, start: Any, indices: np.ndarray, values: np.ndarray, masks: np.ndarray, _: Any) -> None:
        addresses = memory.Addresses(emit, buffer, start, index, indices)
        values = np.broadcast_to(emit.read(x, values, dtype), index.grid)
        masks = np.broadcast_to(emit.read(mask, masks, BOOL), index.grid)
        for row, column in _runs(index, count):
            run = list(values[row, column : column + count])
            memory.store_run(emit, buffer, addresses.split(row, column), run, masks[row, column])

    return None, expand


def _runs(kind: Kind, width: int) -> list[tuple[int, int]]:
    rows, columns = kind.grid
    return [(row, column) for row in range(rows) for column in range(0, columns, width)]


@intrinsic
def address(pointer: Kind, index: Kind) -> Expansion:
    require(pointer.category == "global", f"expected a pointer, but got {pointer}")
    require(index.category == "value" and index.dtype.kind in "iu", f"an index must be an integer, but got {index}")

    def expand(emit: Emitter, start: Any, indices: np.ndarray) -> np.ndarray:
        addresses = memory.Addresses(emit, pointer, start, index, indices)
        return grid([addresses.whole(*place) for place in _runs(index, 1)], index.grid)

    return Kind(INT64, index.shape), expand


@intrinsic
def fma(total: Kind, a_tile: Kind, b_tile: Kind, rows: Kind, columns: Kind, depth: Kind, width: Kind) -> Expansion:
    count, run = literal(depth, "DEPTH", 1), literal(width, "WIDTH", 1)
    require(run in (1, 4), f"WIDTH must be 1 or 4, but is {run}")
    require(total.shape and total.dtype.kind == "f", f"the total must be a fragment of floats, but is {total}")
    for shared in a_tile, b_tile:
        fits = (shared.category, shared.axes, shared.dtype) == ("shared", 2, total.dtype)
        require(fits, f"a tile must be a two-dimensional shared array of {total.dtype}, but got {shared}")
    fits = (rows.grid, columns.grid) == ((total.shape[0], 1), (1, total.shape[1]))
    require(fits and {rows.dtype.kind, columns.dtype.kind} <= set("iu"), f"{rows} and {columns} do not index {total}")
    require(count % run == 0 and total.shape[1] % run == 0, "DEPTH and the number of columns must be multiples of 4")

    def expand(emit: Emitter, sums: np.ndarray, a: Any, b: Any, down: Any, across: Any, *_: Any) -> np.ndarray:
        return memory.multiply_tiles(emit, sums, (a, b), (rows, columns), (down, across), count, run)

    return total, expand


@intrinsic
def invert(array: Kind, start: Kind, column: Kind, pitch: Kind, size: Kind) -> Expansion:
    words, count = literal(pitch, "PITCH", 4), literal(size, "SIZE", 1)
    require((array.category, array.dtype) == ("shared", FLOAT32), f"expected shared float32, but got {array}")
    require(words % 4 == 0 and count % 4 == 0, "PITCH and SIZE must be multiples of 4")

    def expand(emit: Emitter, data: Any, starts: np.ndarray, columns: np.ndarray, *_: Any) -> np.ndarray:
        first = memory.Addresses(emit, array, data, Kind(INT32), emit.read(number(start), starts, INT32)).whole(0, 0)
        own = emit.read(number(column), columns, INT32)[0, 0]
        return grid(memory.substitute(emit, array, first, own, words, count), (1, count))

    return Kind(FLOAT32, (1, count)), expand
