"""Programs that mean the same get the same plan, forward and backward, and the right values on every back end."""

import functools

import pytest
import spelled_programs as programs
from specialize_helpers import checked, work_on
from spelled_programs import PRODUCTS, attention, bare_attention, blocks, both, decoder, layers, lstm, over_pairs

import fractalnb as ft
from fractalnb.testing import assert_agrees, differentiated

HALF, LENGTHS, LONG = "float16", (32, 20, 7), (70, 130)


def gradient(made):
    return differentiated(made[0]), made[1]


@pytest.fixture(params=["forward", "backward"])
def direction(request):
    return gradient if request.param == "backward" else lambda made: made


def figures(made):
    work = work_on(made)
    tasks = sum(each.stop_task - each.first_task for group in work.plan.groups for each in group.launches)
    return work.plan.launches, work.plan.sequential_steps, work.plan.instructions, tasks, work.scratch_bytes


def wavefronts(work):
    return [group.steps * group.repeats for group in work.plan.groups if group.kernel.group.has_waits]


def slow(work):
    return [note.reason for note in work.notes if note.slow]


@functools.cache
def usual_lstm(backward):
    made = programs.lstm_with("x @ w.T", HALF, LENGTHS)
    return figures(gradient(made) if backward else made)


@pytest.mark.parametrize("product", list(PRODUCTS)[1:])
def test_a_product_is_tiled_in_any_spelling(product, direction):
    found = figures(direction(programs.lstm_with(product, HALF, LENGTHS)))
    assert found[:4] == usual_lstm(direction is gradient)[:4]
    assert found[2] == ("wgmma",) and found[4] <= 1.25 * usual_lstm(direction is gradient)[4]


@pytest.mark.parametrize("product", ["w @ x", "a sum", "a list of rows"])
def test_the_cpu_hands_any_spelling_to_blas(product):
    program, arguments = programs.lstm_with(product, "float32", (3, 0, 2), depth=2, width=128)
    summary = program.on("cpu")._execute(program._bind(**arguments)).summary
    assert sum("BLAS" in line for line in summary) == 2


@pytest.mark.parametrize("spelling", ["q @ k", "a sum"])
def test_all_pairs_of_two_lists_are_one_product(spelling):
    launches, _, instructions, _, scratch = figures(over_pairs(spelling, HALF, LONG))
    assert (launches, instructions) == (1, ("wgmma",)) and scratch < 4096
    assert figures(gradient(over_pairs(spelling, HALF, LONG)))[2] == ("wgmma",)


def test_lists_of_equal_lengths_are_one_loop(direction):
    assert figures(direction(over_pairs("keys", HALF, LONG))) == figures(direction(over_pairs("zipped", HALF, LONG)))
    assert figures(over_pairs("keys", HALF, LONG))[0] == 1


@pytest.mark.parametrize("lengths", [(3, 3), (2, 4, 0), (2, 3)])
def test_lists_of_unequal_lengths_still_raise_their_error(lengths, backend):
    program, arguments = over_pairs("keys", "float32", (2, 4), width=8)
    unequal = arguments | {"vss": programs.tokens("float32", lengths, 8)}
    with pytest.raises(ft.DataError) as expected:
        program.on("interp")(**unequal)
    program.on(backend)(**arguments)
    with pytest.raises(ft.DataError) as found:
        program.on(backend)(**unequal)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("loop", ["inside", "outside"])
def test_recurrent_layers_in_a_python_loop_are_a_wavefront(loop, direction):
    looped, folded = (work_on(direction(layers(lstm, each, HALF, LENGTHS, depth=6))) for each in (loop, "fold"))
    assert wavefronts(looped) == wavefronts(folded) == [6 + 32 - 1] * (1 + (direction is gradient))
    assert looped.plan.launches <= folded.plan.launches + 6  # each of three weights is stacked, and taken apart


def test_layers_whose_cells_attend_are_a_wavefront():
    assert wavefronts(work_on(layers(decoder, "inside", HALF, LENGTHS))) == [3 + 32 - 1]


def test_layers_of_different_widths_are_a_wavefront(direction):
    work = work_on(direction(programs.uneven_layers(HALF, LENGTHS)))
    assert wavefronts(work) == [32] * (1 + (direction is gradient)) and "join_recurrences" in work.passes


