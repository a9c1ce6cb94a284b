"""Software pipelining: a loop whose loads are made several steps before they are needed.

A step would otherwise take as long as a load from global memory. The loop is unrolled, and each turn starts the loads
of all the steps of the next turn, as the rows of one fragment.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fractalnb.ir.expression import INDEX
from fractalnb.ir.skeleton import Block, Statement, Variable, walk
from fractalnb.ir.tile import Tile
from fractalnb.specialize.analysis.numbers import power_below
from fractalnb.specialize.tile.builder import TileBuilder, Value

# These keep one turn within the instruction cache, and the time to compile it short.
_MOST_STATEMENTS, _MOST_OPERATIONS = 400, 800
_BROADCASTING = {"affine", "pointwise", "cast", "round", "load"}


def prefetching_loop(
    builder: TileBuilder,
    name: str,
    first: Value,
    trips: Value,
    stride: int,
    carries: Sequence[Value],
    body: Callable[..., Sequence[Value]],
    most_steps: int,
    registers: int,
) -> None:
    """`body` takes each `stride`th of `trips` indices from `first`, and the carries. It must mask any beyond them."""
    step = builder.loop_body(name, [carry.type for carry in carries], body)
    loads, sources = _streamed_loads(builder, step)
    count = _steps_in_a_turn(step, loads, most_steps, registers)
    if count * sum(_size(load.results[0]) for load in loads) > registers:
        loads = []

    def fetch(index: Value, ahead: int) -> list[Value]:
        ramp = builder.value("iota", (), Tile(INDEX, (count, 1)), True, direction="down", run=1, stride=stride)
        copier = _Copier(builder, step.parameters[0], index, ahead, ramp)
        copier.copy(sources if loads else ())
        operands = [[copier[operand] for operand in load.operands] for load in loads]
        return [
            builder.effect("fetch", own, [_widened(load.results[0].type, own)], **load.attributes)[0]
            for load, own in zip(loads, operands, strict=True)
        ]

    def turn(offset: Value, *carried: Value) -> list[Value]:
        index = builder.value("affine", [first, offset], Tile(INDEX), coefficients=(1, 1), offset=0)
        states, fetched = carried[: len(carries)], carried[len(carries) :]
        arrived = [builder.effect("full", [each], [each.type])[0] for each in fetched]
        coming = fetch(index, count * stride)
        for number in range(count):
            copier = _Copier(builder, step.parameters[0], index, number * stride)
            copier.renamed.update(zip(step.parameters[1:], states, strict=True))
            for load, rows in zip(loads, arrived, strict=True):
                copier.renamed[load.results[0]] = _row(builder, rows, number, load.results[0])
            copier.copy(statement for statement in step.statements if statement not in loads)
            states = tuple(copier[result] for result in step.results)
        # One carry may be another's last value, so all are named before any is replaced.
        return [*map(builder.copy, states), *coming]

    builder.loop(f"first_{name}", builder.constant(0), trips, count * stride, [*carries, *fetch(first, 0)], turn)


def _size(value: Value) -> int:
    return math.prod(value.type.shape)


def _widened(type: Tile, operands: Iterable[Value]) -> Tile:
    shapes = (operand.type.shape for operand in operands if operand.type.place == "registers")
    return replace(type, shape=np.broadcast_shapes(type.shape, *shapes))


def _row(builder: TileBuilder, rows: Value, number: int, like: Value) -> Value:
    if rows.type == like.type:
        return rows
    columns = rows.type.shape[1]
    value = builder.value("row", [rows], Tile(like.type.dtype, (1, columns) if columns > 1 else ()), number=number)
    return builder.spread(value, like.type)


def _streamed_loads(builder: TileBuilder, step: Block[Tile]) -> tuple[list[Statement[Tile]], list[Statement[Tile]]]:
    """The loads that need nothing but the index, and the statements that compute their operands."""
    written = {each.operands[0] for each in walk(step) if each.operation == "store"}
    late = {*step.parameters[1:], *written}
    early, moving = [], {step.parameters[0]}
    for statement in step.statements:
        shared = any(operand.type.place == "shared" for operand in statement.operands)
        simple = builder.is_pure(statement) and statement.operation in _BROADCASTING and not shared
        if simple and late.isdisjoint(statement.operands):
            early.append(statement)
            moving.update(statement.results)
        else:
            late.update(statement.results)
    used = {
        operand
        for each in step.statements
        if each not in early
        for inner in walk(Block(statements=[each]))
        for operand in inner.operands
    }
    used.update(step.results, (value for each in walk(step) for region in each.regions for value in region.results))
    loads, sources, needed = [], [], set[Value]()
    for statement in reversed(early):
        if statement.results[0] in needed:
            sources.append(statement)
            needed.update(statement.operands)
        if statement.results[0] in used and statement.operation != "load":
            used.update(statement.operands)
        elif statement.results[0] in used:
            loads.append(statement)
            needed.update(statement.operands)
    return loads[::-1], sources[::-1]


def _steps_in_a_turn(step: Block[Tile], loads: Sequence[Statement[Tile]], most: int, registers: int) -> int:
    if not loads or any(each.results[0].type.shape[:1] > (1,) for each in loads):
        return 1
    statements = list(walk(step))
    operations = sum(_size(result) for each in statements for result in each.results)
    held = registers // (2 * sum(_size(each.results[0]) for each in loads))
    return power_below(min(most, held, _MOST_STATEMENTS * 2 // len(statements), max(_MOST_OPERATIONS // operations, 2)))


class _Copier:
    """Copies statements of a step, for the index `shift` beyond `base`, or for all those of a `ramp` from there.

    The shift stays the last term of each sum, so that the steps of a turn share their address registers.
    """

    def __init__(self, builder: TileBuilder, index: Value, base: Value, shift: int, ramp: Value | None = None) -> None:
        self._builder, self._ramp = builder, ramp
        self.renamed: dict[Value, Value] = {}
        self._sums = {index: (base, shift, 1)}  # what does not move, the constant, and the factor of the ramp

    def __getitem__(self, value: Value) -> Value:
        if value in self._sums and value not in self.renamed:
            base, offset, factor = self._sums[value]
            terms = {base: 1} | ({self._ramp: factor} if self._ramp and factor else {})
            type, factors = _widened(base.type, terms), tuple(terms.values())
            moved = offset or len(terms) > 1
            self.renamed[value] = (
                self._builder.value("affine", list(terms), type, coefficients=factors, offset=offset) if moved else base
            )
        return self.renamed.get(value, value)

    def copy(self, statements: Iterable[Statement[Tile]]) -> None:
        builder, outside = self._builder, self._builder.location
        for statement in statements:
            builder.location = statement.location
            if statement.operation == "affine" and not self._sums.keys().isdisjoint(statement.operands):
                self._sum(statement)
                continue
            operands = [self[operand] for operand in statement.operands]
            types = [_widened(each.type, operands) if self._ramp else each.type for each in statement.results]
            if builder.is_pure(statement):
                results: Sequence[Value] = [
                    builder.value(statement.operation, operands, types[0], **statement.attributes)
                ]
            else:
                regions = [self._region(region) for region in statement.regions]
                results = builder.effect(statement.operation, operands, types, regions, **statement.attributes)
            for old, new in zip(statement.results, results, strict=True):
                self.renamed[old], new.name = new, new.name or old.name
        builder.location = outside

    def _sum(self, statement: Statement[Tile]) -> None:
        (result,), factors = statement.results, statement.attributes["coefficients"]
        parts = [self._sums.get(each) or (self[each], 0, 0) for each in statement.operands]
        bases = [base for base, _, _ in parts]
        base = self._builder.value("affine", bases, _widened(result.type, bases), coefficients=factors, offset=0)
        offset, steep = (sum(by * part[place] for by, part in zip(factors, parts, strict=True)) for place in (1, 2))
        self._sums[result] = base, offset + statement.attributes["offset"], steep

    def _region(self, region: Block[Tile]) -> Block[Tile]:
        parameters = [Variable(each.type, each.name) for each in region.parameters]
        self.renamed.update(zip(region.parameters, parameters, strict=True))
        with self._builder.region(parameters) as block:
            self.copy(region.statements)
            block.results = tuple(self[result] for result in region.results)
        return block
