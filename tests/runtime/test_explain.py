"""`program.explain`, and the reasons that the passes give."""

import importlib
import inspect
import tracemalloc

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.cli import main
from fractalnb.emulator.device import EmulatedDevice
from fractalnb.ir.skeleton import Location
from fractalnb.runtime.explain.profile import count
from fractalnb.runtime.explain.traffic import estimate
from fractalnb.runtime.explain.work import Work


def sample(name, **settings):
    module = importlib.import_module(f"fractalnb.sample_programs.{name}")
    return getattr(module, name), module.inputs(np.random.default_rng(0), **settings)


def tokens(lengths, *shape, dtype="float16"):
    return ft.from_lengths(np.zeros((sum(lengths), *shape), dtype), lengths)


def explain(function, *arguments, target="sm_90", **constants):
    return ft.program(function).on("emulator", target=target).explain(*arguments, **constants)


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def attend(qs, ks, vs):
    def one(q):
        scores = ft.map(lambda k: q @ k, ks)
        return ft.sum(ft.map(lambda weight, v: weight * v, ft.softmax(scores), vs))

    return ft.map(one, qs)


def attention(qss, kss, vss):
    return ft.map(attend, qss, kss, vss)


def rnn(xs, w, u):
    def cell(h, x):
        return ft.tanh(x @ w + h @ u)

    return ft.scan(cell, xs, init=ft.zeros(u.shape[0]))


def test_the_figures_are_those_of_a_run():
    program, inputs = sample("stacked_lstm", hidden=16, depth=2, lengths=(3, 2), dtype="float16")
    program = program.on("emulator", target="sm_80")
    told, ran = program.explain(**inputs), program._execute(program._bind(**inputs))
    assert (told.launches, told.sequential_steps, told.instructions) == (ran.launches, 4, ["mma"])
    assert (ran.sequential_steps, ran.instructions) == (4, ("mma",))


def test_it_prints_as_show_does(capsys):
    program, inputs = sample("stacked_lstm", hidden=16)
    assert main(["show", "stacked_lstm", "--set", "hidden=16", "--target", "sm_80"]) == 0
    assert capsys.readouterr().out.startswith(f"{program.on('emulator', target='sm_80').explain(**inputs)}\n")


