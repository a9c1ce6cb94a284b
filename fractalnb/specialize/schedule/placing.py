"""Storing a tile straight into the equation that only regroups it, such as the list of tokens that a chunk is part of.

An equation says where each of its elements comes from. To store there, that must be turned into where each goes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import LARGEST_INDEX, Axis, Expression, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.dependence import indices_of
from fractalnb.specialize.analysis.ties import instantiate
from fractalnb.specialize.rewrite.fuse import drop_dead
from fractalnb.specialize.schedule.forming import Forming


def copied_from(definition: Definition) -> Definition | None:
    """The equation whose elements it only picks."""
    body, exact = definition.body, all(axis.length is axis.capacity for axis in definition.axes)
    picks = body.operation == "read" and all(index.planned for index in body.operands)
    return body.detail if picks and exact and isinstance(body.detail, Definition) and not definition.staged else None


def shorten_copies(forming: Forming, is_tile: Callable[[Definition], bool]) -> None:
    """A copy of a copy of a tile takes it from the tile, so that the tile's task can store both."""
    for copy in forming.nest.definitions:
        between = copied_from(copy)
        if between and between.kind == "materialized" and (source := copied_from(between)) and is_tile(source):
            shorter = Definition(copy.name, copy.axes, instantiate(between.body, indices_of(copy.body)), None)
            if copied_from(shorter) and inverse_of(shorter, [algebra.at(axis) for axis in source.axes]):
                copy.body = shorter.body
    drop_dead(forming.nest)
    forming.survey()


def finish_in_tiles(nest: Nest, tiles: set[Definition]) -> None:
    """Pointwise work on the copies of these `tiles` is done on the tiles, so that their task can do it."""

    def direct(part: Expression) -> Expression:
        is_copy = part.operation == "read" and isinstance(part.detail, Definition) and copied_from(part.detail) in tiles
        return instantiate(part.detail.body, indices_of(part)) if is_copy else part

    for reader in [each for each in nest.definitions if each.kind in ("plain", "result") and not each.staged]:
        body = algebra.rewrite(reader.body, direct, {})
        is_work = body is not reader.body and body.operation != "read" and not (body.reduces or find("dot", body))
        if is_work and (found := _on_tiles(nest, reader, body, tiles)):
            nest.definitions.insert(nest.definitions.index(reader), found.detail)
            tiles.add(found.detail)
            reader.body = found


def _on_tiles(nest: Nest, reader: Definition, body: Expression, tiles: set[Definition]) -> Expression | None:
    """A read of a new equation that has the tiles' axes, if all else that `body` reads is there before they are."""
    widest = max((each for each in find("read", body) if each.detail in tiles), key=lambda each: len(each.operands))
    copy, own = Definition(reader.name, reader.axes, widest, None), widest.detail.axes
    earlier = {each for each in nest.definitions[: nest.definitions.index(widest.detail)] if each.kind != "external"}
    if not (placed := copied_from(copy) and inverse_of(copy, [algebra.at(axis) for axis in own])):
        return None

    def guarded(part: Expression) -> Expression:
        outside = part.operation == "read" and part.detail not in tiles and part.axes
        return algebra.choose(placed[1], part, algebra.constant(0, part.dtype)) if outside else part

    moved = algebra.rewrite(algebra.substitute(body, indices_of(placed[0])), guarded, {})
    for read in (each for each in find("read", moved) if isinstance(each.detail, Definition)):
        if not (all(x.operation == "axis" for x in read.operands) if read.detail in tiles else read.detail in earlier):
            return None
    return algebra.read(Definition(reader.name, own, moved, reader.location, "materialized"), widest.operands)


def inverse_of(copy: Definition, indices: Sequence[Expression]) -> tuple[Expression, Expression] | None:
    """The read of the element of `copy` whose body reads these `indices`, and the condition for there to be one."""
    source = copy.body
    # The copy's axes may also be the chain's, so the given indices are put in last.
    counts = [algebra.constant(min(each.high + 1, LARGEST_INDEX)) for each in indices]
    given = [Axis("given", -1, "parallel", count, count) for count in counts]
    equations = list(zip(source.operands, map(algebra.at, given), strict=True))
    known: dict[Axis, Expression] = {}
    parts: dict[Expression, Expression] = {}
    conditions: list[Expression] = []
    while equations:
        solvable = [each for each in equations if _unknowns(each[0], known, parts) is not None]
        if not solvable:
            return None
        equations.remove(solvable[0])
        for term, value in _digits(*solvable[0], known, parts, conditions):
            if term.operation == "axis":
                known[term.detail] = value
                continue
            parts[term] = value
            whole, size = term.operands
            quotient, remainder = (parts.get(each(whole, size)) for each in (algebra.quotient, algebra.remainder))
            if quotient and remainder:
                equations.append((whole, algebra.affine([(quotient, size.detail), (remainder, 1)])))
    if known.keys() != set(copy.axes):
        return None
    for axis in copy.axes:
        if any(known[outer].operation != "axis" for outer in axis.outer):
            return None  # its length would be looked up for elements that do not exist
        length = algebra.substitute(axis.length, known)
        conditions += [algebra.less_equal(0, known[axis]), algebra.less(known[axis], length)]
    back = dict(zip(given, indices, strict=True))
    target = algebra.read(copy, [algebra.substitute(known[axis], back) for axis in copy.axes])
    return target, algebra.all_of(dict.fromkeys(algebra.substitute(each, back) for each in conditions))


def _is_digit(term: Expression) -> bool:
    splits = term.operation == "pointwise" and term.detail in ("floor_divide", "remainder")
    return term.operation == "axis" or (splits and algebra.is_constant(term.operands[1]))


def _unknowns(
    index: Expression, known: dict[Axis, Expression], parts: dict[Expression, Expression]
) -> list[tuple[Expression, int]] | None:
    """Its terms that are still to be found, largest first, if they are the digits of one number."""
    terms = algebra.linear_form(index)[0]
    found = [(term, factor) for term, factor in terms.items() if not term.axes <= known.keys() and term not in parts]
    found.sort(key=lambda pair: -abs(pair[1]))
    nested = all(abs(a) >= abs(b) * (term.high + 1) for (_, a), (term, b) in itertools.pairwise(found))
    rising = len(found) == 1 or all(factor > 0 for _, factor in found)
    return found if nested and rising and all(_is_digit(term) for term, _ in found) else None


def _digits(
    index: Expression,
    value: Expression,
    known: dict[Axis, Expression],
    parts: dict[Expression, Expression],
    conditions: list[Expression],
) -> list[tuple[Expression, Expression]]:
    unknown, (terms, offset) = dict(_unknowns(index, known, parts) or ()), algebra.linear_form(index)
    others = [
        (parts.get(x) or algebra.substitute(x, known), -factor) for x, factor in terms.items() if x not in unknown
    ]
    rest, found = algebra.affine([(value, 1), (offset, -1), *others]), []
    for term, factor in unknown.items():
        rest = rest if factor > 0 else algebra.subtract(0, rest)
        found.append((term, algebra.quotient(rest, abs(factor))))
        if term.operation != "axis":
            conditions += [algebra.less_equal(0, found[-1][1]), algebra.less_equal(found[-1][1], term.high)]
        rest = algebra.remainder(rest, abs(factor))
    conditions.append(algebra.equal(rest, 0))
    return found
