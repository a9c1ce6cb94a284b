"""The pass that finds reductions over pairs, and the loop rewrites that bring other spellings to its form."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Statement, inputs_of, producers_in, walk
from fractalnb.lang import access, parallel
from fractalnb.lang.context import current, new_block
from fractalnb.lang.values import wrap
from fractalnb.transform.copying import Copier, Value
from fractalnb.transform.dead_code import remove_dead_code
from fractalnb.transform.fusion import fuse_loops, source_of
from fractalnb.transform.pairs.finding import LONG_AXIS, find_in_maps, may_reduce
from fractalnb.transform.pairs.folds import unblock_folds
from fractalnb.transform.pairs.lifting import split_around, varying_in


def find_pairs(function: Function) -> Function:
    """Replace the reductions of each row's list by a statement that takes all the rows and all the columns.

    Before:
        ...: list of float32[16] = map(qs)
        ...: float32[16] = reduce_list(..., kind=sum)

    After:
        ...: list of float32[16] = pairs(..., pairs=a reduction over pairs with inner products of depth 16: ...)
    """
    other = unblock_folds(function)
    if not any(map(may_reduce, walk(other.body))):
        return function
    other, found = _heads_outside(fuse_loops(other, _holds_pairs)), find_in_maps(function)
    # Those rewrites have no other use, and could spoil the plan of a program that has no such reduction.
    return found if other is function else max(found, remove_dead_code(find_in_maps(other)), key=_gain)


def _gain(function: Function) -> tuple[int, int]:
    """A pass in which many rows share their columns counts for most."""
    passes = [each.attributes["pairs"] for each in walk(function.body) if each.operation == "pairs"]
    return sum(not each.splits_columns for each in passes), len(passes)


def _holds_pairs(loop: Statement[Type], result: Value) -> bool:
    """Whether each element of that list goes over a list that all share, or is a long tensor made from a short one."""
    element, (body,) = source_of(loop, result), loop.regions
    if loop.operation != "map":
        return False
    if not element.type.depth:
        return math.prod(element.type.shape) >= LONG_AXIS > max(math.prod(each.type.shape) for each in loop.operands)
    producers = producers_in(body)

    def is_shared(xs: Value) -> bool:
        if (made := producers.get(xs)) is None:
            return xs not in body.parameters
        return made.operation in ("map", "sublist") and any(
            is_shared(each) for each in made.operands if each.type.depth
        )

    return element in producers and is_shared(element)


def _heads_outside(function: Function) -> Function:
    """Loop interchange, where each row maps over its heads: the rows of one head are what share its columns."""
    return _Interchanger().function(function) if any(map(_map_over_heads, walk(function.body))) else function


def _map_over_heads(loop: Statement[Type]) -> Statement[Type] | None:
    inner = [x for x in loop.regions[0].statements if x.operation == "map"] if loop.operation == "map" else []
    reducing = [each for each in inner if each.results and any(map(may_reduce, each.regions[0].statements))]
    varying = varying_in(loop) if reducing else set()
    for heads in reducing:
        own = [each for each in heads.operands if each in varying]
        taken = [each for each in inputs_of([heads]) if each not in varying and each.type.depth]
        # A transpose knows how many heads there are, even with no rows, only if the type says so.
        if own and taken and all(each.type.lengths[0] and each.type.depth == 1 for each in own):
            return heads
    return None


class _Interchanger(Copier):
    def statement(self, statement: Statement[Type]) -> Sequence[Value]:
        results, statements = super().statement(statement), current().scopes[-1].block.statements
        if heads := _map_over_heads(loop := statements[-1]):
            rows = [each for each in inputs_of([heads]) if each in varying_in(loop)]
            statements[-1:] = split_around(loop, heads, rows, functools.partial(self._exchanged, heads))
        return results

    def _exchanged(self, heads: Statement[Type], lists: dict[Value, Value]) -> list[Statement[Type]]:
        own = [each for each in heads.operands if each in lists]
        others = [each for each in inputs_of(heads.regions[0].statements) if each in lists]

        def head(*given: Any) -> Any:
            known = dict(zip(heads.operands, given, strict=True))

            def row(elements: Sequence[Any], rest: Sequence[Any]) -> Any:
                arguments = known | dict(zip(own, elements, strict=True))
                copier = Copier({old: new.variable for old, new in zip(others, rest, strict=True)})
                return list(map(wrap, copier.inline(heads.regions[0], [arguments[x].variable for x in heads.operands])))

            return parallel.map(lambda x: row(*x), ([known[x] for x in own], [wrap(lists[x]) for x in others]))

        with new_block() as block, self.tracing(heads):
            operands = (access.transpose(wrap(lists[x])) if x in lists else wrap(x) for x in heads.operands)
            for result, found in zip(heads.results, parallel.map(head, *operands), strict=True):
                # The rows of an empty list of heads would be lost, but the type says that there are some.
                by_row = access.transpose(found)
                block.statements.append(
                    Statement("join", (by_row.variable,), (lists[result],), location=heads.location)
                )
        return block.statements