def test_scratch_memory_is_what_the_program_stores_on_the_way():
    def through(xs, w):
        return ft.map(lambda x: ft.tanh(x @ w) @ w, xs)

    xs, w = ft.from_dense(np.zeros((4096, 64), "float32"), 1), np.zeros((64, 64), "float32")
    assert 0 <= explain(through, xs, w).scratch_bytes - xs.values.nbytes < 1024
    assert explain(lambda xs: ft.map(ft.tanh, xs), xs).scratch_bytes < 1024


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_it_neither_copies_nor_runs(library, monkeypatch):
    monkeypatch.setattr(EmulatedDevice, "launch", None)
    size, program = 1 << 14, ft.program(lambda a, b, *, scale: a @ b * scale)
    strided = np.broadcast_to(np.float16(1), (size, size))
    if library == "torch":
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch.Tensor, "contiguous", None)
        strided = torch.ones((), dtype=torch.float16, requires_grad=True).expand(size, size)
    program.explain(strided[:64, :64], strided[:64, :64], scale=2)  # which imports all that it needs
    tracemalloc.start()
    told = program.explain(strided, strided, scale=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (told.launches, told.slow) == (1, []) and peak < size * size // 16


def test_autocast_and_gradients_are_explained_as_they_would_run():
    torch = pytest.importorskip("torch")
    xs, w = ft.from_dense(torch.zeros(9, 64), 1), torch.zeros(64, 64, requires_grad=True)
    assert explain(rnn, xs, w, w).instructions == ["fma"]
    with torch.autocast("cpu", torch.bfloat16):
        assert explain(rnn, xs, w, w).instructions == ["wgmma"]
    gradient = ft.grad(lambda xs, w: ft.sum(ft.sum(rnn(xs, w, w))), argnums=1)
    assert gradient.explain(xs, w).sequential_steps == 2 * 9


def test_unequal_lengths_raise_what_a_call_would():
    arguments = tokens([3, 4], 16), tokens([3, 4], 16), tokens([4, 3], 16)
    with pytest.raises(ft.DataError) as called:
        ft.program(attention).on("interp")(*arguments)
    with pytest.raises(ft.DataError) as explained:
        explain(attention, *arguments)
    assert str(explained.value) == str(called.value)


def test_steps_inside_a_task_count():
    def layers(xs, rates):
        return ft.fold(lambda xs, rate: ft.scan(lambda h, x: ft.tanh(rate * h + x), xs, init=0.0), rates, init=xs)

    swept = explain(layers, tokens([9])[0], tokens([4])[0])
    assert (swept.launches, swept.sequential_steps) == (2, 4 + 9 - 1)
    one_thread = ft.program(layers).on("emulator", schedule=ft.Schedule(sweeps=False))
    told = one_thread.explain(tokens([9])[0], tokens([4])[0])
    assert "each task loops over rate_step, x_step" in str(told) and told.sequential_steps == 4 * 9


@pytest.mark.parametrize(
    "name",
    ["stacked_lstm", "bidirectional_lstm", "dilated_lstm", "layer_norm_lstm", "flash_attention", "transformer_block"],
)
def test_fast_programs_have_no_slow_place(name):
    program, inputs = sample(name, dtype="float16", **{"hidden": 64} if "lstm" in name else {})
    assert program.explain(**inputs).slow == []


def test_stored_scores_are_slow():
    assert explain(attention, *[tokens([300, 200], 64)] * 3).slow == []
    assert explain(attention, *[tokens([300, 200], 64, dtype="float32")] * 3).slow == []
    told = explain(attention, *[tokens([300, 200], 64, dtype="float64")] * 3)
    (place,) = told.slow
    assert (place.file, place.line) == (__file__, line_with(attend, "ft.softmax"))
    assert "goes through memory" in place.reason and "float32" in place.reason
    as_written = ft.program(attention).on("emulator", schedule=ft.Schedule(online_reductions=False))
    told = as_written.explain(*[tokens([300, 200], 64, dtype="float64")] * 3)
    (place,) = told.slow
    assert (place.file, place.line) == (__file__, line_with(attend, "q @ k")) and "every pair" in place.reason
    assert told.scratch_bytes > 4 * (300**2 + 200**2) and f"Slow places:\n  {place}" in str(told)


def test_an_operand_that_is_widened_by_accident_is_slow():
    xs, half, single = tokens([9], 64)[0], np.zeros((64, 64), "float16"), np.zeros((64, 64), "float32")
    (place,) = explain(lambda xs, w: ft.map(lambda x: x @ w, xs), xs, single).slow
    assert "not on tensor cores" in place.reason and "widened" in place.reason
    assert explain(rnn, xs, half, half).slow == []
    told = explain(lambda xs, w: ft.map(lambda x: x @ w, xs), tokens([9], 64, dtype="float32")[0], single)
    assert told.slow == [] and 'precision="tf32"' in str(told)


def test_a_product_whose_list_follows_from_data_is_slow():
    def kept_pairs(qs, ks):
        kept = ft.filter(lambda k: k[0] > 0, ks)
        return ft.map(lambda q: ft.map(lambda k: q @ k, kept), qs)

    found = explain(kept_pairs, *[tokens([99], 64)[0]] * 2).slow
    assert [each.line for each in found if "follows from data" in each.reason] == [line_with(kept_pairs, "q @ k")]


def test_layers_that_do_not_overlap_are_slow():
    def layers(xs, weights):
        for w, u in weights:
            xs = rnn(xs, w, u)
        return xs

    widths = range(16, 16 * 11, 16)
    weights = [(np.zeros((n, n + 16), "float16"), np.zeros((n + 16, n + 16), "float16")) for n in widths]
    assert explain(layers, tokens([30], 16)[0], weights[:8]).slow == []
    told = explain(layers, tokens([30], 16)[0], weights)
    assert told.sequential_steps >= 2 * 30 and ["one wavefront" in each.reason for each in told.slow] == [True]


def test_a_loop_that_the_host_cannot_run_is_slow():
    def repeated(xs, steps):
        return ft.fold(lambda xs, _: attend(xs, xs, xs), steps, init=xs)

    xss = tokens([70, 90], 64)
    told = explain(lambda xss, steps: ft.map(lambda xs: repeated(xs, steps), xss), xss, tokens([3])[0])
    assert told.slow == [] and "for each of 3 steps of the host's loop" in str(told)
    told = explain(lambda xss, stepss: ft.map(repeated, xss, stepss), xss, tokens([3, 2]))
    assert any("differs from row to row" in each.reason for each in told.slow)


def test_a_dependence_is_an_obstacle_only_where_it_makes_a_layer_wait():
    program, inputs = sample("dilated_lstm")
    assert "not merged" not in str(program.explain(**inputs))
    program, inputs = sample("bidirectional_lstm")
    assert "not merged" in str(program.explain(**inputs))


def linear_attention(qss, kss):
    def step(state, pair):
        q, k = pair
        state = ft.tanh(state) + ft.outer(k, k)
        return state, q @ state

    return ft.map(lambda qs, ks: ft.map_accum(step, ft.zip(qs, ks), ft.zeros((16, 16)))[1], qss, kss)


@pytest.mark.parametrize(
    ("name", "settings"), [("attention", {"lengths": (256, 128), "width": 64}), ("gated_deltanet", {"lengths": (128,)})]
)
def test_the_work_of_a_derived_form_is_estimated_much_as_the_emulator_counts_it(name, settings):
    program, inputs = sample(name, heads=1, dtype="bfloat16", **settings)
    program = program.on("emulator", target="sm_90")
    work = Work(program._bind(**inputs), program._options)
    counts = count(work.call, work.options)[1]
    for group in work.plan.groups:
        for figure in "flops", "global_load_bytes":
            assert 0.7 <= estimate(work, group)[figure] / counts[group.kernel.name][figure] <= 1.1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_plan_of_a_derived_form_speaks_of_chunks_and_not_of_its_own_values(dtype):
    program, inputs = sample("gla", dtype=dtype)
    text = str(program.on("emulator", target="sm_90").explain(**inputs))
    assert ("each product of a chunk is a kernel of its own" in text) == (dtype == "float32")
    assert "chunk_step" in text and "not fused" not in text


def test_a_plan_wraps_in_a_terminal_and_keeps_whole_lines_in_a_file(monkeypatch):
    program, inputs = sample("gru")
    plan = program.explain(**inputs)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr("sys.stdout.isatty", lambda: False)
    whole = str(plan)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    wrapped = str(plan)
    assert max(map(len, wrapped.splitlines())) <= 60 < max(map(len, whole.splitlines()))
    assert wrapped.split() == whole.split()


def test_a_place_in_a_notebook_is_called_a_cell():
    assert str(Location("/tmp/ipykernel_7/2440345302.py", 3)) == "cell:3"
    assert str(Location("/tmp/models/2440345302.py", 3)) == "2440345302.py:3"


@pytest.mark.parametrize("name", ["linear_attention", "attention", "rnn", "layers"])
def test_stored_bytes_are_estimated_as_the_emulator_counts_them(name):
    xss, w = tokens([9, 20], 16), np.zeros((16, 16), "float16")
    function, *arguments = {
        "linear_attention": (linear_attention, xss, xss),
        "attention": (attention, xss, xss, xss),
        "rnn": (rnn, xss[0], w, w),
        "layers": (lambda xs, ns: ft.fold(lambda xs, _: attend(xs, xs, xs), ns, init=xs), xss[1], tokens([3])[0]),
    }[name]
    program = ft.program(function).on("emulator", target="sm_80")
    work = Work(program._bind(*arguments), program._options)
    counts = count(work.call, work.options)[1]
    for group in (group for group in work.plan.groups if group.launches):
        assert estimate(work, group)["global_store_bytes"] == counts[group.kernel.name]["global_store_bytes"]
