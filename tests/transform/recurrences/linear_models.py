"""Linear recurrences with a matrix state, as people write them, and their data. A list's name says what it holds."""

import inspect

import ml_dtypes  # noqa: F401  (which teaches NumPy the name "bfloat16")
import numpy as np

import fractalnb as ft
from fractalnb.ir.skeleton import walk
from fractalnb.transform.pipeline import optimize

outer = ft.outer


def wide(x):
    return x.astype(np.promote_types(x.dtype, "float32"))


def delta(s, k, v, b):
    return s + outer(k, b * (v - k @ s))


def householder(k, b):
    return ft.eye(k.shape[0], dtype=wide(k).dtype) - b * outer(k, k)


# The step of one head. `k` and `a` have length 1, `v` and `w` are values, `g` is negative, and `b` is from 0 to 1.
STEPS = {
    "no decay": lambda s, k, v: s + outer(k, v),
    "number": lambda s, k, v, g, b: ft.exp(g) * s + b * outer(k, v),
    "constant": lambda s, k, v: 0.9 * s + outer(k, v),
    "signed": lambda s, k, v, b: (2 * b - 1) * s + outer(k, v),
    "rows": lambda s, k, v, a: ft.exp(-abs(wide(a)))[:, None] * s + k[:, None] * v,
    "sigmoid rows": lambda s, k, v, a: ft.sigmoid(wide(a) + 2)[:, None] * s + k[:, None] * v,
    "diagonal matrix": lambda s, k, v, a: ft.diag(ft.sigmoid(wide(a) + 2)) @ s + outer(k, v),
    "scaled identity": lambda s, k, v, a: (ft.eye(len(a), dtype=a.dtype) * ft.sigmoid(a + 2)) @ s + outer(k, v),
    "columns": lambda s, k, v, w: s * ft.exp(-abs(wide(w)) / 8) + outer(k, v),
    "rows and columns": lambda s, k, v, a, w: (3 * a)[:, None] * s * ft.tanh(w) + outer(k, v),
    "outer gate": lambda s, k, v, a, w: outer(ft.sigmoid(wide(a)), ft.sigmoid(wide(w) + 3)) * s + outer(k, v),
    "reset": lambda s, k, v, g, b: ft.where(b > 0.9, 0, ft.exp(g) * s) + outer(k, v),
    "reset by a factor": lambda s, k, v, b: (b < 0.9) * s + outer(k, v),
    "reset and delta": lambda s, k, v, g, b: delta(ft.where(g < -0.2, 0, s), k, v, b),
    "skipped tokens": lambda s, k, v, g, b: ft.where(b > 0.3, ft.exp(g) * s + outer(k, v), s),
    "moving mean": lambda s, k, v, b: s + b * (outer(k, v) - s),
    "divided": lambda s, k, v, b: (s + outer(k, v)) / (1 + wide(b) / 8),
    "delta": delta,
    "delta by sums": lambda s, k, v, b: s + k[:, None] * (b * (v - ft.sum(k[:, None] * s, 0))),
    "delta by a gradient": lambda s, k, v, b: s - b * ft.grad(lambda s: ft.sum((k @ s - v) ** 2) / 2)(s),
    "gated delta": lambda s, k, v, g, b: delta(ft.exp(g) * s, k, v, b),
    "reflection alone": lambda s, k, b: householder(k, 2 * b) @ s,
    "reflection": lambda s, k, v, g, b: ft.exp(g) * householder(k, b) @ s + b * outer(k, v),
    "reflection, transposed": lambda s, k, v, g, b: s @ (ft.exp(g) * householder(k, b)) + b * outer(v, k),
    "delta and rows": lambda s, k, v, a, b: delta(ft.exp(-abs(wide(a)))[:, None] * s, k, v, b),
    "reflection and rows": lambda s, k, v, a, b: (
        householder(k, b) @ ft.diag(ft.exp(-abs(wide(a)))) @ s + b * outer(k, v)
    ),
    "two gates": lambda s, k, v, a, w: (
        (t := ft.sigmoid(a + 3)[:, None] * s) + outer(k, w * v - (ft.sigmoid(a) * k) @ t)
    ),
    "diagonal and low rank, transposed": lambda s, k, v, a, b: (
        s @ (ft.diag(ft.exp(-abs(wide(a)))) - outer(k, k * b)) + outer(v, a)
    ),
    "two deltas": lambda s, k, v, a, w, g, b: delta(delta(ft.exp(g) * s, k, v, b), a, w, b),
    "three deltas": lambda s, k, v, a, w, b: delta(delta(delta(s, k, v, b), a, w, b), k[::-1], w, b),
    "rank 2": lambda s, k, v, a, w, g: ft.exp(g) * s + ft.stack([k, a]).T @ ft.stack([v, w]),
    "delta of rank 2": lambda s, k, v, a, w, b: (
        s + (keys := ft.stack([k, a])).T @ (b / 2 * (ft.stack([v, w]) - keys @ s))
    ),
}


