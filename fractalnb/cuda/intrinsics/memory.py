"""Addresses, vector loads and stores, and the product of two shared tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from fractalnb.cuda.intrinsics.emitter import LONG, WORD, Emitter, grid, llvm_type
from fractalnb.cuda.intrinsics.kinds import BOOL, FLOAT32, HALF_TYPES, Kind
from fractalnb.isa import instructions

_SHARED_SPACE = 3
_UNROLLED_PRODUCTS = 1024  # 16 KiB of machine code, which the instruction cache holds


@dataclass(frozen=True)
class SharedArray:
    data: ir.Value
    row_bytes: ir.Value

    def pointer(self, emit: Emitter) -> ir.Value:
        generic = emit.builder.bitcast(self.data, ir.IntType(8).as_pointer())
        return emit.builder.addrspacecast(generic, ir.IntType(8).as_pointer(_SHARED_SPACE))

    def address(self, emit: Emitter) -> ir.Value:
        return emit.builder.trunc(emit.builder.ptrtoint(self.pointer(emit), LONG), WORD)


def value_dtype(stored: np.dtype) -> np.dtype:
    """The dtype that an element has in registers."""
    return FLOAT32 if stored.name in HALF_TYPES else stored


def anchor(index: Kind, row: int, column: int) -> tuple[tuple[int, int], int]:
    """The element of `index` that this one is a known distance from, and that distance."""
    rows, columns = index.grid
    down, across = index.steps
    row, column = row % rows, column % columns  # an axis of one element is broadcast
    place = (0 if down else row, 0 if across else column)
    return place, (down[row] if down else 0) + (across[column] if across else 0)


class Addresses:
    """The addresses of `buffer[index]`, each as a register and a constant, with as few registers as can be."""

    def __init__(self, emit: Emitter, buffer: Kind, start: Any, index: Kind, indices: np.ndarray) -> None:
        self.emit, self.size, self.index = emit, buffer.dtype.itemsize, index
        self.start = start.address(emit) if buffer.category == "shared" else start[0, 0]
        self.indices = indices
        self.registers: dict[int, ir.Value] = {}

    def split(self, row: int, column: int) -> tuple[ir.Value, ir.Constant]:
        builder, wide = self.emit.builder, self.start.type
        place, distance = anchor(self.index, row, column)
        first = self.indices[place]
        if id(first) not in self.registers:
            offset = builder.mul(self.emit.resize(first, wide, self.index.dtype.kind == "i"), wide(self.size))
            self.registers[id(first)] = builder.add(self.start, offset)
        register, offset = self.registers[id(first)], distance * self.size
        if abs(offset) >= 1 << 23:  # too far for an instruction's immediate
            return builder.add(register, wide(offset)), WORD(0)
        return register, WORD(offset)

    def whole(self, row: int, column: int) -> ir.Value:
        register, offset = self.split(row, column)
        return self.emit.builder.add(register, register.type(offset.constant)) if offset.constant else register


def _words(stored: np.dtype, width: int) -> tuple[int, int]:
    """The bits in each word that a run of `width` elements moves as, and the number of words."""
    total = 8 * stored.itemsize * width
    bits = 64 if stored.itemsize == 8 else min(total, 32)
    return bits, total // bits


def _guard(emit: Emitter, mask: ir.Value) -> list[ir.Value]:
    """The operand that predicates an access: none, if the mask is known to hold."""
    return [] if isinstance(mask, ir.Constant) and mask.constant else [emit.builder.zext(mask, WORD)]


def load_run(
    emit: Emitter, buffer: Kind, address: Sequence[ir.Value], mask: ir.Value, width: int, packed: bool
) -> list[ir.Value]:
    """Its values, or if they are to stay `packed`, its words."""
    builder, stored, guard = emit.builder, buffer.dtype, _guard(emit, mask)
    words = emit.run(instructions.load(buffer.category, *_words(stored, width), bool(guard)), *address, *guard)
    if stored.name in HALF_TYPES:
        return words if packed else emit.widen_pair(words[0], stored.name)[:1]
    if stored.itemsize >= 4:
        return [builder.bitcast(word, llvm_type(stored)) for word in words]
    bits = 8 * stored.itemsize
    parts = [
        builder.trunc(builder.lshr(words[start // 32], WORD(start % 32)), ir.IntType(bits))
        for start in range(0, bits * width, bits)
    ]
    return [builder.icmp_unsigned("!=", part, part.type(0)) for part in parts] if stored == BOOL else parts


def store_run(
    emit: Emitter, buffer: Kind, address: Sequence[ir.Value], values: Sequence[ir.Value], mask: ir.Value
) -> None:
    guard = _guard(emit, mask)
    instruction = instructions.store(buffer.category, *_words(buffer.dtype, len(values)), bool(guard))
    emit.run(instruction, *address, *_pack_words(emit, buffer.dtype, values), *guard)


def _pack_words(emit: Emitter, stored: np.dtype, values: Sequence[ir.Value]) -> list[ir.Value]:
    builder, bits = emit.builder, 8 * stored.itemsize
    if bits >= 32:
        return [builder.bitcast(value, ir.IntType(bits)) for value in values]
    if stored.name in HALF_TYPES:
        paired = instructions.ROUND_PAIR[stored.name]
        if len(values) > 1 and isinstance(values[0].type, ir.FloatType) and emit.has(paired):
            return [emit.round_pair(low, high, stored.name) for low, high in zip(values[::2], values[1::2])]
        parts = [emit.round_half(value, stored.name) for value in values]
    else:
        parts = [builder.zext(value, WORD) for value in values]
    words: list[ir.Value] = []
    for index, part in enumerate(parts):
        shift = index * bits % 32
        words.append(builder.or_(words.pop(), builder.shl(part, WORD(shift))) if shift else part)
    return words


def _zigzag(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """A path through a thread's results, two rows at a time, on which neighbours share a row or a column.

    The operand that they share need not be read again, and the other two seldom collide in a register bank.
    """
    for top in range(0, rows, 2):
        pair = range(top, min(top + 2, rows))
        for column in range(columns)[:: -1 if top % 4 else 1]:
            yield from ((row, column) for row in pair[:: -1 if column % 2 else 1])


def multiply_tiles(
    emit: Emitter,
    total: np.ndarray,
    tiles: tuple[SharedArray, SharedArray],
    kinds: tuple[Kind, Kind],
    indices: tuple[np.ndarray, np.ndarray],
    depth: int,
    run: int,
) -> np.ndarray:
    """`total` plus the product of some rows of one tile and some columns of the other."""
    builder, (a, b), (rows, columns) = emit.builder, tiles, total.shape
    element = total[0, 0].type
    size = 4 if isinstance(element, ir.FloatType) else 8
    lanes = min(16 // size, run)
    vector = ir.VectorType(element, lanes).as_pointer(_SHARED_SPACE)

    def moved(pointer: ir.Value, count: Any, step: ir.Value) -> ir.Value:
        count = LONG(count) if isinstance(count, int) else emit.resize(count, LONG, signed=True)
        return builder.gep(pointer, [builder.mul(count, step)], inbounds=True)

    def start(axis: int, row: int, column: int, step: ir.Value) -> ir.Value:
        place, distance = anchor(kinds[axis], row, column)
        return moved(moved(tiles[axis].pointer(emit), indices[axis][place], step), distance, step)

    def read(pointer: ir.Value) -> list[ir.Value]:
        loaded = builder.load(builder.bitcast(pointer, vector), align=lanes * size)
        return [builder.extract_element(loaded, WORD(lane)) for lane in range(lanes)]

    a_starts = [start(0, row, 0, a.row_bytes) for row in range(rows)]
    b_starts = [start(1, 0, column, LONG(size)) for column in range(0, columns, lanes)]

    def accumulate(sums: list[ir.Value], offset: Any, count: int) -> list[ir.Value]:
        sums, a_rows = list(sums), [moved(pointer, offset, LONG(size)) for pointer in a_starts]
        b_runs = [moved(pointer, offset, b.row_bytes) for pointer in b_starts]
        for first in range(0, count, lanes):
            right = [
                [value for pointer in b_runs for value in read(moved(pointer, first + lane, b.row_bytes))]
                for lane in range(lanes)
            ]
            left = [read(moved(pointer, first, LONG(size))) for pointer in a_rows]
            for lane, (row, column) in itertools.product(range(lanes), _zigzag(rows, columns)):
                index, factors = row * columns + column, (left[row][lane], right[lane][column])
                sums[index] = emit.call(f"llvm.fma.f{8 * size}", *factors, sums[index])
        return sums

    fitting = [count for count in range(run, depth + 1, run) if count * total.size <= _UNROLLED_PRODUCTS]
    unrolled = max((count for count in fitting if depth % count == 0), default=run)
    if unrolled == depth:
        return grid(accumulate(list(total.flat), 0, depth), total.shape)

    before, loop, after = builder.block, builder.append_basic_block("fma"), builder.append_basic_block("fma.end")
    builder.branch(loop)
    builder.position_at_end(loop)
    starts = [WORD(0), *total.flat]
    offset, *sums = carried = [builder.phi(value.type) for value in starts]
    nexts = [builder.add(offset, WORD(unrolled)), *accumulate(sums, offset, unrolled)]
    for phi, initial, following in zip(carried, starts, nexts, strict=True):
        phi.add_incoming(initial, before)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", nexts[0], WORD(depth)), loop, after)
    builder.position_at_end(after)
    return grid(nexts[1:], total.shape)


def substitute(emit: Emitter, array: Kind, first: ir.Value, column: ir.Value, pitch: int, size: int) -> list[ir.Value]:
    """That column of the inverse of `I - lower`, where the rows of `lower` lie `pitch` words apart from `first` on."""
    builder, found = emit.builder, list[ir.Value]()
    for row in range(size):
        total = builder.select(builder.icmp_signed("==", column, WORD(row)), ir.FloatType()(1), ir.FloatType()(0))
        for start in range(0, row, 4):
            lower = load_run(emit, array, (first, WORD(4 * (row * pitch + start))), ir.IntType(1)(1), 4, False)
            for left, right in zip(lower, found[start:], strict=False):
                total = emit.call("llvm.fma.f32", left, right, total)
        found.append(total)
    return found
