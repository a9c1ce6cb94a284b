"""Every pass has a before and an after in its docstring, and they are what the compiler really does.

Run this file as a script to print the whole of both for each pass.
"""

import inspect
import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import fractalnb as ft
from fractalnb.ir.nest_printer import NestPrinter
from fractalnb.ir.printer import format_function
from fractalnb.isa.targets import TARGETS
from fractalnb.specialize import pipeline
from fractalnb.specialize.lower.program import lower
from fractalnb.specialize.rewrite.staged_loops import derived_loops
from fractalnb.specialize.schedule.forming import Forming
from fractalnb.specialize.schedule.grouping import make_groups
from fractalnb.specialize.schedule.overwriting import assign_overwrites
from fractalnb.specialize.schedule.rolling_buffers import assign_rolling_buffers
from fractalnb.transform.pipeline import optimize

TARGET, DEFAULT = TARGETS["sm_90"], ft.Schedule()
PIPELINES = [
    pipeline.gpu_rewrites(DEFAULT, TARGET),
    pipeline.gpu_rewrites(ft.Schedule(pack=False), TARGET),
    pipeline.cpu_rewrites(DEFAULT),
]
FORMERS = pipeline.stage_formers(DEFAULT, TARGET)
REUSERS = [assign_rolling_buffers, assign_overwrites]
PASSES = {each.__name__: each for each in (lower, *itertools.chain(*PIPELINES), *FORMERS, make_groups, *REUSERS)}
EXAMPLES = {}