def one_head(name, reverse=False, before=False):
    """A program from the first states and the lists to the last states and the reads, which may be `before` a step."""
    step = STEPS[name]
    names = list(inspect.signature(step).parameters)[1:]

    def token(s, x):
        new = step(s, **{name: x[name] for name in names})
        read = s if before else new
        return new, (read @ x["q"] if "transposed" in name else x["q"] @ read).astype(x["q"].dtype)

    def program(starts, lists):
        return ft.map(lambda s, xs: ft.map_accum(token, xs, init=s, reverse=reverse), starts, lists)

    return ft.program(program)


def decayed(decay):
    """As `one_head`, with a list `d` that the function makes a decay of."""

    def token(s, x):
        s = decay(x["d"]) * s + outer(x["k"], x["v"])
        return s, x["q"] @ s

    return ft.program(lambda starts, lists: ft.map(lambda s, xs: ft.map_accum(token, xs, init=s), starts, lists))


def draw(name, rng, tokens, rows, columns):
    if name in "qka":
        x = rng.normal(size=(*tokens, rows))
        return x / np.linalg.norm(x, axis=-1, keepdims=True)
    if name in "vw":
        return rng.normal(size=(*tokens, columns))
    return rng.random(tokens) if name == "b" else -abs(rng.normal(size=tokens if name == "g" else (*tokens, rows))) / 8


def listed(name, x, dtype, lengths):
    """The logarithms of decays, `g` for a head and `r` for its rows, have at least 32 bits."""
    return ft.from_lengths(x.astype(np.promote_types(dtype, "float32") if name in "gr" else dtype), lengths)


def head_data(name, dtype="float64", rows=8, columns=9, lengths=(67, 0, 3), **given):
    rng, names = np.random.default_rng(0), ["q", *list(inspect.signature(STEPS[name]).parameters)[1:]]
    lists = {each: draw(each, rng, (sum(lengths),), rows, columns) for each in names} | given
    starts = rng.normal(size=(len(lengths), *((columns, rows) if "transposed" in name else (rows, columns))))
    starts = ft.from_dense(starts.astype(np.promote_types(dtype, "float32")), 1)
    return starts, {each: listed(each, x, dtype, lengths) for each, x in lists.items()}


# Functions of one sequence, whose leaves have a row for each head.
SPELLINGS, MODELS = {}, {}


def spelling(function):
    """One more way to write `plain`."""
    return SPELLINGS.setdefault(function.__name__, function)


def model(function):
    return MODELS.setdefault(function.__name__, function)


def batched(function):
    return ft.program(lambda *lists: ft.map(function, *lists))


def model_data(function, dtype="float64", rows=8, columns=8, lengths=(67, 0, 3), heads=2):
    rng, names = np.random.default_rng(0), [name[0] for name in inspect.signature(function).parameters]
    return [listed(name, draw(name, rng, (sum(lengths), heads), rows, columns), dtype, lengths) for name in names]


def zero(ks, vs):
    return ft.zeros((*ks.leaf_shape, vs.leaf_shape[-1]), np.promote_types(ks.dtype, "float32"))


def written(k, v):
    return k[:, :, None] * v[:, None, :]


def update(s, k, v, g):
    return ft.exp(g)[:, None, None] * s + written(k, v)


