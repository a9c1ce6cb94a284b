"""The access patterns: they choose and reorder the elements of one level, and compute nothing."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fractalnb.data import tree
from fractalnb.data.dtypes import INT32, INT64, INTEGERS, extremes
from fractalnb.data.fractal import FractalTensor
from fractalnb.ir.program import Type
from fractalnb.lang.context import current, program_error
from fractalnb.lang.elementwise import clip
from fractalnb.lang.lists import alike, as_equal_lists, as_lists, columns, holds_list, known_length, merged, pack
from fractalnb.lang.parallel import forall, trace_map
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import as_axis, as_tensor, move_axis, stack_tensors
from fractalnb.lang.tracing import operation
from fractalnb.lang.values import (
    TracedList,
    TracedTensor,
    Tracer,
    apply,
    constant,
    describe_value,
    fits,
    known_integer,
    lift,
    static_integer,
    type_name,
)

_LEAST, _GREATEST = extremes(INT32)


def as_index(value: Any, what: str) -> Any:
    """`value` as a number of any integer dtype."""
    number = None if isinstance(value, tuple | list | dict | str | None) else lift(value)
    if not isinstance(number, TracedTensor) or number.shape or number.dtype not in INTEGERS:
        raise program_error(f"{what} must be one integer, but is {describe_value(value)}")
    if number.weak and number.constant is not None and not fits(number.constant, INT32):
        return constant(np.array(min(int(number.constant), extremes(INT64)[1]), INT64))
    return number


def as_count(value: Any, what: str) -> Any:
    """`value` as an int32. No list is longer, so a number past that range may as well be its end."""
    number = as_index(value, what)
    if (known := known_integer(number)) is not None:
        return constant(np.array(min(max(known, _LEAST), _GREATEST), INT32))
    least, greatest = extremes(number.dtype)
    return convert(clip(number, _LEAST if least < _LEAST else None, _GREATEST if greatest > _GREATEST else None), INT32)


def _each(xs: Any, what: str, function: Callable[[TracedList], Any]) -> Any:
    lists, structure = as_equal_lists(xs, what)
    return tree.unflatten(structure, [function(leaf) for leaf in lists])


def _each_nested(xss: Any, what: str, function: Callable[[TracedList], Any]) -> Any:
    # Python sequences of flat lists have no other reading here than as one list of lists.
    if isinstance(xss, tuple | list) and xss and all(isinstance(xs, FractalTensor) and xs.depth == 1 for xs in xss):
        xss = pack(xss, what)
    lists, structure = as_equal_lists(xss, what)
    for leaf in lists:
        if leaf.depth < 2:
            raise program_error(f"{what} takes a list of lists, but got a {type_name(leaf)}")
    return tree.unflatten(structure, [function(leaf) for leaf in lists])


def relisted(operation: str, operands: list[Any], levels: int, lengths: tuple[Any, ...], **attributes: Any) -> Any:
    """An operation that replaces the outer `levels` of its first operand by levels of these `lengths`."""
    type = operands[0].type
    result = Type(type.dtype, type.shape, lengths + type.lengths[levels:])
    return apply(operation, operands, result, operands[0].weak, **attributes)


def index(xs: Any, position: Any) -> Any:
    position = as_index(position, "a list's index")
    return _each(xs, "indexing", lambda leaf: relisted("index", [leaf, position], 1, ()))


def sublist(xs: Any, part: slice) -> Any:
    step = 1 if part.step is None else static_integer(part.step, "the step of a slice")
    if step == 0:
        raise program_error("the step of a slice cannot be 0")
    step = min(max(step, -_GREATEST), _GREATEST)
    ends = (0, _GREATEST) if step > 0 else (_GREATEST, _LEAST)
    start = as_count(ends[0] if part.start is None else part.start, "the start of a slice")
    stop = as_count(ends[1] if part.stop is None else part.stop, "the stop of a slice")
    known = known_integer(start), known_integer(stop)

    def one(leaf: TracedList) -> Any:
        if known == (0, _GREATEST) and step == 1:
            return leaf
        whole = leaf.type.lengths[0]
        count = None if whole is None or None in known else len(builtins.range(whole)[known[0] : known[1] : step])
        return relisted("sublist", [leaf, start, stop], 1, (count,), step=step)

    return tree.map_leaves(one, xs)


@operation
def length(xs: Any) -> Any:
    """The number of elements of `xs`, as an int32."""
    lists, _ = as_equal_lists(xs, "ft.length")
    known = known_length(lists)
    return apply("length", lists[:1], Type(INT32)) if known is None else constant(np.array(known, INT32))


@operation
def range(start: Any, stop: Any = None, step: int = 1) -> Any:
    """Python's `range` as a list of int32. Bounds may be computed. With a `start`, a wider one makes it int64."""
    if stop is None and step == 1:
        count, known = _counted(start, "the count of ft.range")
        return apply("range", [count], Type(INT32, (), (known,)))
    start, stop = (0, start) if stop is None else (start, stop)
    if not (step := static_integer(step, "the step of ft.range")):
        raise program_error("the step of ft.range cannot be 0")
    for bound in map(known_integer, (start, stop)):
        if bound is not None and not _LEAST <= bound <= _GREATEST:
            raise program_error(f"ft.range counts in int32, and {bound} is past its limit of 2^31 - 1")
    start, stop = as_index(start, "the start of ft.range"), as_index(stop, "the stop of ft.range")
    first, last = known_integer(start), known_integer(stop)
    wide = any(known_integer(bound) is None and not np.can_cast(bound.dtype, INT32) for bound in (start, stop))
    if first is None or last is None:
        count = -((convert(start, INT64) - convert(stop, INT64)) // step)  # the distance may be past int32
    else:
        count = len(builtins.range(first, last, step))
    dtype = INT64 if wide else INT32
    return trace_map(lambda number: convert(start, dtype) + convert(number, dtype) * step, [range(count)], "ft.range")


def _counted(value: Any, what: str) -> tuple[Any, int | None]:
    """A count of elements, and its value if that is known. One that is past the limit is refused."""
    known = known_integer(value)
    if known is None and extremes((number := as_index(value, what)).dtype)[1] > _GREATEST:
        value = apply("countable", [number], number.type, guard=True)
    return as_count(value, what), None if known is None else max(known, 0)


@operation
def enumerate(xs: Any) -> Any:
    """The pair `(indices, xs)`, whose elements are `(i, xs[i])`."""
    lists, structure = as_lists(xs, "ft.enumerate")
    xs = tree.unflatten(structure, lists)
    return range(length(xs)), xs


@operation
def repeat(x: Any, n: Any) -> Any:
    """The list of `n` copies of `x`. `n` may be computed."""
    count, known = _counted(n, "the count of ft.repeat")

    def one(leaf: Any) -> Any:
        leaf = lift(leaf)
        result = apply("repeat", [leaf, count], leaf.type.listed(known), leaf.weak)
        if leaf.weak:
            result.retype = lambda dtype: one(convert(leaf, dtype))
        return result

    return tree.map_leaves(one, x)


@operation
def zip(*lists: Any) -> Any:
    """The tuple of `lists`, whose elements are tuples. They must have one length.

    >>> ft.scan(lambda h, pair: pair[0] * h + pair[1], ft.zip([2, 3], [1, 1]), init=1).to_lists()
    [3, 10]
    """
    parts = tuple(tree.unflatten(*reversed(as_lists(xs, "ft.zip"))) for xs in lists)  # type: ignore[arg-type]
    if not parts:
        raise program_error("ft.zip needs at least one list")
    as_equal_lists(parts, "ft.zip")
    return parts


@operation
def product(xs: Any, ys: Any) -> Any:
    """`[[(x, y) for y in ys] for x in xs]`."""
    return trace_map(lambda x: trace_map(lambda y: (x, y), [ys], "ft.product"), [xs], "ft.product")


@operation
def gather(xs: Any, indices: Any) -> Any:
    """`[xs[i] for i in indices]`, at any depth of `indices`. `xs` may also be a tensor, indexed on axis 0.

    >>> ft.gather([10, 20, 30], [2, 2, 0]).to_lists()
    [30, 30, 10]
    """
    if tree.is_node(xs) or isinstance(xs, builtins.range | FractalTensor):
        lists, structure = as_equal_lists(xs, "ft.gather")
    else:
        lists, structure = [as_tensor(xs, "ft.gather")], None

    def pick(i: Any) -> Any:
        if i.shape:
            return trace_map(pick, [unstack(i)], "ft.gather")
        i = as_index(i, "an index of ft.gather")
        return tree.unflatten(structure, [leaf[i] for leaf in lists])

    if not isinstance(indices, tuple | list | builtins.range | FractalTensor):
        return pick(as_tensor(indices, "ft.gather"))
    positions, tree_of_lists = as_lists(indices, "ft.gather")
    if tree_of_lists is not None:
        raise program_error(f"ft.gather takes one list of indices, but got {describe_value(indices)}")
    # An empty Python list has no dtype of its own.
    return forall(pick, positions[0] if tree.flatten(indices)[0] else convert(positions[0], INT32))


@operation
def join(*lists: Any) -> Any:
    """The elements of the first list, then those of the next, and so on.

    >>> ft.join(ft.range(3), [7]).to_lists()
    [0, 1, 2, 7]
    """
    if not lists:
        raise program_error("ft.join needs at least one list")
    # An empty Python list has no type, and adds nothing.
    lists = tuple(xs for xs in lists if not isinstance(xs, list) or xs) or lists
    lists = tuple(pack(xs, "ft.join") if _holds_rows(xs, lists) else xs for xs in lists)
    trees = [_each(xs, "ft.join", lambda leaf: leaf) for xs in lists]
    leaves, structure = columns(trees, "the lists of ft.join")
    results = []
    for column in leaves:
        parts = alike(column, "the lists of ft.join")
        counts = [part.type.lengths[0] for part in parts]
        type = merged([part.type.element for part in parts]).listed(None if None in counts else sum(counts))
        results.append(parts[0] if len(parts) == 1 else apply("join", parts, type, parts[0].weak))
    return tree.unflatten(structure, results)


def _holds_rows(xs: Any, others: Sequence[Any]) -> bool:
    """Whether `xs` is a Python sequence of elements of one of `others`, as in `join(xss, [row])`, and so no tree."""
    if not isinstance(xs, tuple | list) or not holds_list(xs):
        return False
    structures = {tree.flatten(row)[1] for row in xs}
    return any(holds_list(other) and structures == {tree.flatten(other)[1]} for other in others)


@operation
def flatten(xss: Any) -> Any:
    """The lists of `xss`, one after another.

    >>> ft.flatten(ft.from_lists([[1, 2], [], [3]], depth=2)).to_lists()
    [1, 2, 3]
    """

    def one(leaf: TracedList) -> Any:
        outer, inner = leaf.type.lengths[:2]
        return relisted("flatten", [leaf], 2, (None if outer is None or inner is None else outer * inner,))

    if tree.is_node(xss) and holds_list(xss):
        lists = tree.flatten(xss)[0]
        if len(lists) > 1 and all(isinstance(xs, FractalTensor) and xs.depth > 1 for xs in lists):
            # Once flat, rows that did not line up could pass for lists that do.
            xss = trace_map(lambda row: zip(row)[0], [xss], "ft.flatten")
    return _each_nested(xss, "ft.flatten", one)


@operation
def transpose(xss: Any) -> Any:
    """Swaps the two outer levels. The inner lists must have one length.

    >>> ft.transpose(ft.from_lists([[1, 2], [3, 4]], depth=2)).to_lists()
    [[1, 3], [2, 4]]
    """
    if isinstance(xss, TracedTensor | np.ndarray):
        raise program_error("ft.transpose swaps the levels of a list; a tensor has .T and ft.permute")
    return _each_nested(xss, "ft.transpose", lambda leaf: relisted("transpose", [leaf], 2, leaf.type.lengths[1::-1]))


@operation
def chunk(xs: Any, size: Any) -> Any:
    """Consecutive groups of `size` elements; the last may be short.

    >>> ft.chunk([1, 2, 3, 4, 5], 2).to_lists()
    [[1, 2], [3, 4], [5]]
    """
    size = as_count(_positive(size, what := "the size of ft.chunk"), what)
    known = known_integer(size)

    def one(leaf: TracedList) -> Any:
        whole = leaf.type.lengths[0]
        if whole is None or known is None:
            return relisted("chunk", [leaf, size], 1, (None, None))
        return relisted("chunk", [leaf, size], 1, (-(-whole // known), None if whole % known else known))

    return _each(xs, "ft.chunk", one)


@operation
def deinterleave(xs: Any, n: Any) -> Any:
    """`[xs[k::n] for k in range(n)]`.

    >>> ft.deinterleave([1, 2, 3, 4, 5], 2).to_lists()
    [[1, 3, 5], [2, 4]]
    """
    count, known = _counted(_positive(n, what := "the count of ft.deinterleave"), what)

    def one(leaf: TracedList) -> Any:
        whole = leaf.type.lengths[0]
        inner = None if whole is None or known is None or whole % known else whole // known
        return relisted("deinterleave", [leaf, count], 1, (known, inner))

    return _each(xs, "ft.deinterleave", one)


@operation
def interleave(xss: Any) -> Any:
    """The inverse of `ft.deinterleave`: the first element of each list, then the second of each, and so on."""

    def one(leaf: TracedList) -> Any:
        outer, inner = leaf.type.lengths[:2]
        return relisted("interleave", [leaf], 2, (None if outer is None or inner is None else outer * inner,))

    return _each_nested(xss, "ft.interleave", one)


def _positive(value: Any, what: str) -> Any:
    if known_integer(value) is not None:
        static_integer(value, what, least=1)
    return value


@operation
def unstack(tensor: Any, axis: int = 0) -> Any:
    """The list of the slices of `tensor` along `axis`."""

    def one(leaf: Any) -> Any:
        x = as_tensor(leaf, "ft.unstack")
        x = move_axis(x, as_axis(axis, x.ndim, x), 0)
        return apply("unstack", [x], Type(x.type.dtype, x.shape[1:], x.shape[:1]), x.weak)

    return tree.map_leaves(one, tensor)


@operation
def stack(xs: Any, axis: int = 0) -> Any:
    """The tensor whose slices along `axis` are the elements of `xs`, whose length is known at compile time."""
    if isinstance(xs, tuple | list | builtins.range) and not holds_list(xs):
        if not len(xs):
            raise program_error("ft.stack needs at least one tensor")
        if all(isinstance(element, list) for element in xs):
            return stack_tensors(xs, axis, "ft.stack")
        leaves, structure = columns(xs, "the elements of ft.stack")
        return tree.unflatten(structure, [stack_tensors(column, axis, "ft.stack") for column in leaves])

    def one(leaf: TracedList) -> Any:
        count = leaf.type.lengths[0]
        if leaf.depth > 1:
            raise program_error(
                f"ft.stack takes a list of tensors, but got a {type_name(leaf)}",
                "Stack the inner lists first, with ft.map(ft.stack, xss).",
            )
        if count is None:
            raise program_error(
                f"ft.stack needs a length known at compile time, but that of this {type_name(leaf)} is not",
                "A window, an unstacked axis and a Python sequence have one; the lists in arguments do not.",
            )
        x = apply("stack", [leaf], Type(leaf.type.dtype, (count, *leaf.leaf_shape)), leaf.weak)
        return move_axis(x, 0, as_axis(axis, x.ndim, x))

    return _each(xs, "ft.stack", one)


def same_value(value: Tracer, **attributes: Any) -> Any:
    """`value` in a variable of its own."""
    result = apply("join" if value.type.depth else "reshape", [value], value.type, value.weak, **attributes)
    result.variable.name = value.variable.name
    current().origins[result.variable] = current().origins[value.variable]
    return result


@operation
def stop_gradient(x: Any) -> Any:
    """`x`, a value or a tree of them, through which no gradient flows."""
    return tree.map_leaves(lambda leaf: same_value(lift(leaf), frozen=True), x)
