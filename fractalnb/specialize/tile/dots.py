"""Products on the tensor cores, as `dot` statements. Every kind of stage multiplies through this module."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fractalnb.ir.expression import ADDRESS
from fractalnb.ir.tile import Tile
from fractalnb.isa.descriptors import OperandLayout
from fractalnb.specialize.tile.builder import TileBuilder, Value

# Packed words, a descriptor, or what reads the words of a given slice from shared memory.
Factor = Value | Callable[[int], Value]


@dataclass(frozen=True)
class Pair:
    left: Factor
    right: Factor
    slices: int  # of the depth, each as deep as one instruction
    dtype: str


def describe(builder: TileBuilder, name: str, layout: OperandLayout, address: Value, *beyond: Value) -> Value:
    """The descriptor of an operand of `wgmma` that lies at `address`, or that many units of 16 bytes `beyond` it."""
    descriptor = builder.value("descriptor", [address, *beyond], Tile(ADDRESS, layout=layout))
    descriptor.name = descriptor.name or name
    return descriptor


def dot(builder: TileBuilder, total: Value | Tile, left: Value, right: Value, dtype: str, piece: int = 0) -> Value:
    """Add one slice's product to `total`. Given only its type, `wgmma` starts a new one."""
    type, operands = (total, [left, right]) if isinstance(total, Tile) else (total.type, [total, left, right])
    return builder.effect("dot", operands, [type], dtype=dtype, piece=piece)[0]


def start_product(
    builder: TileBuilder, instruction: str, total: Value | Tile, pairs: Iterable[Pair], name: str
) -> Value:
    """Add the products of all the pairs to `total`, or to zeros of that type. `finish_product` gives the result."""
    if instruction == "wgmma":
        pairs = list(pairs)  # all operands are in place before the fence
        total = total if isinstance(total, Tile) else builder.accumulate("wgmma_fence", total)
    elif isinstance(total, Tile):
        total = builder.zeros(total, name)
    for pair in pairs:
        for piece in range(pair.slices):
            left, right = (each(piece) if callable(each) else each for each in (pair.left, pair.right))
            total = dot(builder, total, left, right, pair.dtype, piece)
            total.name = name
    assert not isinstance(total, Tile)
    return builder.accumulate("wgmma_close", total) if instruction == "wgmma" else total


def finish_product(builder: TileBuilder, instruction: str, running: Value, later: int = 0) -> Value:
    """The result, once at most `later` products, which were started after it, are still running."""
    return builder.accumulate("wgmma_settle", running, later) if instruction == "wgmma" else running