def read(q, s):
    return (q[:, None, :] @ s)[:, 0].astype(q.dtype)


def step(s, x):
    s = update(s, *x[1:])
    return s, read(x[0], s)


def head_step(s, q, k, v, g):
    s = ft.exp(g) * s + outer(k, v)
    return s, (q @ s).astype(q.dtype)


@spelling
def plain(qs, ks, vs, gs):
    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def transposed(qs, ks, vs, gs):
    def step(s, x):
        q, k, v, g = x
        s = update(s, v, k, g)
        return s, ft.sum(s * q[:, None, :], -1).astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(vs, ks))[1]


@spelling
def by_einsum(qs, ks, vs, gs):
    def step(s, x):
        q, k, v, g = x
        s = ft.einsum("h,hkv->hkv", ft.exp(g), s) + ft.einsum("hk,hv->hkv", k, v)
        return s, ft.einsum("hkv,hk->hv", s, q).astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def heads_last(qs, ks, vs, gs):
    def step(s, x):
        q, k, v, g = x
        s = ft.exp(g) * s + k.T[:, None] * v.T
        return s, ft.sum(s * q.T[:, None], 0).T.astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, gs), init=ft.permute(zero(ks, vs), (1, 2, 0)))[1]


@spelling
def heads_outside(qs, ks, vs, gs):
    heads = [ft.transpose(ft.map(ft.unstack, xs)) for xs in (qs, ks, vs, gs)]
    start = zero(ks, vs)[0]
    yss = ft.map(lambda *xs: ft.map_accum(lambda s, x: head_step(s, *x), xs, init=start)[1], *heads)
    return ft.map(ft.stack, ft.transpose(yss))


@spelling
def heads_in_a_list(qs, ks, vs, gs):
    def step(ss, x):
        ss, ys = ft.map(head_step, ss, *map(ft.unstack, x))
        return ss, ft.stack(ys)

    return ft.map_accum(step, (qs, ks, vs, gs), init=ft.unstack(zero(ks, vs)))[1]


@spelling
def heads_mapped_in_the_step(qs, ks, vs, gs):
    def step(s, x):
        ss, ys = ft.map(head_step, ft.unstack(s), *map(ft.unstack, x))
        return ft.stack(ss), ft.stack(ys)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def heads_mapped_in_parts(qs, ks, vs, gs):
    def for_heads(function, *tensors):
        return ft.stack(ft.map(function, *map(ft.unstack, tensors)))

    def step(s, x):
        q, k, v, g = x
        s = ft.exp(g)[:, None, None] * s + for_heads(outer, k, v)
        return s, for_heads(ft.matmul, q, s).astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def heads_mapped_in_the_update(qs, ks, vs, gs):
    def step(s, x):
        s = ft.stack(ft.map(lambda s, k, v, g: ft.exp(g) * s + outer(k, v), *map(ft.unstack, (s, *x[1:]))))
        return s, read(x[0], s)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def flat_state(qs, ks, vs, gs):
    shape = zero(ks, vs).shape

    def step(flat, x):
        flat = update(flat.reshape(shape), *x[1:]).reshape(-1)
        return flat, read(x[0], flat.reshape(shape))

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs).reshape(-1))[1]


@spelling
def expanded_decay(qs, ks, vs, gs):
    start = zero(ks, vs)
    rates = ft.broadcast_to(ft.ones((len(start), 1, 1), start.dtype), start.shape)

    def step(s, x):
        q, k, v, g = x
        s = ft.exp(ft.broadcast_to(g, k.shape[::-1]).T[..., None] * rates) * s + written(k, v)
        return s, read(q, s)

    return ft.map_accum(step, (qs, ks, vs, gs), init=start)[1]


@spelling
def scan_then_map(qs, ks, vs, gs):
    return ft.map(read, qs, ft.scan(lambda s, x: update(s, *x), (ks, vs, gs), init=zero(ks, vs)))


@spelling
def products_first(qs, ks, vs, gs):
    products = ft.map(lambda k, v: written(wide(k), v), ks, vs)
    states = ft.scan(lambda s, x: ft.exp(x[1])[:, None, None] * s + x[0], (products, gs), init=zero(ks, vs))
    return ft.map(read, qs, states)


