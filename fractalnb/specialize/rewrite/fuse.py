"""Fusing producers into their consumers, so that values stay in registers."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fractalnb.data.dtypes import FLOATS
from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find, subexpressions
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.dependence import indices_of, is_carried, reachable, reads, sources
from fractalnb.specialize.analysis.products import weight_axes
from fractalnb.specialize.analysis.ties import Axes, axes_of, instantiate
from fractalnb.specialize.rewrite.hoisting import delays_a_loop

ALWAYS_LIVE = ("result", "alarm", "stacked", "external")  # the kinds of equation that need no reader
# These keep fused bodies, and the time to compile them, in proportion to the program.
_LARGEST_COPY = 64
_LARGEST_BODY = 1200
_TALLEST_BODY = 100
_MOST_READERS = 8  # or each layer of a residual network would add up all the layers before it
_NARROWEST_TILE = 32
_FEW_OPERATIONS = 4
_MUCH_LESS = 8  # times
_CHEAP = {
    *("add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"),
    *("where", "equal", "and", "or", "invert"),
}


def drop_dead(nest: Nest) -> None:
    """Remove the equations that no result and no check needs, such as a state that nothing reads.

    Before:
        s_0[x_step] = (0 if (x_step == 0) else s_0.2[x_step - 1]) + xs[x_step]
        s_1[x_step] = (1 if (x_step == 0) else s_1.2[x_step - 1]) * xs[x_step]
        result[] = 0 if (xs_length == 0) else s_0.2[xs_length - 1]

    After:
        s_0[x_step] = (0 if (x_step == 0) else s_0.2[x_step - 1]) + xs[x_step]
        result[] = 0 if (xs_length == 0) else s_0.2[xs_length - 1]
    """
    wanted = (each for each in nest.definitions if each.kind in ALWAYS_LIVE)
    live = reachable(wanted, sources)
    nest.definitions = [definition for definition in nest.definitions if definition in live]


def forward_copies(nest: Nest) -> None:
    """Copy propagation: read through equations that only pick elements. A scan's state and result are then one buffer.

    Before:
        s[x_step] = (0 if (x_step == 0) else s.2[x_step - 1]) + xs[x_step]
        s.2[x_step] = s[x_step]

    After:
        s[x_step] = (0 if (x_step == 0) else s[x_step - 1]) + xs[x_step]
    """
    fuser = _Fuser(nest)
    for definition in list(nest.definitions):
        is_copy = definition.kind == "plain" and _is_copy(definition.body) and _size(definition.body) <= _LARGEST_COPY
        if is_copy and not _delays_a_state(definition, fuser.readers[definition]):
            fuser.inline(definition)
    drop_dead(nest)


def fuse_producers(nest: Nest) -> None:
    """Compute a value where it is read, unless that would repeat work or delay a loop.

    Readers are visited before their producers, so the uses of a value are final when its turn comes.

    Before:
        y[column] = exp(x[column])
        z[column] = tanh(y[column])
        result[column] = z[column]

    After:
        result[column] = tanh(exp(x[column]))
    """
    fuser = _Fuser(nest)
    for definition in nest.definitions[::-1]:
        if definition.kind == "plain":
            uses = [use for reader in fuser.readers[definition] for use in _uses(reader, definition)]
            if any(use.reader.staged for use in uses):
                definition.why_stored = "a task fetches it as a tile"
                continue
            definition.why_stored = _against_fusing(definition, uses) or fuser.inline(definition)
    drop_dead(nest)


def _delays_a_state(copy: Definition, readers: Iterable[Definition]) -> bool:
    """Whether its readers would look two steps back. A loop inside a task keeps only one on the chip."""
    if sum(axis.kind == "sequential" for axis in copy.axes) != 1 or not any(map(is_carried, reads(copy))):
        return False
    return any(read.detail is copy and is_carried(read) for reader in readers for read in reads(reader))


def _size(body: Expression) -> int:
    return sum(1 for _ in subexpressions([body]))


def _is_copy(body: Expression) -> bool:
    if body.operation == "choose":
        return all(map(_is_copy, body.operands[1:]))
    return body.planned or body.operation in ("read", "constant")


class _Use(NamedTuple):
    reader: Definition
    read: Expression
    guarded: bool = False
    in_product: bool = False
    reductions: tuple[Axis, ...] = ()
    awaited: bool = False  # by an `order`


def _uses(reader: Definition, producer: Definition) -> Iterator[_Use]:
    seen: set[_Use] = set()
    pending = [_Use(reader, reader.body)]
    while pending:
        use = pending.pop()
        if use in seen:
            continue
        seen.add(use)
        part = use.read
        if part.operation == "read" and part.detail is producer:
            yield use
        name, (_, _, guarded, in_product, reductions, awaited) = part.operation, use
        in_product, awaited = in_product or name == "dot", awaited or name == "order"
        for place, operand in enumerate(part.operands):
            # A `choose` evaluates its condition always, and a reduction its count once.
            is_guarded = guarded or name == "read" or (name == "choose" and place > 0)
            around = (*reductions, part.detail[1]) if name == "reduce" and not place else reductions
            if operand.operands or operand.operation == "read":
                pending.append(_Use(reader, operand, is_guarded, in_product, around, awaited))


def _against_fusing(producer: Definition, uses: Sequence[_Use]) -> str:
    """The reason, or "" if there is none."""
    if not uses:
        return "it is the length of a list"
    if any(is_carried(use.read) for use in uses):
        return "a later step reads it"
    if any(use.awaited for use in uses):
        return "it is the state of a loop that stops"
    if any(use.reader.scatters for use in uses) and (producer.body.reduces or find("dot", producer.body)):
        return "its reader stores each element at a computed place"
    if any(use.in_product for use in uses):
        return "a product needs a whole tile of it, which many threads compute"
    if _is_cheap(producer) and not _is_draw(producer):
        return ""
    if (_is_draw(producer) or _is_spread(producer)) and all(_repeats_no_work(producer, [use]) for use in uses):
        return ""
    if len({use.reader for use in uses}) > _MOST_READERS:
        return "too many readers would each compute it again"
    if len({use.reader.axes for use in uses}) > 1:
        return "it has several readers, which run over different axes"
    if not _repeats_no_work(producer, uses):
        return "its reader uses each element more than once"
    if find("dot", producer.body):
        if not all(_keeps_tile(producer, use) for use in uses):
            return "it is a product, and its reader does not take it tile by tile"
    elif find("reduce", producer.body) and any(use.guarded or use.reductions for use in uses):
        return "it is a reduction, and is read inside another one or only for some elements"
    if any(delays_a_loop(producer, use.reader) for use in uses):
        return "it needs no earlier step of its reader's loop, so it is computed for all steps at once"
    return ""


def _is_cheap(producer: Definition) -> bool:
    """One quick operation on one full-sized operand: repeating it costs less than storing it."""
    body = producer.body
    quick = body.operation == "cast" or (body.operation == "pointwise" and body.detail in _CHEAP)
    return quick and not find("dot", body) and sum(operand.axes == body.axes for operand in set(body.operands)) <= 1


def _is_draw(producer: Definition) -> bool:
    """Random numbers, made of indices and of less data than they fill. Each reader makes them again."""
    body = producer.body
    hashes = any(part.detail == "multiply_high" for part in find("pointwise", body))
    return hashes and not body.reduces and all(read.axes < body.axes for read in find("read", body) + find("dot", body))


def _is_spread(producer: Definition, operations: int = _FEW_OPERATIONS) -> bool:
    """A few operations on much less data than they fill, as in `exp(ft.outer(x, y))`. A load would take longer."""
    body = producer.body
    operations -= max(sum(part.dtype in FLOATS for part in find("pointwise", body)), 1)
    if operations < 0 or producer.kind != "plain" or body.reduces or find("dot", body):
        return False

    def is_small(read: Expression) -> bool:
        lacking = body.axes - read.axes
        return math.prod(axis.size or 1 for axis in lacking) >= _MUCH_LESS or not all(map(_is_static, lacking))

    large = [read for read in find("read", body) if not is_small(read)]
    if len(large) != 1:
        return not large
    return isinstance(source := large[0].detail, Definition) and _is_spread(source, operations)


def _is_static(axis: Axis) -> bool:
    return axis.size is not None and axis.size < 1 << 30


def _repeats_no_work(producer: Definition, uses: Sequence[_Use]) -> bool:
    def points(axes: Sequence[Axis]) -> int:
        return math.prod(axis.size or 0 for axis in axes if _is_static(axis))

    work = 0
    for read, axes in {(use.read, use.reader.axes + use.reductions) for use in uses}:
        varying = [axis for axis in axes if not _is_static(axis)]
        if not read.axes >= set(varying) or len(varying) > sum(not _is_static(axis) for axis in producer.axes):
            return False
        work += points(axes)
    return work <= points(producer.axes)


def _keeps_tile(producer: Definition, use: _Use) -> bool:
    """Whether the reader's columns are a run of the product's. Fusing then pushes the slice into the weights."""
    if use.guarded or use.reductions or not use.reader.axes:
        return False
    # Rows that find their matrix by a quotient or a table would no longer be seen to share it.
    shared = {axis for product in find("dot", producer.body) for axis in weight_axes(product)}
    indices = [index for axis, index in indices_of(use.read).items() if axis in shared and axis.kind != "leaf"]
    if any(term.axes and term.operation != "axis" for index in indices for term in _moving_terms(index)):
        return False
    column, (*others, last) = use.reader.axes[-1], use.read.operands
    terms, _ = algebra.linear_form(last)
    rest = [term for term in terms if term is not algebra.at(column)]
    return (
        column.kind == "leaf"
        and (column.size or 0) >= min(_NARROWEST_TILE, producer.axes[-1].size or 0)
        and terms.get(algebra.at(column)) == 1
        and all(column not in index.axes and index.planned for index in (*others, *rest))
        and all(axis.kind == "leaf" for term in rest for axis in term.axes)
    )


def _moving_terms(index: Expression) -> list[Expression]:
    """The terms of `index` that change along its innermost axis."""
    innermost = max(index.axes, key=lambda axis: axis.number, default=None)
    return [term for term in algebra.linear_form(index)[0] if innermost in term.axes]


def _counted_axes(body: Expression) -> dict[Axis, Axes]:
    """For the axis of each reduction, those that its count depends on."""
    counts: dict[Axis, Axes] = {}
    for reduction in find("reduce", body):
        axes = axes_of(reduction.operands[1])
        counts[reduction.detail[1]] = counts.get(reduction.detail[1], axes) & axes
    return counts


class _Fuser:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self.readers: dict[Definition, dict[Definition, None]] = defaultdict(dict)
        for definition in nest.definitions:
            self._register(definition)

    def _register(self, reader: Definition) -> None:
        for source in sources(reader):
            self.readers[source][reader] = None

    def inline(self, producer: Definition) -> str:
        """Gives the reason why it has not, or "" if it has."""
        readers = list(self.readers[producer])
        if producer in readers:
            return "a later step reads it"
        tall = any(reader.body.height + producer.body.height > _TALLEST_BODY for reader in readers)
        if tall or any(_size(reader.body) > _LARGEST_BODY for reader in readers):
            return "its reader would grow too large to compile quickly"
        for source in sources(producer):
            self.readers[source].pop(producer, None)
        for reader in readers:
            expand = functools.partial(self._expand, producer, _counted_axes(reader.body))
            reader.body = algebra.rewrite(reader.body, expand, self._nest.labels)
            self._register(reader)
        return ""

    def _expand(self, producer: Definition, counts: Mapping[Axis, Axes], part: Expression) -> Expression:
        if part.operation != "read" or part.detail is not producer:
            return part
        expanded = instantiate(producer.body, indices_of(part), counts)
        if not _is_copy(expanded):
            self._nest.labels.setdefault(expanded, (producer.name, producer.location))
        return expanded
