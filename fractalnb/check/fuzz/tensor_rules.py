"""Rules that write one operation on tensors. Each keeps its operands inside the domain where results are stable."""

from __future__ import annotations

import math
from collections.abc import Callable

from fractalnb.check.fuzz.arguments import any_dtype, leaf_shape
from fractalnb.check.fuzz.fitting import as_dtype, as_shape, condition, integer
from fractalnb.check.fuzz.scope import Scope, Unsuitable, Value

_SQUASHING = (
    *(f"ft.{name}({{0}})" for name in ("tanh", "sigmoid", "sin", "cos", "erf")),
    "ft.exp(-ft.abs({0}))",
    "ft.rsqrt(1 + {0} * {0})",
    "(1 + ft.abs({0})) ** -1.5",
)
_SMOOTH = (
    *(f"ft.{name}({{0}})" for name in ("softplus", "gelu", "silu")),
    "ft.log(2 + ft.abs({0}))",
    "ft.log1p(ft.abs({0}))",
    "ft.sqrt(0.5 + ft.abs({0}))",
    "{0} * 0.3 + 0.1",
    "ft.tanh({0}) ** 2",
)
_SELECTING = ("-{0}", "ft.abs({0})", "ft.relu({0})", "ft.clip({0}, -1, 1.5)", "ft.minimum({0}, 0.5)")
_STEPS = ("ft.floor({0})", "ft.sign({0})", "{0} // 0.75", "ft.floor({0} * 2) % -3", "ft.isnan({0})")
_ON_INTEGERS = (
    "-{0}",
    "~{0}",
    "ft.abs({0})",
    "ft.sign({0})",
    "{0} // 2",
    "{0} % 3",
    "{0} * 3 + 1",
    "{0} ** 2",
    "5 - {0}",
)
_ON_TWO_INTEGERS = (
    *(f"{{0}} {symbol} {{1}}" for symbol in ("+", "-", "*", "//", "%", "&", "|", "^")),
    "ft.maximum({0}, {1})",
    "ft.minimum({0}, {1})",
    "{0} ** ({1} % 3)",
)
_ON_TWO_BOOLEANS = ("{0} & {1}", "{0} | {1}", "{0} ^ ~{1}", "{0} + {1}", "{0} * {1}", "ft.maximum({0}, {1})")


def _is_float(value: Value) -> bool:
    return value.kind == "float"


def _partner(scope: Scope, first: Value, exact: bool = False) -> Value:
    """Another tensor that broadcasts to `first`, and is of its kind."""
    other = scope.find(lambda value: value is not first and not value.depth and (value.exact or not exact)) or first
    other = as_shape(scope, other, first.shape)
    promotes = other.kind == first.kind and "uint64" not in (first.dtype, other.dtype)
    return other if promotes and scope.chance(0.5) else as_dtype(scope, other, first.dtype)


def unary(scope: Scope) -> None:
    x = scope.tensor()
    if x.kind != "float":
        scope.let((scope.one_of(*_ON_INTEGERS) if x.kind == "integer" else "~{0}").format(x))
    elif scope.chance(0.2):
        scope.let(scope.one_of(*_SELECTING).format(x), x)
    elif scope.chance(0.5):
        scope.let(scope.one_of(*_SQUASHING).format(x), exact=False, bound=1)
    else:
        scope.let(scope.one_of(*_SMOOTH).format(x), exact=False, bound=x.bound + 1)


def step_function(scope: Scope) -> None:
    x = scope.tensor(lambda value: _is_float(value) and value.exact)
    scope.let(scope.one_of(*_STEPS).format(x), bound=x.bound * 1.5 + 1)


def binary(scope: Scope) -> None:
    x = scope.tensor()
    y = _partner(scope, x, exact=x.kind != "float")
    x, y = (x, y) if scope.chance(0.7) else (y, x)
    if x.kind != "float":
        scope.let(scope.one_of(*(_ON_TWO_INTEGERS if x.kind == "integer" else _ON_TWO_BOOLEANS)).format(x, y))
        return
    larger, both = max(x.bound, y.bound), x.exact and y.exact
    code, bound, exact = scope.one_of(
        ("{0} + {1}", x.bound + y.bound, False),
        ("{0} - {1}", x.bound + y.bound, False),
        ("{0} * {1}", x.bound * y.bound, False),
        ("{0} / (1 + ft.abs({1}))", x.bound, False),
        ("ft.logaddexp({0}, {1})", larger + 1, False),
        ("ft.maximum({0}, {1})", larger, both),
        ("ft.minimum({0}, {1})", larger, both),
    )
    scope.let(code.format(x, y), exact=exact, bound=bound)


def compare(scope: Scope) -> None:
    x = scope.tensor(lambda value: value.exact)
    scope.let(f"{x} {scope.one_of('<', '<=', '>', '>=', '==', '!=')} {_partner(scope, x, exact=True)}")


def select(scope: Scope) -> None:
    x = scope.tensor()
    y = _partner(scope, x, exact=x.kind != "float")
    flags = scope.find(lambda value: value.kind == "bool" and not value.depth)
    flags = as_shape(scope, flags, x.shape) if flags else condition(scope)
    scope.let(f"ft.where({flags}, {x}, {y})", exact=x.exact and y.exact, bound=max(x.bound, y.bound))


def convert(scope: Scope) -> None:
    as_dtype(scope, scope.tensor(), any_dtype(scope))