def pairs(ks, vs, gs):
    return ft.map(lambda k, v, g: (ft.exp(g)[:, None, None], written(wide(k), v)), ks, vs, gs)


def compose(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


@spelling
def associative(qs, ks, vs, gs):
    return ft.map(read, qs, ft.associative_scan(compose, pairs(ks, vs, gs))[1])


@spelling
def no_init(qs, ks, vs, gs):
    return ft.map(read, qs, ft.scan(compose, pairs(ks, vs, gs))[1])


@spelling
def by_index(qs, ks, vs, gs):
    return ft.map_accum(lambda s, t: step(s, (qs[t], ks[t], vs[t], gs[t])), ft.range(ft.length(qs)), zero(ks, vs))[1]


@spelling
def reversed_twice(qs, ks, vs, gs):
    return ft.map_accum(step, [xs[::-1] for xs in (qs, ks, vs, gs)], init=zero(ks, vs), reverse=True)[1][::-1]


@spelling
def output_in_the_state(qs, ks, vs, gs):
    start = zero(ks, vs), ft.zeros(vs.leaf_shape, vs.dtype)
    return ft.scan(lambda state, x: step(state[0], x), (qs, ks, vs, gs), init=start)[1]


@spelling
def checkpointed_step(qs, ks, vs, gs):
    return ft.map_accum(ft.checkpoint(step), (qs, ks, vs, gs), init=zero(ks, vs))[1]


@spelling
def checkpointed_layer(qs, ks, vs, gs):
    return ft.checkpoint(plain)(qs, ks, vs, gs)


@model
def heads_in_a_tuple(qs, ks, vs, gs):
    def step(ss, x):
        ss, ys = zip(*(head_step(s, *(each[h] for each in x)) for h, s in enumerate(ss)))
        return ss, ft.stack(ys)

    return ft.map_accum(step, (qs, ks, vs, gs), init=(zero(ks, vs)[0],) * ks.leaf_shape[0])[1]


@model
def running_sum(qs, ks, vs):
    return ft.map(read, qs, ft.cumsum(ft.map(written, ks, vs)))


@model
def running_sum_from_the_end(qs, ks, vs):
    products = ft.map(lambda k, v: written(wide(k), v), ks, vs)
    return ft.map(read, qs, ft.scan(lambda a, b: a + b, products, reverse=True))


@model
def exclusive_sum(qs, ks, vs):
    return ft.map(read, qs, ft.shift(ft.cumsum(ft.map(lambda k, v: written(wide(k), v), ks, vs)), 1))


@model
def last_state(ks, vs, gs):
    return ft.fold(lambda s, x: update(s, *x), (ks, vs, gs), init=zero(ks, vs))


@model
def never_read(ks, vs, gs):
    return ft.map_accum(lambda s, x: (update(s, *x), 2 * x[1]), (ks, vs, gs), init=zero(ks, vs))


@model
def two_decays(qs, ks, vs, gs):
    def step(state, x):
        q, k, v, g = x
        quick, slow = update(state[0], k, v, g), update(state[1], k, v, g / 4)
        return (quick, slow), read(q, quick - slow / 2)

    return ft.map_accum(step, (qs, ks, vs, gs), init=(zero(ks, vs),) * 2)[1]


@model
def one_state_keys_another(qs, ks, vs, gs):
    def step(state, x):
        q, k, v, g = x
        first = update(state[0], k, k, g)
        second = update(state[1], read(q, first), v, g)
        return (first, second), read(q, second)

    return ft.map_accum(step, (qs, ks, vs, gs), init=(zero(ks, ks), zero(ks, vs)))[1]


@model
def reset_by_document(qs, ks, vs, gs):
    def step_in(state, x):
        document = (x[3][0] * 5).astype("int32")
        s, y = step(ft.where(document == state[1], state[0], 0), x)
        return (s, document), y

    return ft.map_accum(step_in, (qs, ks, vs, gs), init=(zero(ks, vs), 0))[1]


@model
def normalized(qs, ks, vs):
    def step(state, x):
        (s, z), (q, k, v) = state, x
        q, k = ft.softplus(q), ft.softplus(k)
        s, z = s + written(k, v), z + k
        return (s, z), (read(q, s) / ft.sum(q * z, -1, keepdims=True)).astype(v.dtype)

    return ft.map_accum(step, (qs, ks, vs), init=(zero(ks, vs), zero(ks, vs)[..., 0]))[1]


@model
def normalized_sums(qs, ks, vs):
    qs, ks = ft.map(ft.softplus, qs), ft.map(ft.softplus, ks)
    ss, zs = ft.cumsum(ft.map(lambda k, v: written(wide(k), v), ks, vs)), ft.cumsum(ks)
    return ft.map(lambda q, s, z: read(q, s) / ft.sum(q * z, -1, keepdims=True), qs, ss, zs)


@model
def running_mean(qs, ks, vs):
    def step(state, x):
        (s, count), (q, k, v) = state, x
        s = s + (written(k, v) - s) / (count + 1)
        return (s, count + 1), read(q, s)

    return ft.map_accum(step, (qs, ks, vs), init=(zero(ks, vs), 0))[1]


@model
def mlstm(qs, ks, vs, gs, bs):
    def step(state, x):
        (c, n, m), (q, k, v, f, i) = state, x
        top = ft.maximum(f + m, i)
        f, i = ft.exp(f + m - top), ft.exp(i - top)
        c, n = f[:, None, None] * c + i[:, None, None] * written(k, v), f[:, None] * n + i[:, None] * k
        return (c, n, top), (read(q, c) / ft.maximum(abs(ft.sum(n * q, -1)), ft.exp(-top))[:, None]).astype(q.dtype)

    start = zero(ks, vs)
    return ft.map_accum(step, (qs, ks, vs, gs, bs), init=(start, start[..., 0], start[:, 0, 0]))[1]


@model
def retnet(qs, ks, vs):
    gamma = 1 - 2.0 ** (-5 - ft.arange(ks.leaf_shape[0]))

    def step(s, x):
        s = gamma[:, None, None] * s + written(*x[1:])
        return s, ft.layer_norm(read(x[0], s))

    return ft.map_accum(step, (qs, ks, vs), init=zero(ks, vs))[1]


@model
def rwkv6(qs, ks, vs, rs):
    bonus = np.linspace(0, 1, ks.leaf_shape[1], dtype="float32")

    def step(s, x):
        q, k, v, r = x
        new = written(k, v)
        return ft.exp(r)[:, :, None] * s + new, read(q, s + bonus[:, None] * new)

    return ft.map_accum(step, (qs, ks, vs, rs), init=zero(ks, vs))[1]


@model
def rwkv7(qs, ks, vs, rs, as_):
    def step(s, x):
        q, k, v, r, kappa = x
        s = s * ft.exp(r)[:, None, :] + s @ written(-kappa, kappa * ft.sigmoid(k)) + v[:, :, None] @ k[:, None, :]
        return s, (s @ q[:, :, None])[..., 0].astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, rs, as_), init=zero(vs, ks))[1]


