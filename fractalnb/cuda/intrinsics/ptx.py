"""Single hardware instructions. Each function here types a call and says how to expand it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fractalnb.cuda.intrinsics.binding import Definition, intrinsic
from fractalnb.cuda.intrinsics.chaining import *  # noqa: F403
from fractalnb.cuda.intrinsics.emitter import LONG, WORD, Emitter, each, grid
from fractalnb.cuda.intrinsics.kinds import (
    BOOL,
    INT32,
    INT64,
    Expansion,
    Kind,
    common_shape,
    literal,
    number,
    require,
)
from fractalnb.cuda.intrinsics.memory import Addresses
from fractalnb.cuda.intrinsics.warp_products import *  # noqa: F403
from fractalnb.isa import instructions
from fractalnb.isa.instructions import Instruction

_DTYPES: dict[str, np.dtype] = {"r": INT32, "n": INT32, "l": INT64}


def _check_integers(*kinds: Kind, fragments: bool = False) -> None:
    for kind in kinds:
        fits = kind.category == "value" and kind.dtype.kind in "biu" and (fragments or kind.grid == (1, 1))
        require(fits, f"expected an integer{'' if fragments else ' scalar'}, but got {kind}")


def _operands(emit: Emitter, instruction: Instruction, kinds: Sequence[Kind], grids: Sequence[Any]) -> list[np.ndarray]:
    return [
        emit.read(kind, values, _DTYPES[letter]) for kind, values, letter in zip(kinds, grids, instruction.operands)
    ]


def _plain(instruction: Instruction, *kinds: Kind, older: Instruction | None = None) -> Expansion:
    """An instruction that takes integers and gives nothing. It runs once for each element of its operands."""
    _check_integers(*kinds, fragments=instruction is instructions.COPY_ASYNC)
    common_shape(kinds)
    for letter, kind in zip(instruction.operands, kinds, strict=True):
        if letter == "n":
            literal(kind, "its argument")

    def expand(emit: Emitter, *grids: np.ndarray) -> None:
        chosen = instruction if older is None or emit.has(instruction) else older
        for *operands, _, _ in np.broadcast(*_operands(emit, chosen, kinds, grids), 0, 0):
            emit.run(chosen, *operands)

    return None, expand


def _from_record(instruction: Instruction, older: Instruction | None = None) -> Definition:
    """The intrinsic that has the name and the operands of an instruction. An `older` one stands in on older GPUs."""

    def definition(*kinds: Kind) -> Expansion:
        return _plain(instruction, *kinds, older=older)

    definition.__name__ = definition.__qualname__ = instruction.name
    return intrinsic(definition, len(instruction.operands))


# Threads and blocks


@intrinsic
def shared_address(array: Kind) -> Expansion:
    require(array.category == "shared", f"expected a shared array, but got {array}")
    return Kind(INT32), lambda emit, shared: grid([shared.address(emit)])


@intrinsic
def barrier(name: Kind, threads: Kind) -> Expansion:
    require(name.literal is None or 0 <= name.literal < 16, "barriers are named 0 to 15")
    require(threads.literal is None or threads.literal % 32 == 0, "a barrier counts whole warps")
    return _plain(instructions.BARRIER, name, threads)


def _shuffle(instruction: Instruction, x: Kind, lanes: Kind) -> Expansion:
    x = number(x)
    _check_integers(lanes, fragments=True)

    def expand(emit: Emitter, values: np.ndarray, operands: np.ndarray) -> np.ndarray:
        builder = emit.builder

        def exchange(bits: ir.Value, lane: ir.Value) -> ir.Value:
            return emit.resize(emit.run(instruction, emit.resize(bits, WORD), lane)[0], bits.type)

        def move(value: ir.Value, lane: ir.Value) -> ir.Value:
            if x.dtype.itemsize < 4:
                return exchange(value, lane)
            bits = builder.bitcast(value, ir.IntType(8 * x.dtype.itemsize))
            result = exchange(bits, lane)
            if x.dtype.itemsize == 8:
                result = builder.or_(result, builder.shl(exchange(builder.lshr(bits, LONG(32)), lane), LONG(32)))
            return builder.bitcast(result, value.type)

        return each(move, emit.read(x, values, x.dtype), emit.read(lanes, operands, INT32))

    return Kind(x.dtype, common_shape([x, lanes])), expand


@intrinsic
def shuffle_xor(x: Kind, lanes: Kind) -> Expansion:
    return _shuffle(instructions.SHUFFLE_XOR, x, lanes)


@intrinsic
def shuffle(x: Kind, lanes: Kind) -> Expansion:
    return _shuffle(instructions.SHUFFLE, x, lanes)


def _check_counters(pointer: Kind) -> None:
    require((pointer.category, pointer.dtype) == ("global", INT32), f"expected an int32 pointer, but got {pointer}")


def _on_counter(instruction: Instruction, pointer: Kind, index: Kind, *rest: Kind) -> Expansion:
    _check_counters(pointer)
    _check_integers(index, *rest)

    def expand(emit: Emitter, start: np.ndarray, indices: np.ndarray, *grids: np.ndarray) -> np.ndarray | None:
        address = Addresses(emit, pointer, start, index, indices).whole(0, 0)
        operands = [emit.read(kind, values, INT32)[0, 0] for kind, values in zip(rest, grids, strict=True)]
        results = emit.run(instruction, address, *operands)
        return grid(results) if results else None

    return Kind(INT32) if instruction.results else None, expand


@intrinsic
def draw_ticket(pointer: Kind, index: Kind) -> Expansion:
    return _on_counter(instructions.DRAW_TICKET, pointer, index)


@intrinsic
def add_release(pointer: Kind, index: Kind) -> Expansion:
    return _on_counter(instructions.ADD_RELEASE, pointer, index)


@intrinsic
def wait_count(pointer: Kind, index: Kind, count: Kind) -> Expansion:
    return _on_counter(instructions.WAIT_COUNT, pointer, index, count)


@intrinsic
def poll_count(pointer: Kind, index: Kind, count: Kind) -> Expansion:
    return _on_counter(instructions.POLL_COUNT, pointer, index, count)


@intrinsic
def record_maximum(pointer: Kind, index: Kind, x: Kind, mask: Kind) -> Expansion:
    _check_counters(pointer)
    _check_integers(index, x, mask, fragments=True)
    shape = common_shape([index, x, mask]) or (1, 1)

    def expand(emit: Emitter, start: np.ndarray, indices: np.ndarray, values: np.ndarray, masks: np.ndarray) -> None:
        addresses = Addresses(emit, pointer, start, index, indices)
        values = np.broadcast_to(emit.read(x, values, INT32), shape)
        masks = np.broadcast_to(emit.read(mask, masks, BOOL), shape)
        for place in np.ndindex(shape):
            wanted = emit.builder.zext(masks[place], WORD)
            emit.run(instructions.RECORD_MAXIMUM, addresses.whole(*place), values[place], wanted)

    return None, expand


# Asynchronous copies


mbarrier_init = _from_record(instructions.MBARRIER_INIT)
mbarrier_arrive = _from_record(instructions.MBARRIER_ARRIVE)
mbarrier_expect = _from_record(instructions.MBARRIER_EXPECT)
mbarrier_wait = _from_record(instructions.MBARRIER_WAIT, older=instructions.MBARRIER_POLL)
copy_async = _from_record(instructions.COPY_ASYNC)
copy_commit = _from_record(instructions.COPY_COMMIT)
copy_wait = _from_record(instructions.COPY_WAIT)
copy_arrive = _from_record(instructions.COPY_ARRIVE)


@intrinsic
def tensor_map(index: Kind) -> Expansion:
    offset = WORD(literal(index, "INDEX") * instructions.TENSOR_MAP_BYTES)
    return Kind(INT64), lambda emit, _: grid(emit.run(instructions.TENSOR_MAP, offset))


tma_load = _from_record(instructions.TMA_LOAD)
proxy_fence = _from_record(instructions.PROXY_FENCE)
shared_proxy_fence = _from_record(instructions.SHARED_PROXY_FENCE)


# Programmatic dependent launch


await_earlier = _from_record(instructions.AWAIT_EARLIER)
admit_next = _from_record(instructions.ADMIT_NEXT)


# Clusters of two blocks


pair_barrier = _from_record(instructions.PAIR_BARRIER)
mbarrier_arrive_other = _from_record(instructions.MBARRIER_ARRIVE_OTHER)
tma_load_both = _from_record(instructions.TMA_LOAD_BOTH)


# Warp groups


wgmma_commit = _from_record(instructions.WGMMA_COMMIT)
wgmma_wait = _from_record(instructions.WGMMA_WAIT)


def _register_count(instruction: Instruction, count: Kind) -> Expansion:
    require(literal(count, "COUNT") in range(24, 257, 8), "COUNT must be a multiple of 8 from 24 to 256")
    return _plain(instruction, count)


@intrinsic
def claim_registers(count: Kind) -> Expansion:
    return _register_count(instructions.CLAIM_REGISTERS, count)


@intrinsic
def release_registers(count: Kind) -> Expansion:
    return _register_count(instructions.RELEASE_REGISTERS, count)