def reduce(scope: Scope) -> None:
    x = scope.tensor(lambda value: value.shape and all(value.shape))
    axis = scope.rng.randrange(-len(x.shape), len(x.shape))
    along = scope.one_of(f", axis={axis}", f", axis={axis}", f", axis={axis}, keepdims=True", "")
    name = scope.one_of("sum", "max", "min", "argmax", "mean", "var", "logsumexp", "any", "all")
    if name in ("argmax", "any", "all") and not x.exact:
        raise Unsuitable
    if name in ("mean", "var", "logsumexp") and x.kind != "float":
        x = as_dtype(scope, x, scope.draft.dtype)
    growth = {"sum": math.prod(x.shape) ** 0.5, "var": x.bound, "logsumexp": 2}.get(name, 1)
    scope.let(f"ft.{name}({x}{along})", exact=x.exact and name in ("max", "min"), bound=x.bound * growth)


def normalize(scope: Scope) -> None:
    x = scope.tensor(lambda value: _is_float(value) and value.shape and all(value.shape))
    axis = scope.rng.randrange(len(x.shape))
    code, bound = scope.one_of(
        (f"ft.softmax({x}, axis={axis})", 1),
        (f"ft.log_softmax({x})", x.bound + 4),
        (f"ft.layer_norm({x}, eps=0.5)", 3),
    )
    scope.let(code, exact=False, bound=bound)


def _slice(scope: Scope, size: int) -> str:
    start = scope.rng.randint(0, max(size - 1, 0))
    return scope.one_of(":", f"{start}:", f":{start + 1}", "::-1", "::2", f"{start}::-2", str(start) if size else ":")


def rearrange(scope: Scope) -> None:
    x = scope.tensor()
    rank = len(x.shape)
    options = [f"{x}[None]", f"{x}[..., None]", f"ft.broadcast_to({x}, {(2, *x.shape)})"] if rank < 3 else []
    if rank:
        order = tuple(scope.rng.sample(range(rank), rank))
        slices = [f"{x}[{', '.join(_slice(scope, size) for size in x.shape)}]" for _ in range(3)]
        shapes = [f"{x}.reshape({x.shape[::-1]})", f"ft.reshape({x}, (-1, {scope.one_of(1, 2, 3)}))"]
        options += [f"{x}.T", f"ft.permute({x}, {order})", *slices, *shapes]
    scope.let(scope.one_of(*options), x)


def take(scope: Scope) -> None:
    x = scope.tensor(lambda value: value.shape and all(value.shape))
    axis = scope.rng.randrange(len(x.shape))
    index = scope.find(lambda value: value.kind == "integer" and not value.depth) if scope.chance(0.3) else None
    code = str(index or integer(scope)) + ("" if scope.reckless() else f" % {x.shape[axis]}")
    scope.let(f"{x}[{':, ' * axis}{code}]", x)


def concatenate(scope: Scope) -> None:
    x = scope.tensor()
    y = _partner(scope, x, exact=x.kind != "float")
    other = str(y) if y.shape == x.shape else f"ft.broadcast_to({y}, {x.shape})"
    name = "concat" if x.shape and scope.chance(0.7) else "stack"
    axis = scope.rng.randrange(len(x.shape) + (name == "stack"))
    parts = scope.one_of(f"{x}, {other}", f"{other}, {x}, {x}")
    scope.let(f"ft.{name}([{parts}], axis={axis})", exact=x.exact and y.exact, bound=max(x.bound, y.bound))


def cut(scope: Scope, x: Value, sections: int | list[int], axis: int) -> list[Value]:
    code = f"ft.split({x}, {sections}, axis={axis})"
    parts = [scope.declare(part, exact=x.exact, bound=x.bound) for part in scope.evaluate(code)]
    scope.lines.append(f"{', '.join(part.name for part in parts)} = {code}")
    return parts


def split(scope: Scope) -> None:
    x = scope.tensor(lambda value: max(value.shape, default=0) > 1)
    size = max(x.shape)
    cut(scope, x, 2 if size % 2 == 0 else [scope.rng.randrange(1, size)], x.shape.index(size))


def create(scope: Scope) -> None:
    dtype, shape, size = any_dtype(scope), leaf_shape(scope), scope.one_of(2, 3, 4)
    options = [
        f"ft.ones({shape}, {dtype!r})",
        f"ft.full({shape}, 1.5, {scope.draft.dtype!r})",
        f"ft.eye({size}, dtype={dtype!r})",
        f"ft.arange({size})",
        f"ft.asarray([0.5, -1.25, 2.0], {scope.draft.dtype!r})",
    ]
    if like := scope.find(lambda value: not value.depth):
        options += [f"ft.zeros_like({like.name})", f"ft.ones_like({like.name})", f"ft.full_like({like.name}, 1)"]
    scope.let(scope.one_of(*options))


def find_peak(scope: Scope) -> None:
    """However a number is rounded, the largest of some equals one of them."""
    x = scope.tensor(lambda value: value.kind == "float" and value.shape and all(value.shape))
    y = scope.let(f"ft.tanh({x}) * 0.7 + {x}", exact=False, bound=x.bound + 1)
    scope.let(f"ft.max(({y} == ft.{scope.one_of('max', 'min')}({y})).astype('int32'))")


RULES: dict[Callable[[Scope], None], float] = {
    unary: 6,
    step_function: 2,
    binary: 6,
    compare: 2,
    select: 1.5,
    convert: 1,
    reduce: 4,
    normalize: 1.5,
    rearrange: 3,
    take: 1,
    concatenate: 1,
    split: 0.7,
    create: 1.2,
}