@model
def delta_by_einsum(qs, ks, vs, rs, bs):
    def step(s, x):
        q, k, v, r, b = x
        s = ft.einsum("hvk,hk->hvk", s, ft.exp(r))
        s = s - ft.einsum("h,hvj,hj,hk->hvk", b, s, k, k) + ft.einsum("h,hv,hk->hvk", b, v, k)
        return s, ft.einsum("...vk,...k->...v", s, q).astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, rs, bs), init=zero(vs, ks))[1]


@model
def grouped_by_einsum(qs, as_, ks, vs, ws, gs):
    def step(s, x):
        q, a, k, v, w, g = x
        s = ft.exp(g)[:, None, None, None] * s + ft.einsum("gk,ghv->ghkv", k, ft.stack([v, w], 1))
        return s, ft.einsum("gqk,ghkv->gqhv", ft.stack([q, a], 1), s).astype(q.dtype)

    return ft.map_accum(step, (qs, as_, ks, vs, ws, gs), init=ft.stack([zero(ks, vs)] * 2, 1))[1]


@model
def dropped_values(qs, ks, vs, gs):
    def step_at(s, x):
        t, q, k, v, g = x
        return step(s, (q, k, ft.dropout(ft.random.fold_in(ft.random.key(0), t), v, 0.5), g))

    return ft.map_accum(step_at, (ft.range(ft.length(qs)), qs, ks, vs, gs), init=zero(ks, vs))[1]