def tensor(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def listed(*shape, dtype="float32"):
    return ft.from_dense(tensor(3, *shape, dtype=dtype), depth=1)


def example(*names, **arguments):
    def register(function):
        EXAMPLES.update(dict.fromkeys(names, (function, arguments)))

    return register


@example("lower", "forward_copies", xs=listed())
def running_sum(xs):
    return ft.scan(lambda s, x: s + x, xs, init=0.0)


@example("drop_dead", xs=listed())
def unread_state(xs):
    return ft.fold(lambda s, x: (s[0] + x, s[1] * x), xs, init=(0.0, 1.0))[0]


@example("materialize_compared", x=tensor(8))
def is_largest(x):
    y = ft.exp(x)
    return y == ft.max(y)


@example("join_outer_products", "form_outer_sums", xs=listed(16), ds=listed(16))
def weight_gradient(xs, ds):
    dw = ft.sum(ft.map(ft.outer, xs, ds))
    return dw


@example("reduce_pieces", a=tensor(32, 64), b=tensor(32, 64))
def sum_of_pieces(a, b):
    y = ft.sum(ft.concat([a, b], axis=1), axis=0)
    return y


@example("fuse_producers", x=tensor(8))
def two_steps(x):
    y = ft.exp(x)
    z = ft.tanh(y)
    return z


@example("materialize_products", x=tensor(16), w=tensor(16, 16))
def one_layer(x, w):
    y = x @ w
    return ft.tanh(y)


@example("find_contractions", xs=listed(16), w=tensor(16, 16))
def matrix_first(xs, w):
    return ft.map(lambda x: w @ x, xs)


@example("narrow_early", xs=listed(16), u=tensor(16, 16, dtype="float16"))
def half_operand(xs, u):
    return ft.scan(lambda h, x: ft.tanh(x + h.astype("float16") @ u), xs, init=ft.zeros(16))


@example("cut_stopping_loops", start=np.float32(9))
def halving(start):
    return ft.while_loop(lambda x: x > 1, lambda x: x * 0.5, start)


@example("flatten_groups", xs=listed(), keys=ft.from_lists([1, 0, 1], 1))
def totals_by_key(xs, keys):
    return ft.map(lambda ys: ft.sum(ft.map(lambda x: ft.exp(x), ys)), ft.group_by(keys, xs[: ft.length(keys)], 2))


@example("group_products", xs=listed(32), keys=ft.from_lists([1, 0, 1], 1), ws=np.ones((2, 32, 32), "float32"))
def chosen_matrices(xs, keys, ws):
    return ft.map(lambda x, j: x @ ws[j], xs, keys)


@example("make_host_loops", xs=listed(16), ws=listed(16, 16))
def mixing_layers(xs, ws):
    def layer(below, w):
        ys = ft.map(lambda x: x @ w, below)
        return ft.map(lambda q: ft.sum(ft.map(lambda k: ft.tanh(q @ k) * k, ys)), ys)

    return ft.fold(layer, ws, init=xs)


@example("join_recurrences", xs=listed(16), u=tensor(16, 16), w=tensor(16, 32), v=tensor(32, 32))
def unlike_layers(xs, u, w, v):
    hs = ft.scan(lambda h, x: ft.tanh(x + h @ u), xs, init=ft.zeros(16))
    return ft.scan(lambda g, h: ft.sigmoid(h @ w + g @ v), hs, init=ft.zeros(32))


@example("block_lists", qs=listed(16), ks=listed(16))
def all_pairs(qs, ks):
    return ft.map(lambda q: ft.map(lambda k: q @ k, ks), qs)


@example("form_blocked_products", pss=ft.from_dense(tensor(3, 3), depth=2), vs=listed(16))
def weighted_sums(pss, vs):
    return ft.map(lambda ps: ft.sum(ft.map(lambda i, v: ps.get(i, 0.0) * v, *ft.enumerate(vs))), pss)


@example("split_at_seams", x=tensor(16), h=tensor(16), w=tensor(32, 16))
def joined_inputs(x, h, w):
    return ft.concat([x, h]) @ w


@example("share_accumulators", x=tensor(16), h=tensor(16), w=tensor(16, 16), u=tensor(16, 16), b=tensor(16))
def two_products(x, h, w, u, b):
    return x @ w + b + h @ u


@example("isolate_products", x=tensor(16), w=tensor(16, 16), a=tensor(4, 16))
def product_and_reduction(x, w, a):
    m = ft.max(a, axis=0)
    return x @ w + m


@example("split_reductions", x=tensor(1 << 16))
def long_sum(x):
    return ft.sum(x)


@example("align_axes", "assign_rolling_buffers", xs=listed(), ws=listed())
def scan_then_map(xs, ws):
    def layer(below, w):
        hs = ft.scan(lambda h, x: ft.tanh(w * h + x), below, init=0.0)
        return ft.map(lambda h: ft.exp(h), hs)

    return ft.fold(layer, ws, init=xs)


@example("repack_operands", x=tensor(16, dtype="float16"), w=tensor(16, 32, dtype="float16"))
def strided_weights(x, w):
    return x @ w[:, ::2]


@example(
    "form_streamed_chains",
    xs=listed(64, dtype="float16"),
    w=tensor(64, 64, dtype="float16"),
    u=tensor(64, 64, dtype="float16"),
)
def two_layers(xs, w, u):
    def layers(x):
        h = ft.tanh(x @ w)
        return h @ u

    return ft.map(layers, xs)


@example(
    "gather_staged_loops",
    "form_staged_chains",
    **dict.fromkeys(("qs", "ks", "vs"), listed(128, dtype=ml_dtypes.bfloat16)),
    gs=listed(128),
)
def decaying_rows(qs, ks, vs, gs):
    def step(s, x):
        q, k, v, g = x
        s = ft.exp(g)[:, None] * s + ft.outer(k, v)
        return s, q @ s

    return ft.map_accum(step, (qs, ks, vs, gs), init=ft.zeros((128, 128)))[1]


@example("form_sweeps", xs=listed(), ys=listed())
def table(xs, ys):
    return ft.fold(lambda row, y: ft.scan(lambda cell, above: ft.minimum(cell, above) + y, row, init=0.0), ys, init=xs)


@example("form_loops", xs=listed(32))
def normalized_state(xs):
    def step(h, x):
        total = ft.sum(h)
        return x + h / total

    return ft.scan(step, xs, init=ft.ones(32))


@example("split_small_states", xs=listed(2), a=tensor(2, 2))
def rotation(xs, a):
    return ft.scan(lambda h, x: a @ h + x, xs, init=ft.zeros(2))


@example("form_row_stages", xs=listed(64))
def normalized_rows(xs):
    def normalize(x):
        total = ft.sum(x)
        return x / total

    return ft.map(normalize, xs)


@example("make_groups", xs=listed(256), u=tensor(256, 256))
def rnn(xs, u):
    return ft.scan(lambda h, x: ft.tanh(x + h @ u), xs, init=ft.zeros(256))


@example("assign_overwrites", xs=listed(16), w=tensor(16, 256), u=tensor(256, 256))
def gated(xs, w, u):
    def step(h, g):
        z = ft.tanh(g * h)
        return z @ u, z

    def gate(x):
        g = x @ w
        return g

    return ft.map_accum(step, ft.map(gate, xs), init=ft.ones(256))[1]


def equations(nest):
    """One line for each."""
    printer, lines = NestPrinter(nest), []
    for each in nest.definitions:
        kind = "" if each.kind in ("plain", "result") else f"{each.kind} "
        head = f"{kind}{printer.name(each)}[{', '.join(map(printer.name, each.axes))}]"
        lines.append(f"{head} = {printer.expression(each.body)}")
    return lines


def stages(nest, found):
    printer, lines = NestPrinter(nest), []
    for stage in found:
        axes = {name: getattr(stage, name) for name in ("points", "loops", "rows", "lines")}
        axes["column"] = [stage.column] if stage.column else []
        parts = [f"{name} {', '.join(map(printer.name, own))}" for name, own in axes.items() if own]
        parts += [f"waits for {printer.leaf(read)}" for read in stage.waits]
        lines.append(f"{type(stage).__name__}({printer.stage(stage)}): {'; '.join(parts)}")
    return lines


def storage(nest):
    printer, lines = NestPrinter(nest), []
    for each in nest.definitions:
        if each.overwrites is not None:
            lines.append(f"{printer.name(each)}: stored over {printer.name(each.overwrites.detail)}")
        elif each.rolling_axis:
            lines.append(f"{printer.name(each)}: two steps along {printer.name(each.rolling_axis)}")
        else:
            lines.append(f"{printer.name(each)}: a buffer for all its elements")
    return lines


def before_and_after(name):
    """The lines that describe the pass's example just before it runs, and just after."""
    function, arguments = EXAMPLES[name]
    traced = ft.program(function)._bind(**arguments).function
    if "_staged_" in name:
        traced = optimize(traced, DEFAULT)
    nest = lower(traced, None, derived_loops(traced, DEFAULT, TARGET))
    if name == "lower":
        return [line.partition("  #")[0].strip() for line in format_function(traced).splitlines()], equations(nest)
    for rewrite in next((each for each in PIPELINES if name in [own.__name__ for own in each]), PIPELINES[0]):
        before = equations(nest)
        rewrite(nest)
        if rewrite.__name__ == name:
            return before, equations(nest)
    forming, before = Forming(nest, DEFAULT, TARGET), equations(nest)
    for form in FORMERS:
        earlier = forming.stages
        form(forming)
        if form.__name__ == name:
            return before, stages(nest, [stage for stage in forming.stages if stage not in earlier])
    groups = make_groups(nest, DEFAULT, forming.stages)
    if name == "make_groups":
        return before, stages(nest, [stage for group in groups for stage in group.stages])
    for reuse in REUSERS[: REUSERS.index(PASSES[name]) + 1]:
        stored = storage(nest)
        reuse(groups)
    return before + stored, storage(nest)


def quoted(docstring, heading):
    """A line that is indented further continues the one above, and `...` stands for anything."""
    (block,) = re.findall(rf"^{heading}:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return [line.strip() for line in re.sub(r"\n {5,}", " ", block).splitlines()]


def occurs(line, lines):
    return any(re.fullmatch(".*".join(map(re.escape, line.split("..."))), each) for each in lines)


@pytest.mark.parametrize("name", PASSES)
def test_a_docstring_shows_what_its_pass_does(name):
    before, after = before_and_after(name)
    old, new = (quoted(inspect.getdoc(PASSES[name]), heading) for heading in ("Before", "After"))
    assert [line for line in old if not occurs(line, before)] == []
    assert [line for line in new if not occurs(line, after)] == []
    assert not all(occurs(line, after) for line in old) or not all(occurs(line, before) for line in new)


if __name__ == "__main__":
    for name in PASSES:
        for heading, lines in zip(("before", "after"), before_and_after(name)):
            print(f"{name}, {heading}:", *lines, sep="\n    ")
