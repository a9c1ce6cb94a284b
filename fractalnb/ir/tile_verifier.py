"""Checks that a kernel of tile IR is well formed. A failure is the compiler's mistake, never the user's."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir.expression import INDEX
from fractalnb.ir.skeleton import Block, Statement, Variable, walk
from fractalnb.ir.tile import Tile, TileKernel
from fractalnb.ir.verifier import VerifierError, verify_block

_Value = Variable[Tile]
_WAITS_FOR_PRODUCTS = ("wgmma_drain", "wgmma_settle")


def verify_kernel(kernel: TileKernel) -> None:
    """Checks scopes, the operands of each `dot`, the use of accumulators, and that both sides meet at each mbarrier."""
    statements = list(walk(kernel.body))
    results = {result for each in statements for result in each.results}
    variables = {each.operands[0] for each in statements if each.operation == "assign"} - results
    verify_block(replace(kernel.body, parameters=(*kernel.parameters.values(), *variables)), _Rules(), "tile lowering")
    _check_overwrites(kernel.body, set())
    _check_mbarriers(statements)


def _updated(statement: Statement[Tile]) -> tuple[_Value, ...]:
    """The operands whose registers its results take over."""
    match statement.operation:
        case "dot":
            return statement.operands[:-2]
        case "accumulate" | "fma":
            return statement.operands[:1]
        case "loop":
            return tuple(each for each in statement.operands[2:] if each.type.shape)
    return ()


class _Rules:
    def __init__(self) -> None:
        self._running: set[_Value] = set()  # accumulators that `wgmma` may still be writing

    def __call__(self, statement: Statement[Tile]) -> str | None:
        operation, running = statement.operation, self._running
        if operation == "gate":
            return "no task loop has made it a wait"
        if not running.isdisjoint(set(statement.operands) - set(_updated(statement))):
            return "it reads an accumulator that wgmma may still be writing"
        if operation == "loop":
            last = zip(statement.results, statement.regions[0].results, strict=True)
            running.update(result for result, value in last if value in running)
        elif operation == "accumulate" and statement.attributes["name"] not in _WAITS_FOR_PRODUCTS:
            running.update(statement.results)
        elif operation == "dot":
            if statement.operands[-1].type.layout:
                running.update(statement.results)
                if not running.issuperset(_updated(statement)):
                    return "its accumulator has not been through wgmma_fence"
            return _dot_problem(statement)
        return None


def _dot_problem(statement: Statement[Tile]) -> str | None:
    (total,), (left, right) = statement.results, (each.type for each in statement.operands[-2:])
    rows, columns = total.type.shape
    words = (INDEX, FLOAT32) if statement.attributes["dtype"] == "tf32" else (INDEX,)
    if left.layout is None and (left.dtype not in words or left.shape[:1] != (rows,)):
        return f"a left operand in registers has {rows} rows of words, but this is {left}"
    if left.layout is None and left.shape[1] > 2 and 2 * statement.attributes["piece"] >= left.shape[1]:
        return f"{left} has no slice {statement.attributes['piece']}"
    if right.layout:
        return None if rows == 2 else f"wgmma takes an accumulator of 2 rows, but this is {total.type}"
    if left.layout or not _updated(statement):
        return "mma takes an accumulator and both operands in registers"
    fits = right.dtype in words and right.shape == (columns // 2, 2)
    return None if fits else f"{right} is no right operand for {total.type}"


def _check_overwrites(block: Block[Tile], gone: set[_Value]) -> None:
    """`gone` has the values whose registers hold something else by now."""
    for statement in block.statements:
        if stale := gone.intersection(statement.operands):
            raise VerifierError(f"{statement.operation} uses {stale.pop().name or 'a value'} after it is overwritten")
        gone.update(_updated(statement))
        sides = [set(gone) for _ in statement.regions]
        for region, own in zip(statement.regions, sides, strict=True):
            _check_overwrites(region, own)
        gone.update(*sides)


def _check_mbarriers(statements: list[Statement[Tile]]) -> None:
    uses: dict[object, set[str]] = defaultdict(set)
    for each in statements:
        if "barriers" in each.attributes:
            name = each.attributes["name"]
            uses[each.attributes["barriers"]].add(name if name in ("mbarrier_init", "mbarrier_wait") else "arrival")
    for barriers, found in uses.items():
        if missing := sorted({"mbarrier_init", "mbarrier_wait", "arrival"} - found):
            raise VerifierError(f"the mbarriers {barriers} have no {missing[0]}")