@pytest.mark.parametrize("layer", [attention, bare_attention])
def test_attention_layers_in_a_fold_are_fused(layer):
    folded, looped = (work_on(layers(layer, loop, HALF, LONG, depth=4, width=64)) for loop in ("fold", "inside"))
    assert slow(folded) == slow(looped) == [] and "make_host_loops" in folded.passes
    assert folded.scratch_bytes <= 2 * looped.scratch_bytes
    assert work_on(layers(layer, "fold", HALF, LONG, depth=40, width=64)).scratch_bytes == folded.scratch_bytes


@pytest.mark.parametrize("loop", ["fold", "inside"])
def test_a_mixed_model_has_both_its_wavefronts_and_its_fused_attention(loop):
    work = work_on(layers(both, loop, HALF, LONG, depth=2, width=64))
    assert sum(wavefronts(work)) == 2 * (2 + 130 - 1) and slow(work) == [] and "form_streamed_chains" in work.passes


@pytest.mark.parametrize("spelling", ["flattened", "mapped after"])
def test_the_rows_of_blocks_cost_no_more_than_the_blocks(spelling):
    assert figures(blocks(spelling, HALF, 40, width=64)) == figures(blocks("blocks", HALF, 40, width=64))
    backward, usual = (figures(gradient(blocks(each, HALF, 40, width=64))) for each in (spelling, "blocks"))
    assert backward[2] == ("wgmma",) and backward[3] <= 2 * usual[3]


def blocked_attention(product):
    def attend(q, ks, vs):
        def absorb(output, block):
            return output + product(ft.tanh(product(q, block[0].T)), block[1]).astype("float32")

        return ft.fold(absorb, ft.zip(ks, vs), init=ft.zeros(q.shape, "float32"))

    blocks = ft.from_dense(programs.normal(HALF, 3, 64, 64), 1)
    return ft.program(lambda qs, ks, vs: ft.map(lambda q: attend(q, ks, vs), qs)), {
        "qs": blocks,
        "ks": blocks,
        "vs": blocks,
    }


def test_either_factor_of_a_chained_product_may_come_first(direction):
    usual, swapped = map(blocked_attention, (lambda a, b: a @ b, lambda a, b: (b.T @ a.T).T))
    assert figures(usual)[0] == 1
    assert figures(direction(swapped)) == figures(direction(usual))


def mixed_precision(xss, w, u):
    def cell(h, x):
        return ft.tanh((x.astype(HALF) @ w + h.astype(HALF) @ u).astype("float32")) + 0.5 * h

    return ft.map(lambda xs: ft.scan(cell, xs, init=ft.zeros(u.shape[0], "float32")), xss)


def narrowed(_, lengths):
    w, u = programs.normal(HALF, 2, 16, 16, scale=0.2)
    return ft.program(mixed_precision), {"xss": programs.tokens("float32", lengths, 16), "w": w, "u": u}


def test_a_step_does_not_wait_for_its_state_to_be_rounded():
    work = work_on(narrowed(HALF, LENGTHS), ft.Schedule(launch="persistent"))  # or a task would hold the weights
    assert [len(group.stages) for group in work.groups if group.has_waits] == [1] and "narrow_early" in work.passes


SMALL = {
    **{name: functools.partial(programs.lstm_with, name, depth=2, width=8) for name in list(PRODUCTS)[1:]},
    **{name: functools.partial(over_pairs, name) for name in ("q @ k", "keys")},
    "rolled": functools.partial(layers, lstm, "inside", width=8),
    "rolled outside": functools.partial(layers, lstm, "outside", width=8),
    "rolled decoders": functools.partial(layers, decoder, "inside", width=8),
    "joined": functools.partial(programs.uneven_layers, widths=(8, 16, 8)),
    "host loop": functools.partial(layers, attention, "fold"),
    "bare host loop": functools.partial(layers, bare_attention, "fold"),
    "mixed": functools.partial(layers, both, "fold", depth=2, width=8),
    "narrowed": narrowed,
    "flattened": lambda dtype, _: blocks("mapped after", dtype, 2),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.sampled(8)
def test_values_on_the_cpu(name, direction):
    program, arguments = direction(SMALL[name]("float32", (3, 0, 2)))
    assert_agrees(program, backend="cpu", **arguments)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.sampled(6)
def test_values_of_the_kernels(name, device):
    checked(SMALL[name](HALF, (3, 0, 2)), device)


@pytest.mark.parametrize("dtype", [HALF, "float32"])
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.sampled(3)
def test_gradients_of_the_kernels(name, dtype, device):
    checked(gradient(SMALL[name](dtype, (3, 0, 2))), device)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_host_loop_may_be_short(depth, device):
    assert "make_host_loops" in checked(layers(bare_attention, "fold", HALF, (3, 2), depth=depth), device).passes