@model
def custom_gate(qs, ks, vs, gs):
    gate = ft.custom_vjp(lambda g: ft.exp(g))
    gate.defvjp(lambda g: (ft.exp(g), g), lambda g, flow: (flow * g,))

    def step(s, x):
        s = gate(x[3])[:, None, None] * s + written(*x[1:3])
        return s, read(x[0], s)

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@model
def printed(qs, ks, vs, gs):
    def loud_step(s, x):
        ft.debug.print("g = {}", x[3])
        return step(s, x)

    return ft.map_accum(loud_step, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@model
def gated_slots(qs, ks, vs, rs):
    def step(state, x):
        (keys, values), (q, k, v, r) = state, x
        keep = ft.exp(r)
        keys = keep[:, :, None] * keys + written((1 - keep).astype(k.dtype), k)
        values = keep[:, :, None] * values + written((1 - keep).astype(k.dtype), v)
        return (keys, values), read(ft.softmax((keys @ q[:, :, None])[..., 0]).astype(q.dtype), values)

    return ft.map_accum(step, (qs, ks, vs, rs), init=(zero(ks, ks), zero(ks, vs)))[1]


@model
def one_gate(qs, vs, rs):
    def step(s, x):
        q, v, r = x
        s = ft.exp(r)[:, :, None] * s + written(1 - ft.exp(r), v)
        return s, read(q, s)

    return ft.map_accum(step, (qs, vs, rs), init=zero(qs, vs))[1]


@model
def interpolated(qs, vs, rs):
    def step(s, x):
        q, v, r = x
        s = s + ft.sigmoid(r)[:, :, None] * (v[:, None, :] - s)
        return s, read(q, s)

    return ft.map_accum(step, (qs, vs, rs), init=zero(qs, vs))[1]


@model
def trapezoid(qs, ks, vs, gs):
    def step(state, x):
        (s, old_k, old_v), (q, k, v, g) = state, x
        s = update(s + written(old_k, old_v) / 2, k, v / 2, g)
        return (s, k, v), read(q, s)

    start = zero(ks, vs), ft.zeros(ks.leaf_shape, ks.dtype), ft.zeros(vs.leaf_shape, vs.dtype)
    return ft.map_accum(step, (qs, ks, vs, gs), init=start)[1]


@model
def shared_keys(qs, ks, vs, gs):
    def step(s, x):
        q, k, v, g = x
        s = ft.exp(g)[:, None, None] * s + v[:, :, None] * k[0]
        return s, (s @ q[0]).astype(v.dtype) + v

    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(vs, ks))[1]


@model
def shared_keys_by_einsum(qs, ks, vs, gs, bs):
    def step(s, x):
        q, k, v, g, b = x
        s = s * ft.exp(g)[:, None, None] + ft.einsum("h,n,hp->hpn", b, k[0], v)
        return s, ft.einsum("hpn,n->hp", s, q[0]).astype(v.dtype).reshape(-1)

    return ft.map_accum(step, (qs, ks, vs, gs, bs), init=zero(vs, ks))[1]


@model
def flat_tokens(qs, ks, vs, rs):
    def step(s, x):
        q, k, v, keep = (each.reshape(ks.leaf_shape[0], -1) for each in (*x[:3], ft.exp(x[3])))
        s = keep[:, :, None] * s + written(k, v)
        return s, read(q, s).reshape(-1)

    return ft.map_accum(step, [ft.map(lambda x: x.reshape(-1), xs) for xs in (qs, ks, vs, rs)], init=zero(ks, vs))[1]


