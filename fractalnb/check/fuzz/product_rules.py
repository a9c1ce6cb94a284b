"""Rules that write products, in the arrangements that the specializer tiles, packs and chains."""

from __future__ import annotations

from collections.abc import Callable

from fractalnb.check.fuzz import tensor_rules
from fractalnb.check.fuzz.arguments import new_levels, weights, width
from fractalnb.check.fuzz.fitting import integer, listing
from fractalnb.check.fuzz.scope import Scope, Value
from fractalnb.check.fuzz.values import Random


def multiply(scope: Scope) -> None:
    """A product of two computed tensors, as in attention or a matrix state."""
    x = scope.tensor(lambda value: value.shape and value.kind != "bool")
    y = scope.tensor(lambda value: value.dtype == x.dtype and value.shape[-1:] == x.shape[-1:])
    if len(x.shape) == 1 and scope.chance(0.6):
        scope.let(f"ft.outer({x}, {y})", exact=False, bound=x.bound * y.bound)
        return
    right = f"{y}.mT" if len(y.shape) > 1 else str(y)
    code = scope.one_of(f"{x} @ {right}", f"ft.matmul({x}, {right})")
    scale = f" * {round(1 / max(x.shape[-1], 1), 3)}" if x.kind == "float" else ""
    scope.let(code + scale, exact=False, bound=x.bound * y.bound)


def _product(scope: Scope, x: Value, columns: int, terms: int) -> str:
    if scope.chance(0.2):
        return f"{x} @ {weights(scope, x.dtype, (columns, x.shape[-1]), terms)}.T"
    return f"{x} @ {weights(scope, x.dtype, (x.shape[-1], columns), terms)}"


def cell(scope: Scope) -> None:
    """Products of the element and the state with weights, summed and perhaps cut into gates."""
    own = [value for value in (*scope.states, *scope.elements) if not value.depth and value.shape and not value.used]
    first = own[0] if own else scope.tensor(lambda value: value.shape and value.kind != "bool")
    alike = [value for value in scope.visible()[::-1] if not value.depth and value.shape and value is not first]
    alike = [value for value in alike if (value.dtype, value.shape[:-1]) == (first.dtype, first.shape[:-1])]
    sources = [first, *sorted(alike, key=lambda value: value.used)[: scope.one_of(0, 1, 1, 1, 2)]]
    size = first.shape[-1] if scope.chance(0.8) else width(scope)
    gates = scope.one_of(1, 1, 2, 3, 4, 5) if first.kind == "float" and size < 100 else 1
    terms = sum(source.shape[-1] for source in sources)
    if len(sources) > 1 and scope.chance(0.3):
        sources = [scope.let(f"ft.concat([{listing(sources)}], axis=-1)", exact=False)]
    parts = [_product(scope, source, gates * size, terms) for source in sources]
    if scope.chance(0.6):
        parts.insert(scope.rng.randint(1, len(parts)), str(weights(scope, first.dtype, (gates * size,), 4)))
    total = scope.let(" + ".join(parts), exact=False, bound=4)
    if first.kind == "float" and scope.chance(0.15):
        total = scope.let(f"ft.layer_norm({total}, eps=0.5)", exact=False, bound=4)
    if gates > 1:
        cut = tensor_rules.cut(scope, total, gates, -1)
        pairs = [f"ft.sigmoid({gate}) * ft.tanh({other})" for gate, other in zip(cut[::2], cut[1::2], strict=False)]
        scope.let(" + ".join(pairs) + (f" - ft.tanh({cut[-1]})" if gates % 2 else ""), exact=False, bound=3)


def _is_float_row(value: Value) -> bool:
    return value.kind == "float" and bool(value.shape) and all(value.shape)


def chain(scope: Scope) -> None:
    """Products in a row, with or without something between them."""
    first = x = scope.tensor(_is_float_row)
    for later in reversed(range(scope.one_of(2, 2, 2, 3))):
        size = width(scope) if later or scope.chance(0.3) else first.shape[-1]
        code = _product(scope, x, size, x.shape[-1])
        if scope.chance(0.3):
            code += f" + {weights(scope, x.dtype, (size,), 4)}"
        between = ("{}", "ft.relu({})", "ft.gelu({})", "ft.softmax({}) * 4", "ft.layer_norm({}, eps=0.5)")
        residual = f"{{}} + {first}" if size == first.shape[-1] else "{}"
        x = scope.let(scope.one_of(*(between if later else ("{}", residual))).format(code), exact=False, bound=4)


