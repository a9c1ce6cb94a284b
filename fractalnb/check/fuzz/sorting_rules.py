"""Rules that write a sort, a grouping, or a change of some elements."""

from __future__ import annotations

from collections.abc import Callable

from fractalnb.check.fuzz.list_rules import some_number
from fractalnb.check.fuzz.scope import Scope, Value
from fractalnb.check.fuzz.values import Random


def _numbers(scope: Scope, xs: Value) -> str:
    """A number for each element of `xs`, which no rounding decides."""
    if xs.exact and xs.depth == 1 and 0 not in xs.shape and scope.chance(0.8):
        return f"ft.map(lambda x: x[{', '.join('0' * len(xs.shape))}], {xs})" if xs.shape else str(xs)
    if xs.depth > 1 and scope.chance(0.7):
        return f"ft.map(ft.length, {xs})"
    return f"ft.map(lambda i: (i * 5 + {some_number(scope, 0, 3)}) % 7, ft.range(ft.length({xs})))"


def _keys(scope: Scope, xs: Value, count: str) -> str:
    inside = "" if scope.reckless() else f" % ({count})"
    return f"ft.map(lambda x: x.astype('int32'){inside}, {_numbers(scope, xs)})"


def _falling(scope: Scope) -> str:
    return ", descending=True" * scope.chance(0.4)


def sort(scope: Scope) -> None:
    xs = scope.pick(lambda value: value.depth)
    pairs = f"({_numbers(scope, xs)}, {xs})"
    scope.let(f"ft.sort({pairs}, lambda pair: pair[0]{_falling(scope)})[1]", xs, xs.levels[:1])


def order(scope: Scope) -> None:
    xs = scope.pick(lambda value: value.depth)
    numbers = _numbers(scope, xs)
    if scope.chance(0.15):  # long enough for a radix sort
        numbers = f"ft.flatten(ft.repeat({numbers}, 90))"
    elif scope.chance(0.5):
        scope.let(f"ft.argsort({numbers}{_falling(scope)})", levels=xs.levels[:1])
        return
    scope.let(f"ft.top_k({numbers}, {some_number(scope, 0, 4)})[1]")


def order_tensor(scope: Scope) -> None:
    x = scope.tensor(lambda value: value.shape)
    k, part = scope.rng.randint(0, x.shape[-1]), scope.one_of(0, 1) * x.exact
    options = [f"ft.sort({x}{_falling(scope)})", f"ft.top_k({x}, {k})[{part}]", *[f"ft.argsort({x})"] * x.exact]
    scope.let(scope.one_of(*options), x)


def group(scope: Scope) -> None:
    xs, count = scope.pick(lambda value: value.depth), some_number(scope, 1, 4)
    scope.let(f"ft.group_by({_keys(scope, xs, count)}, {xs}, {count})", xs)


def scatter(scope: Scope) -> None:
    xs, count = scope.pick(lambda value: value.depth == 1 and value.kind != "bool"), scope.one_of(1, 2, 3)
    whole = f"ft.ones({(count, *xs.shape)}, {xs.dtype!r})"
    whole = whole if scope.chance(0.5) else f"ft.join(ft.unstack({whole}), {xs})"
    scope.let(f"ft.scatter_add({whole}, {_keys(scope, xs, str(count))}, {xs})", exact=False, bound=4 * xs.bound)


def update(scope: Scope) -> None:
    whole = scope.pick(lambda value: (value.depth or value.shape) and value.kind != "bool")
    count = whole.known_length if whole.depth else whole.shape[0]
    if whole.depth and not count and not scope.reckless():
        whole, count = scope.let(f"ft.join({whole}, ft.repeat({whole}.get(0, 1), 2))", whole), 2
    first, second = (some_number(scope, -(count or 2), (count or 2) - 1) for _ in "ab")
    if whole.depth < 2 and scope.chance(0.5):
        code = f"{whole}.at[{first}].add({whole}[{second}])"
        scope.let(code, None, whole.levels, exact=False, bound=2 * whole.bound)
    else:
        scope.let(f"{whole}.at[{first}].set({whole}[{second}])", whole, whole.levels[:1])


def chosen_matrix(scope: Scope) -> None:
    """A product with one of a few matrices, as in a mixture of experts."""
    xs = scope.pick(lambda value: value.depth == 1 and value.kind == "float" and len(value.shape) == 1)
    count, width = scope.one_of(1, 2, 3), xs.shape[0]
    ws = scope.draft.argument(
        Random(xs.dtype, (count, width, scope.one_of(width, 32)), scale=max(width, 1) ** -0.5), stem="w"
    )
    keys = _keys(scope, xs, str(count))
    grouped = f"ft.map(lambda ys, w: ft.map(lambda y: y @ w, ys), ft.group_by({keys}, {xs}, {count}), ft.unstack({ws}))"
    code = scope.one_of(f"ft.map(lambda y, j: y @ {ws}[j], {xs}, {keys})", grouped)
    scope.let(code, exact=False, bound=2 * xs.bound)


RULES: dict[Callable[[Scope], None], float] = {
    sort: 2,
    order: 1.5,
    order_tensor: 1.5,
    group: 2,
    scatter: 1.5,
    update: 1.5,
    chosen_matrix: 1.5,
}