@model
def grouped_queries(qs, as_, ks, vs, gs):
    def step(s, x):
        s = update(s, *x[2:])
        return s, (ft.stack(x[:2], 1) @ s).astype(qs.dtype).reshape(-1)

    return ft.map_accum(step, (qs, as_, ks, vs, gs), init=zero(ks, vs))[1]


@model
def grouped_values(qs, ks, vs, ws, gs):
    def step(s, x):
        q, k, v, w, g = x
        s = ft.exp(g)[:, None, None, None] * s + k[:, None, :, None] * ft.stack([v, w], 1)[:, :, None, :]
        return s, (q[:, None, None, :] @ s)[:, :, 0].astype(q.dtype)

    return ft.map_accum(step, (qs, ks, vs, ws, gs), init=ft.stack([zero(ks, vs)] * 2, 1))[1]


@model
def convolved(qs, ks, vs, gs):
    def convolve(xs):
        return ft.map(lambda a, b, c: ft.silu(a + b / 2 - c / 4), xs, ft.shift(xs, 1), ft.shift(xs, 2))

    return plain(convolve(qs), convolve(ks), convolve(vs), gs)


@model
def convolved_in_the_step(qs, ks, vs, gs):
    def step(state, x):
        (s, window), (q, k, v, g) = state, x
        window = ft.concat([window[1:], k[None]])
        s = update(s, ft.silu(ft.mean(window, 0)), v, g)
        return (s, window), read(q, s)

    return ft.map_accum(step, (qs, ks, vs, gs), init=(zero(ks, vs), ft.zeros((3, *ks.leaf_shape), ks.dtype)))[1]


@model
def delta_product(qs, ks, as_, vs, ws, bs):
    def one(s, x):
        k, v, b = x
        return s + written(k, b[:, None] * (v - (k[:, None, :] @ s)[:, 0]))

    def step(s, x):
        q, k, a, v, w, b = x
        s = ft.fold(one, [ft.unstack(ft.stack(each)) for each in ((k, a), (v, w), (b, 1 - b))], init=s)
        return s, read(q, s)

    return ft.map_accum(step, (qs, ks, as_, vs, ws, bs), init=zero(ks, vs))[1]


@model
def segments(qs, ks, vs, gs):
    def segment(s, start):
        return ft.map_accum(step, [xs[start * 40 : start * 40 + 40] for xs in (qs, ks, vs, gs)], init=s)

    return ft.flatten(ft.map_accum(segment, ft.range((ft.length(qs) + 39) // 40), init=zero(ks, vs))[1])


@model
def repeated_tokens(qs, ks, vs, gs):
    def token(s, x):
        s, ys = ft.map_accum(step, [ft.repeat(each, 9) for each in x], init=s)
        return s, ys[-1]

    return ft.map_accum(token, (qs, ks, vs, gs), init=zero(ks, vs))[1]


@model
def carried_over(qs, ks, vs, gs):
    def again(s, _):
        return ft.map_accum(step, (qs, ks, vs, gs), init=s)

    return ft.map_accum(again, ft.range(3), init=zero(ks, vs))[1]


@model
def both_ways(qs, ks, vs, gs):
    back = ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs), reverse=True)[1]
    return ft.map(lambda a, b: a + b, plain(qs, ks, vs, gs), back)


@model
def layers(qs, ks, vs, gs):
    return ft.fold(lambda vs, _: ft.map(ft.tanh, plain(qs, ks, vs, gs)), ft.range(2), init=vs)


@model
def filtered(qs, ks, vs, gs):
    return plain(*ft.filter(lambda x: x[3][0] > -0.15, (qs, ks, vs, gs)))


@model
def state_in_the_data_type(qs, ks, vs, gs):
    gs = ft.map(lambda g: g.astype(qs.dtype), gs)
    return ft.map_accum(step, (qs, ks, vs, gs), init=zero(ks, vs).astype(qs.dtype))[1]


def forms(program, *arguments, schedule=None):
    """What the compiler says of each recurrence that it has put in chunks."""
    function = optimize(program._bind(*arguments).function, schedule or ft.Schedule())
    return [each.attributes["form"] for each in walk(function.body) if "form" in each.attributes]