def _memory(scope: Scope, query: Value) -> tuple[Value, Value]:
    """Keys and values for `query`: lists of blocks, which an enclosing loop's elements may each have their own of."""
    owner: Scope | None = scope
    while owner and not (owner.lists and isinstance(owner.lists[0].levels[0].lengths, int) and scope.chance(0.7)):
        owner = owner.outer
    outer = owner.lists[0].levels[:1] if owner and owner.lists[0].levels[0].lengths < 6 else ()
    levels, block = new_levels(scope, len(outer) + 1, outer, (0, 1, 1, 2, 2, 3)), width(scope)
    found = []
    for size in query.shape[-1], scope.one_of(query.shape[-1], query.shape[-1], width(scope)):
        found.append(scope.draft.argument(Random(query.dtype, (block, size), scale=1), levels))
        scope.draft.argument_values.pop()
        if owner and outer:
            found[-1] = owner.element(found[-1])
            owner.values.remove(found[-1])
    return found[0], found[1]


def attend(scope: Scope) -> None:
    """A fold over blocks in which one product feeds another, with or without a running softmax and a mask."""
    query = scope.tensor(lambda value: _is_float_row(value) and len(value.shape) < 3)
    keys, values = _memory(scope, query)
    lists = f"ft.zip({keys}, {values})"
    if scope.chance(0.3):
        taken = scope.one_of("{}[: {} % 3 + 1]", "{}[::-1][{} % 2 :]").format("{0}", integer(scope))
        lists = f"ft.zip({taken.format(keys)}, {taken.format(values)})"
    rows, block = query.shape[:-1], keys.shape[0]
    wide = query.dtype if query.dtype == "float64" or scope.chance(0.1) else "float32"
    lines = ["j, (k, v) = item", f"s = ({query} @ k.T).astype({wide!r}) * {round(query.shape[-1] ** -0.5, 2)}"]
    softmax = scope.chance(0.6)
    if scope.chance(0.4):
        limit = f"ft.arange({rows[0]})[:, None]" if rows else "3"
        hidden = "-float('inf')" if softmax else 0
        lines.append(
            f"s = ft.where(j * {block} + ft.arange({block}) <= {limit} + {integer(scope)} % 2 * 40, s, {hidden})"
        )
    zero = f"ft.zeros({(*rows, values.shape[1])}, {wide!r})"
    if softmax:
        lines += [
            "peak, total, out = state",
            "top = ft.maximum(peak, ft.max(s, axis=-1, keepdims=True))",
            "p, fade = ft.exp(s - top), ft.exp(peak - top)",
        ]
        result = "top, fade * total + ft.sum(p, axis=-1, keepdims=True), fade * out + p.astype(v.dtype) @ v"
        start, finish = (
            f"ft.full({(*rows, 1)}, -9, {wide!r}), ft.zeros({(*rows, 1)}, {wide!r}), {zero}",
            "{0}[2] / ({0}[1] + 0.5)",
        )
    else:
        weighed = scope.one_of("s", "ft.relu(s)", "ft.sigmoid(s)")
        result = f"{scope.one_of('', '0.5 * ')}state + {weighed}.astype(v.dtype) @ v"
        start, finish = zero, f"{{0}} * {round(block**-0.5, 2)}"
    function = scope.define(scope.function(), "absorb", "state, item", result, lines)
    last = scope.draft.name("last")
    code = f"ft.fold({function}, ft.enumerate({lists}), init=({start}){', reverse=True' * scope.chance(0.15)})"
    scope.draft.namespace[last] = scope.evaluate(code)
    scope.lines.append(f"{last} = {code}")
    scope.let(f"({finish.format(last)}).astype({query.dtype!r})", exact=False, bound=4)


def total(scope: Scope) -> None:
    """A reduction, over a nest of its own, of joined rows or of their outer products: the forms of a gradient."""
    levels, dtype = new_levels(scope, scope.one_of(1, 2, 2), (), (1, 1, 2, 3, 5)), scope.draft.dtype
    sizes = [scope.one_of(64, 64, 65, 72, 128) for _ in range(scope.one_of(2, 2, 3))]
    lists = [scope.draft.argument(Random(dtype, (size,), scale=1), levels) for size in sizes]
    names = [scope.draft.name("piece") for _ in lists]
    term = f"ft.concat([{', '.join(scope.one_of('{}', '{}', '-{}').format(name) for name in names)}])"
    if outer := scope.chance(0.4):
        term = f"ft.outer({names[0]}[: {scope.one_of(8, 24, 33)}], {term})"
    for level in range(len(levels)):
        items = [
            f"{name}s" if level + 1 < len(levels) else str(whole) for name, whole in zip(names, lists, strict=True)
        ]
        reduction = "sum" if outer or level else scope.one_of("sum", "sum", "max", "min")
        term, names = f"ft.{reduction}(ft.map(lambda {', '.join(names)}: {term}, {', '.join(items)}))", items
    scope.let(term, exact=False, bound=16)


RULES: dict[Callable[[Scope], None], float] = {multiply: 1.5, cell: 1, chain: 0.3}
